"""Bad input names its cause, and input as people type it works."""

import pickle
import subprocess
import sys
import traceback
from datetime import timedelta

import pytest

import leaderlib
from leaderlib.backends.memory import MemoryBackend
from leaderlib.url import Url


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        (None, {}, "LEADERLIB_URL"),
        ("localhost:6379", {}, "scheme://host"),
        (b"memory://", {}, "not bytes"),
        ("reddis://a", {}, "did you mean 'redis'"),
        ("etcd://a?tll=5", {}, "did you mean 'ttl'"),
        ("etcd://a?ca=ca.pem", {}, "needs TLS"),
        ("etcd://a:99999", {}, "from 1 to 65535"),
        ("etcd://", {}, "names no host"),
        ("etcds://a?key=key.pem", {}, "needs 'cert'"),
        ("memory://?ttl=5&TTL=6", {}, "twice"),
        ("memory://?ttl=soon", {}, "30s"),
        ("memory://?namespace=a", {"namespace": "b"}, "differ"),
        ("memory://", {"ttl": 0}, "ttl must be from"),
        ("memory://", {"ttl": float("nan")}, "ttl must be from"),
        ("memory://", {"ttl": True}, "not bool"),
        ("memory://", {"namespace": " "}, "namespace must not be empty"),
        ("memory://", {"identity": 7}, "identity must be a str"),
        ("memory://", {"connect_timeout": -1}, "connect_timeout"),
        ("memory://", {"fast_failover": "false"}, "True or False"),
        (MemoryBackend(), {"fast_failover": True}, "needs a URL"),
    ],
)
def test_connect_names_the_cause(url, options, cause, monkeypatch):
    monkeypatch.delenv("LEADERLIB_URL", raising=False)
    with pytest.raises(leaderlib.ConfigError, match=cause):
        leaderlib.connect(url, **options)


@pytest.mark.parametrize("password", ["hunter/2", "hunter?2", "12/hunter", "12?hunter=2", "hunter#2@", "hunter%zz"])
def test_no_error_or_repr_shows_a_password(password):
    url = f"etcd://user:{password}@host:0"
    with pytest.raises(leaderlib.ConfigError) as error:
        leaderlib.connect(url)
    assert "hunter" not in "".join(traceback.format_exception(error.value))
    assert "hunter" not in repr(leaderlib.connect("etcd://user:hunter@host"))


def test_a_url_works_as_people_type_it():
    url = Url(" ETCD://me:p%40ss%2F%25@A:1, [::1]:2 ,b,/?TTL=30s& \n")
    assert (url.scheme, url.username, url.password, url.path) == ("etcd", "me", "p@ss/%", "")
    assert [str(endpoint) for endpoint in url.endpoints(9)] == ["a:1", "[::1]:2", "b:9"]
    assert url.options == {"ttl": "30s"}


@pytest.mark.parametrize("ttl", [30, 30.0, "30", " 30S ", "0.5m", timedelta(seconds=30)])
def test_a_duration_works_as_people_type_it(ttl):
    with leaderlib.connect("memory://durations?ttl=30s", ttl=ttl) as coordinator, coordinator.lock("a"):
        assert coordinator.granted_ttl == 30


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda c: c.lock(""), ValueError, "empty"),
        (lambda c: c.lock(42), TypeError, "not int"),
        (lambda c: c.lock("x" * 1025), ValueError, "1,024 bytes"),
        (lambda c: c.lock("\ud800"), ValueError, "surrogate"),
        (lambda c: c.lock("a", timeout=-1), ValueError, "timeout"),
        (lambda c: c.lock("a", max_hold=0), ValueError, "max_hold"),
        (lambda c: c.lock_all("ab"), TypeError, "list of names"),
        (lambda c: c.elector("a", value=b""), TypeError, "value"),
        (lambda c: c.elector("a", value="x" * 16385), ValueError, "16,384 bytes"),
        (lambda c: c.elector("a", priority=0.5), TypeError, "priority"),
        (lambda c: c.elector("a", healthy=True), TypeError, "healthy"),
        (lambda c: c.singleton("{acount}")(lambda account: 0), ValueError, "has: account"),
        (lambda c: c.singleton("{")(print), ValueError, "brace"),
        (lambda c: c.singleton()(lambda: 0), ValueError, "no name"),
        (lambda c: c.singleton("a")(lambda: (yield)), TypeError, "generator"),
        (lambda c: c.singleton("a", timeout=1), ValueError, "wait=True"),
        (lambda c: c.singleton("{thing}")(lambda thing: 0)(object()), ValueError, "address"),
        (lambda c: c.scheduled("a"), ValueError, "either cron"),
        (lambda c: c.scheduled("a", cron="61 * * * *"), ValueError, "Bad minute"),
        (lambda c: c.scheduled("a", cron="0 0 31 2 *"), ValueError, "bad cron"),
        (lambda c: c.scheduled("a", every=1, timezone="Asia/Soul"), ValueError, "did you mean 'Asia/Seoul'"),
        (lambda c: c.scheduled("a", every=1, attempts=0), ValueError, "attempts"),
        (lambda c: c.scheduled("a/{tenant}", every=1)(lambda tenant: 0), ValueError, "not a template"),
        (lambda c: c.scheduled("a", every=1)(lambda tenant: 0).serve(), TypeError, "tenant"),
        (lambda c: c.partitions("a", count=1).run(lambda lease: 0), TypeError, "too many"),
        (lambda c: c.partitions("a", count=0), ValueError, "count"),
        (lambda c: c.partitions("a", count=1, min_in_sync=2), ValueError, "min_in_sync"),
        (lambda c: c.partitions("a", count=1, replicas=2).run(print), ValueError, "follow"),
    ],
)
def test_a_bad_argument_names_the_cause(call, kind, cause, fake):
    with pytest.raises(kind, match=cause):
        call(fake.connect())


def test_errors_can_be_pickled():
    holder = leaderlib.Holder("a", 1, "")
    busy, deadlock = pickle.loads(pickle.dumps([leaderlib.Busy("held", holder), leaderlib.Deadlock("stuck", ["a"])]))
    assert (str(busy), busy.holder, deadlock.cycle) == ("held", holder, ("a",))
    assert isinstance(busy, TimeoutError)
    assert pickle.loads(pickle.dumps(leaderlib.SKIPPED)) is leaderlib.SKIPPED


def test_importing_loads_no_client_and_a_missing_one_names_its_extra():
    code = """if True:
        import sys, leaderlib
        print(*{"asyncio", "kazoo", "psycopg", "redis", "rich", "sqlite3", "ssl", "tenacity"} & sys.modules.keys())
        sys.modules["kazoo"] = None
        leaderlib.connect("zk://localhost")
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == ""
    assert "pip install 'leaderlib[zookeeper]'" in result.stderr


def test_a_third_party_scheme_resolves_through_its_entry_point(tmp_path, monkeypatch):
    (metadata := tmp_path / "plugin-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[leaderlib.backends]\nmine = leaderlib.backends.memory:MemoryBackend\n")
    monkeypatch.syspath_prepend(tmp_path)
    with leaderlib.connect("mine://plugin") as coordinator, coordinator.lock("a") as lease:
        assert lease.valid
