import base64
import contextlib
import json
import logging
import os
import re
import signal
import subprocess
from urllib.parse import quote

import pytest
import urllib3

import leaderlib
from leaderlib.clock import now
from leaderlib.contract import Claim
from tests.backends.over_http import SeveralEndpoints
from tests.backends.probes import bare, events_of, outlives, patiently, refusal, until_a_renewal_fails, watching
from tests.children import LEADERLIB, Child
from tests.servers.base import ROOT
from tests.servers.certificates import Certificates
from tests.servers.etcd import Etcd
from tests.servers.proxy import Proxy, http_reply
from tests.waiting import until, until_queued

pytestmark = pytest.mark.xdist_group("etcd-own")

PASSWORD = "p@ss/w%rd-7f3a"


@pytest.fixture(scope="module")
def server():
    with Etcd() as etcd:
        yield etcd


@pytest.fixture(scope="module")
def guarded():
    """An etcd whose logins last a second or two, set up with the commands in the docs."""
    with Etcd("--auth-token-ttl=1", "--bcrypt-cost=4") as etcd:
        for line in re.findall(r"^etcdctl ((?:role|user) .*)", (ROOT / "docs/backends/etcd.md").read_text(), re.M):
            etcd.ctl(*line.replace("user add my-app", f"user add my-app:{PASSWORD}").split())
        etcd.ctl("user", "add", "root:root")
        etcd.ctl("auth", "enable")
        etcd.url = f"etcd://my-app:{quote(PASSWORD, safe='')}@{etcd.hosts}"
        yield etcd


@pytest.fixture
def stored(server, namespace):
    return lambda: server.ctl("get", "--prefix", "--keys-only", f"/{namespace}/").split()


class TestEtcd(SeveralEndpoints):
    kind, durable, scheme = Etcd, Etcd, "etcd"


def test_the_stored_layout_is_pinned(server, namespace, connect_to, stored):
    with connect_to(server.url, identity="me").lock("a/b") as lease:
        [entry] = json.loads(server.ctl("get", f"/{namespace}/lock/a%2Fb/claim", "--write-out=json"))["kvs"]
        assert entry["create_revision"] == lease.token
        assert entry["lease"]
        assert json.loads(base64.b64decode(entry["value"]))["identity"] == "me"
    with bare(server.url, namespace) as backend:
        session = backend.open(now() + 20).session
        backend.claim(Claim(session, "queue/x", "7", '{"id":"7"}', shared=True), None, now() + 20)
        backend.claim(guard := Claim(session, "lock/x", "8", '{"id":"8"}'), None, now() + 20)
        backend.store(guard, "v", now() + 20)
    paths = "lock/x/claim", "lock/x/marker", "lock/x/value", "queue/x/claim/7"
    assert stored() == [f"/{namespace}/{path}" for path in paths]
    assert server.ctl("get", f"/{namespace}/lock/x/marker", "--print-value-only") == '{"id":"8","v":1,"ttl":30}\n'


def test_the_lease_follows_the_servers_minimum_ttl(server, namespace):
    with bare(server.url, namespace, ttl=0.5) as backend:
        assert backend.open(now() + 20).ttl == 2


@pytest.mark.parametrize("others", [0, 100])
def test_a_deleted_record_is_noticed_although_the_keep_alive_succeeds(server, namespace, connect_to, others):
    coordinator = connect_to(server.url, ttl=6)
    lease, *kept = (coordinator.elector(f"job{number}").try_acquire() for number in range(1 + others))
    server.ctl("del", f"/{namespace}/lock/job0/claim")
    assert lease.wait_for_stop(20)
    assert all(other.valid for other in kept)


