"""Reaching Redis: URLs, logins, rights and TLS."""

import logging
import re
import subprocess
import sys
import traceback
from urllib.parse import quote

import pytest
import redis
from redis.credentials import UsernamePasswordCredentialProvider

import leaderlib
from leaderlib import ConfigError
from leaderlib.backends.redis import RedisBackend
from tests.conformance.test_contract import Client, soon
from tests.servers.base import ROOT, free_port
from tests.servers.certificates import Certificates
from tests.servers.redis import UNGUARDED, NewestRedis, Redis, Valkey
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("redis-own")

PASSWORD = "s3cr@t/%2F:?"
ENCODED = quote(PASSWORD, safe="")
DOCUMENTED_ACL = re.search(r"ACL SETUSER[^`]*", (ROOT / "docs/backends/redis.md").read_text())[0]


@pytest.fixture(scope="module", params=[Redis, NewestRedis, Valkey])
def server(request):
    with request.param() as running:
        yield running


@pytest.fixture
def user(server):
    """Gives the user `app` the documented rights and any changes, and returns its URL."""

    def create(*changes):
        node = server.nodes[0]
        node.client.acl_deluser("app")
        node.client.execute_command(*DOCUMENTED_ACL.replace("PASSWORD", PASSWORD).split(), *changes)
        return f"redis://app:{ENCODED}@{node}?{UNGUARDED}"

    return create


@pytest.fixture
def refusal(caplog):
    """The text of the ConfigError that a URL gets, once it is known to give no secret away."""

    def attempt(url):
        with caplog.at_level(logging.DEBUG), leaderlib.connect(url, connect_timeout=30) as coordinator:
            with pytest.raises(ConfigError) as caught:
                coordinator.elector("x").try_acquire()
            shown = [*traceback.format_exception(caught.value), caplog.text, repr(coordinator)]
        assert "s3cr" not in "".join(shown)
        return str(caught.value)

    return attempt


def works(url_or_backend):
    with leaderlib.connect(url_or_backend) as coordinator, coordinator.lock("works", timeout=0) as lease:
        return lease.valid


@pytest.mark.parametrize(
    ("url", "cure"),
    [
        ("redis://a,b", r"redis\+sentinel://.*redis\+cluster://.*redlock://"),
        ("redis://a/one", "must be a number"),
        ("redis://a?min_replicas=-1", "whole number"),
        ("redis://a?restart_guard=maybe", "true or false"),
        ("redis://a?restart_guard=5parsecs", "duration"),
        ("redis://a?ca=ca.pem", "needs TLS"),
        ("redis+unix://run/redis.sock", "whole path"),
        ("redis+sentinel://a,b", "monitored name"),
        ("redis+cluster://a/1", "namespace"),
        ("redlock://a,b,b", "three different"),
        ("redlock://a,b,c?min_replicas=1", "unknown"),
    ],
)
def test_a_bad_url_is_refused_with_its_cure(url, cure):
    with pytest.raises(ConfigError, match=cure):
        leaderlib.connect(url)


def test_the_documented_rights_are_enough_for_everything(server, user):
    admin = server.nodes[0].client
    admin.acl_log_reset()
    client, wakes = Client(user(), "leaderlib"), []
    backend = client.backend
    backend.watch("lock/x", lambda: wakes.append(1))
    until(lambda: wakes)
    claims = [client.take("lock/x"), client.take("queue/x", shared=True)]
    until(lambda: len(wakes) > 1)
    backend.unwatch("lock/x")
    assert len(backend.renew(client.session, claims, soon())) == 2
    assert backend.store(claims[0], "1", soon())
    assert backend.load("lock/x", soon()) == "1"
    assert backend.keys("lock", soon()) == {"lock/x"}
    assert backend.ids("queue/x", soon()) == [claims[1].id]
    assert backend.diagnose(soon())
    backend.release(claims[1], soon())
    backend.close(client.session, soon())
    backend.disconnect()
    assert admin.execute_command("ACL", "LOG") == []


@pytest.mark.parametrize("change", ["-info", "-script", "-evalsha", "-set", "-del", "-srem", "resetkeys"])
def test_too_narrow_rights_are_refused_before_anything_is_claimed(server, user, refusal, change):
    assert "grant the user" in refusal(user(change))
    assert not server.nodes[0].client.exists("{leaderlib}:lock/x")


def test_a_wrong_missing_or_needless_password_is_refused(server, user, refusal):
    assert "password" in refusal(user().replace(ENCODED, ENCODED + "x"))
    assert "password" in refusal(f"redis://:{ENCODED}@{server.nodes[0]}")
    locked = server.node(f"requirepass {PASSWORD}", password=PASSWORD)
    assert "password" in refusal(f"redis://{locked}")
    assert works(f"valkey://:{ENCODED}@{locked}?{UNGUARDED}")


def test_a_server_without_auth_does_not_echo_the_password(server, refusal):
    node = server.node('rename-command AUTH ""')
    assert "unknown command" in refusal(f"redis://:{ENCODED}@{node}")