def test_a_successor_in_the_same_session_does_not_vouch_for_a_deleted_claim(server, namespace):
    with bare(server.url, namespace) as backend:
        session = backend.open(now() + 20).session
        claims = [Claim(session, f"lock/{n % 100}", f"c{n}", f'{{"id":"c{n}"}}') for n in range(101)]
        for claim in claims:
            if claim is claims[-1]:
                server.ctl("del", "--prefix", f"/{namespace}/lock/0/")
            claim.token = backend.claim(claim, None, now() + 20).token
        assert set(backend.renew(session, claims, now() + 20)) == {claim.id for claim in claims[1:]}


@pytest.mark.parametrize("count", [1, 100])
def test_a_deposed_leader_cannot_revoke_the_claims_of_a_session_that_has_renewed_since(namespace, count):
    with Etcd() as etcd, bare(etcd.url, namespace, ttl=120) as backend, bare(etcd.url, namespace) as guard:
        session = backend.open(now() + 20).session
        claims = [Claim(session, f"lock/{n}", f"c{n}", f'{{"id":"c{n}"}}') for n in range(count + 1)]
        for claim in claims:
            claim.token = backend.claim(claim, None, now() + 20).token
        *listed, late = claims
        unanswered = Claim(session, "lock/0", "lost", '{"id":"lost"}')  # so that a renewal lists one key twice
        known = etcd.ctl("lease", "list").split()[3:]
        etcd.daemons[0].kill()  # a restart begins a new term
        etcd.daemons[0].start()
        etcd.wait()

        def renewed():
            with contextlib.suppress(leaderlib.Unavailable):
                return backend.renew(session, [unanswered, *listed], now() + 20)

        assert set(until(renewed)) == {claim.id for claim in listed}
        assert backend.claim(late, None, now() + 20).token == late.token
        term = backend._leases.current(session).term
        backend._leases.replace(session, term, 120, now() + 20)  # as after a lost reply
        for id in known:
            etcd.ctl("lease", "revoke", id)
        assert etcd.ctl("get", "--prefix", "--keys-only", f"/{namespace}/").count("/marker") == len(claims)
        assert [guard.read(claim.key, now() + 20)[0].token for claim in claims] == [claim.token for claim in claims]
        guard.close(session, now() + 20)
        assert not guard.keys("lock", now() + 20)


def test_a_change_that_was_compacted_away_still_wakes_a_watch(server, namespace, connect_to):
    with server.proxied() as (url, proxy), bare(url, namespace) as backend:
        woken = watching(backend, "lock/job")
        proxy.hold()
        with connect_to(server.url).lock("job") as lease:
            pass
        server.ctl("compact", "--physical", str(lease.token + 1))
        proxy.reset()
        proxy.heal()
        assert woken.wait(20)


def test_a_member_without_a_quorum_renews_nothing_and_ends_its_watches(namespace, caplog):
    caplog.set_level(logging.DEBUG, "leaderlib")
    with Etcd(members=3) as cluster, bare(f"etcd://{cluster.endpoints[0]}", namespace) as backend:
        session = backend.open(now() + 20).session
        watching(backend, "lock/job")
        for daemon in cluster.daemons[1:]:
            daemon.signal(signal.SIGSTOP)
            os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)  # its threads run on for a moment
        with pytest.raises(leaderlib.Unavailable):
            backend.renew(session, [], now() + 1)
        until(lambda: "no leader" in caplog.text)


def test_a_lease_and_a_watch_outlive_their_login(guarded, connect_to, caplog):
    caplog.set_level(logging.DEBUG, "leaderlib")
    coordinator = connect_to(guarded.url, namespace="leaderlib")
    with bare(guarded.url, "leaderlib") as backend:
        backend.read("lock/job", now() + 20)
        with coordinator.lock("job") as lease:
            outlives(lease)  # renewals are further apart than a login lasts
            woken = watching(backend, "lock/job")
        assert woken.wait(20)
        assert not [finding for finding in backend.diagnose(now() + 20) if finding.cure]
    assert "7f3a" not in caplog.text