def test_the_database_number_is_honoured(server, refusal):
    node = server.nodes[0]
    assert works(f"redis://{node}/3?{UNGUARDED}")
    assert "db3" in node.client.info("keyspace")
    assert "database" in refusal(f"redis://{node}/99")


def test_a_unix_socket_works(server):
    path = server.folder / "redis.sock"
    node = server.node(f"unixsocket {path}")
    assert works(f"redis+unix://{path}?db=2&{UNGUARDED}")
    assert list(node.client.info("keyspace")) == ["db2"]


def test_an_ipv6_address_works(server):
    assert works(f"redis://{server.node(host='::1')}?{UNGUARDED}")


def test_the_wrong_kind_of_server_points_to_the_right_scheme(server, refusal):
    assert "redis+sentinel://" in refusal(f"redis://{server.node(sentinel=True)}")
    assert "redis+cluster://" in refusal(f"redis://{server.node('cluster-enabled yes', f'cluster-port {free_port()}')}")
    assert "redis://" in refusal(f"redis+cluster://{server.nodes[0]}")
    assert "scheme" in refusal(f"redis+sentinel://{server.nodes[0]}/main")


def test_a_users_client_lends_its_settings(server, user, refusal):
    user("+select")
    node = server.nodes[0]
    credentials = UsernamePasswordCredentialProvider("app", PASSWORD)
    client = redis.Redis(node.host, node.port, db=5, credential_provider=credentials)
    assert works(RedisBackend(client, restart_guard=False))
    assert client.get("{leaderlib}:token")
    assert "password" in refusal(RedisBackend(redis.Redis(node.host, node.port, username="app", password=ENCODED)))
    with pytest.raises(TypeError, match="synchronous"):
        RedisBackend(redis.asyncio.Redis())


def test_tls_checks_the_authority_the_host_name_and_the_client(server, refusal):
    files = Certificates(server.folder / "tls")

    def serve(role):
        port = free_port()
        cert, key = (getattr(files, f"{role}_{part}") for part in ("cert", "key"))
        server.node(f"tls-port {port}", f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {files.ca}")
        return port

    port = serve("server")
    url = f"rediss://127.0.0.1:{port}?{UNGUARDED}"
    assert "?ca=" in refusal(f"{url}&ca={files.other_ca}")
    assert "?cert=" in refusal(f"{url}&ca={files.ca}")
    assert "mismatch" in refusal(f"rediss://127.0.0.1:{serve('misnamed')}?{files.query}")

    client, wakes = Client(f"{url}&{files.query}", "tls"), []
    client.backend.watch("lock/x", lambda: wakes.append(1))
    until(lambda: wakes)
    large = client.take("lock/x", value="v" * 120_000)
    assert client.backend.read("lock/x", soon())[0].data == large.data
    until(lambda: len(wakes) > 1)
    client.backend.disconnect()

    settings = {"ssl_ca_certs": files.ca, "ssl_certfile": files.client_cert, "ssl_keyfile": files.client_key}
    assert works(RedisBackend(redis.Redis("127.0.0.1", port, ssl=True, **settings), restart_guard=False))
    assert "?ca=" in refusal(RedisBackend(redis.Redis("127.0.0.1", port, ssl=True)))


def test_sentinel_cluster_and_redlock_work_over_tls_with_the_documented_rights():
    with Redis() as server:
        files = Certificates(server.folder / "tls")

        def serve(*settings, **options):
            port = free_port()
            identity = f"tls-cert-file {files.server_cert}", f"tls-key-file {files.server_key}"
            node = server.node(f"tls-port {port}", *identity, f"tls-ca-cert-file {files.ca}", *settings, **options)
            if not options:
                node.client.execute_command(*DOCUMENTED_ACL.replace("PASSWORD", PASSWORD).split(), "+cluster|nodes")
            return node, port

        def url(scheme, ports, path=""):
            hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
            return f"{scheme}://app:{ENCODED}@{hosts}{path}?{UNGUARDED}&{files.query}"

        ports = [serve()[1] for _ in range(3)]
        assert works(url("redlocks", ports))

        replica, _ = serve("tls-replication yes", f"replicaof 127.0.0.1 {ports[0]}")
        until(lambda: replica.client.info()["master_link_status"] == "up")
        _, port = serve("tls-replication yes", f"sentinel monitor main 127.0.0.1 {ports[0]} 1", sentinel=True)
        assert works(url("rediss+sentinel", [port], "/main"))

        node, port = serve("cluster-enabled yes", "tls-cluster yes", f"cluster-port {free_port()}")
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        until(lambda: "cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO"))
        assert works(url("rediss+cluster", [port]) + "&min_replicas=0")


def test_a_process_that_only_closes_a_session_stays_small(server):
    script = f"""
import psutil
from leaderlib.clock import now
from leaderlib.schemes import backend_for
from leaderlib.url import Url
backend = backend_for(Url({server.url!r}))
backend.bind("app", 10)
backend.close("0", now() + 10)
print(psutil.Process().memory_info().rss)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 50e6