def test_a_refused_login_says_what_to_do(guarded):
    wrong = guarded.url.replace("7f3a", "0c1d")
    assert "refused the user name or password" in refusal(wrong, wrong.split("@")[0][-4:])
    assert "needs a login" in refusal(f"etcd://{guarded.hosts}")
    assert "readwrite on the prefix /other/" in refusal(guarded.url, PASSWORD, namespace="other")


def test_a_password_does_no_harm_before_logins_are_turned_on(server, connect_to):
    with connect_to(f"etcd://my-app:secret@{server.hosts}").lock("job") as lease:
        assert lease.valid


def test_a_server_without_its_gateway_says_how_to_turn_it_on():
    with Etcd("--enable-grpc-gateway=false") as etcd:
        assert "enable-grpc-gateway" in refusal(etcd.url)


def test_a_full_server_is_reported(namespace):
    with Etcd("--quota-backend-bytes=1") as etcd, bare(etcd.url, namespace) as backend:
        with pytest.raises(subprocess.CalledProcessError):
            etcd.ctl("put", "a", "b")
        assert "out of space" in refusal(etcd.url)
        assert [finding.check for finding in backend.diagnose(now() + 20) if finding.cure] == ["alarms"]


def test_doctor_finds_a_member_that_applied_a_refused_write_when_it_restarted(namespace):
    with Etcd(members=3) as etcd, bare(etcd.url, namespace) as backend:

        def post(path, **body):
            return urllib3.request("POST", f"http://{etcd.endpoints[0]}/v3/{path}", json=body).status

        def agreement():
            return next(each for each in backend.diagnose(now() + 20) if each.check == "agreement")

        assert not agreement().cure
        post("kv/put", key="YQ==")
        post("maintenance/alarm", action="ACTIVATE", alarm="NOSPACE", memberID=1)
        post("kv/deleterange", key="YQ==")
        assert post("kv/put", key="Yg==") != 200
        post("maintenance/alarm", action="DEACTIVATE", alarm="NOSPACE", memberID=1)
        etcd.daemons[0].signal(signal.SIGTERM)
        etcd.daemons[0].process.wait()
        assert "unknown" in until(lambda: patiently(agreement)).result
        etcd.daemons[0].start()
        etcd.wait()
        until(lambda: "replace the member" in getattr(patiently(agreement), "cure", ""))


@pytest.mark.parametrize("key", ["claim", "marker"])
def test_a_holder_whose_etcd_lease_is_revoked_is_waited_out(server, namespace, connect_to, key):
    with server.proxied() as (url, proxy):
        lease = connect_to(url, ttl=3).elector("job").try_acquire()
        proxy.hold()
        [entry] = json.loads(server.ctl("get", f"/{namespace}/lock/job/{key}", "--write-out=json"))["kvs"]
        server.ctl("lease", "revoke", f"{entry['lease']:x}")
        rival = connect_to(server.url, ttl=2).elector("job")
        successor = until(rival.try_acquire)
        assert not lease.valid
        assert successor.token > lease.token


def test_a_marker_that_a_live_session_keeps_blocks_its_name_for_one_ttl(server, namespace, client_of):
    a, b = client_of(server.url), client_of(server.url)
    a.take("lock/x")
    server.ctl("put", f"/{namespace}/lock/x/marker", '{"id":"7","v":1,"ttl":1}', "--ignore-lease")
    server.ctl("del", f"/{namespace}/lock/x/claim")
    started = now()
    until(lambda: b.claim(b.new("lock/x")))
    assert 1 <= now() - started < 15


def test_an_election_goes_on_through_a_quota_alarm(connect_to):
    with Etcd(f"--quota-backend-bytes={2**17}") as etcd:
        leases = []
        leader = connect_to(etcd.url, ttl=6).elector("job")
        leader.start(leases.append)
        until(lambda: leases)
        newcomer = connect_to(etcd.url)
        events = events_of(newcomer)
        assert newcomer.elector("job").leader()
        junk = {"key": "junk", "value": "x" * 2000}
        until(lambda: urllib3.request("POST", f"http://{etcd.hosts}/v3/kv/put", json=junk).status != 200, 60)
        standby = newcomer.elector("job")
        standby.start(leases.append)
        outlives(leases[0], 4)  # longer than it could last unrenewed
        revision = json.loads(etcd.ctl("get", "junk", "--keys-only", "--write-out=json"))["header"]["revision"]
        for command in f"compact --physical {revision}", "defrag", "alarm disarm":
            etcd.ctl(*command.split())
        leader.stop()
        until(lambda: standby.is_leader)
        standby.stop()
        assert any(event.kind == "refused" and "alarm disarm" in event.reason for event in events)


def test_a_learner_among_the_endpoints_is_passed_over(server, connect_to):
    refusal = '{"code":9,"message":"etcdserver: rpc not supported for learner"}'  # as etcd 3.6 sends it
    with server.proxied() as (url, proxy):
        proxy.answer(http_reply(400, refusal, "application/json"))
        with connect_to(f"{url},{server.hosts}").lock("job") as lease:
            outlives(lease, 1)


def test_a_gateways_page_that_quotes_the_login_gives_nothing_away(guarded):
    with guarded.proxied() as (url, proxy):
        proxy.answer(http_reply(400, f'Blocked: {{"name": "my-app", "password": "{PASSWORD}"}}'))
        assert "Blocked" in refusal(url, PASSWORD)


def test_a_password_that_is_wrong_for_a_while_costs_no_lease(guarded, connect_to):
    def set_password(password):
        command = guarded.command("--user=root:root", "user", "passwd", "my-app", "--interactive=false")
        subprocess.run(command, input=f"{password}\n", text=True, check=True, capture_output=True)

    coordinator = connect_to(guarded.url, namespace="leaderlib")
    events = events_of(coordinator)
    with coordinator.lock("job") as lease:
        try:
            set_password("another")
            until_a_renewal_fails(events)
        finally:
            set_password(PASSWORD)
        outlives(lease, 1)


def test_a_certificate_may_be_renewed_while_etcd_restarts_trusting_only_the_new_one(tmp_path, connect_to, children):
    old, new = Certificates(tmp_path / "live"), Certificates(tmp_path / "new")
    with Etcd(tls=old) as etcd:
        holder = connect_to(etcd.url, namespace="leaderlib", ttl=30)
        events = events_of(holder)
        with holder.lock("job") as lease:
            waiter = children(Child([*LEADERLIB, "run", "job", "--wait", "--", "true"], LEADERLIB_URL=etcd.url))
            until_queued(holder, "job")
            etcd.daemons[0].kill()
            etcd.daemons[0].command += [f"--cert-file={new.server_cert}", f"--key-file={new.server_key}"]
            etcd.daemons[0].command += [f"--trusted-ca-file={new.ca}"]
            etcd.daemons[0].start()
            until(lambda: any("certificate" in event.reason for event in events))
            for file in "ca", "client_cert", "client_key":
                getattr(old, file).write_bytes(getattr(new, file).read_bytes())
            outlives(lease, 1)
        assert waiter.wait(30) == 0, waiter.errors


@pytest.mark.parametrize("url", ["etcd://host/path", "etcd://user@host", "etcd://host?ca=x", "etcd://"])
def test_a_url_that_cannot_work_is_refused_before_any_io(url):
    with pytest.raises(leaderlib.ConfigError):
        leaderlib.connect(url)


def test_renewals_of_many_leases_leave_a_member_that_answers_with_errors(server, connect_to):
    with Proxy() as failing, Proxy() as healthy:
        port = server.endpoints[0].port
        coordinator = connect_to(f"etcd://127.0.0.1:{failing.route(port)},127.0.0.1:{healthy.route(port)}", ttl=10)
        leases = [coordinator.elector(f"job{number}").acquire() for number in range(70)]
        outlives(leases[0], 1)
        failing.answer(http_reply(503, '{"error":"etcdserver: no leader","code":14}', "application/json"))
        outlives(leases[0], 1)
        assert healthy.requests
