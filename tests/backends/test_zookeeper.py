import contextlib
import json
import re
import signal
import socket
import threading
import time
from urllib.parse import quote

import psutil
import pytest
from kazoo.client import KazooClient
from kazoo.security import make_digest_acl

import leaderlib
from leaderlib import ConfigError, Unavailable
from leaderlib.clock import now
from leaderlib.contract import SessionGone
from tests.backends.probes import failure
from tests.conformance.test_contract import Client, soon
from tests.servers.base import free_port
from tests.servers.clock import SteppedClock
from tests.servers.zookeeper import ZooKeeper, ask, tls_settings
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("zookeeper-own")

PASSWORD = "s3cr@t/100%:x"


@pytest.fixture(scope="module")
def server(certificates):
    port = free_port()
    with ZooKeeper(settings=tls_settings(certificates, certificates.ca.parent, port)) as server:
        server.tls_url = f"zookeepers://127.0.0.1:{port}"
        yield server


@pytest.fixture(scope="module")
def ensemble():
    with ZooKeeper(size=3) as ensemble:
        yield ensemble


@pytest.fixture
def operator(server):
    client = KazooClient(server.hosts)
    client.start(timeout=60)
    yield client
    client.stop()
    client.close()


def watches(server):
    return int(re.search(r"zk_watch_count\s+(\d+)", ask(server.nodes[0], "mntr"))[1])


def test_the_stored_layout(server, operator, connect_to, client_of, namespace):
    with connect_to(f"{server.url}/apps/billing").lock("orders/42") as lease:
        key = f"/apps/billing/{namespace}/lock/orders%2F42"
        (claim,) = operator.get_children(key)
        data, stat = operator.get(f"{key}/{claim}")
    assert (json.loads(data)["id"], stat.czxid, bool(stat.ephemeralOwner)) == (claim, lease.token, True)
    a = client_of(server.url)
    a.backend.store(a.take("job/x"), "{}", soon())
    assert operator.get(f"/{namespace}/.values/job/x")[0] == b"{}"


@pytest.mark.parametrize("rest", ["a/x//y", "a/x/../y", "user@a", "a?ca=ca.pem"])
def test_a_url_that_cannot_work_is_refused(rest):
    with pytest.raises(ConfigError):
        leaderlib.connect(f"zookeeper://{rest}")


def test_the_lease_follows_the_timeout_that_the_server_granted(server, connect_to):
    with connect_to(server.url, ttl=3600).lock("x") as lease:
        assert lease.remaining < 120


@pytest.mark.parametrize("recursive", [False, True])
def test_a_release_after_an_operators_delete_spares_the_successor(server, operator, client_of, namespace, recursive):
    a = client_of(server.url)
    first = a.take("lock/x")
    operator.delete(f"/{namespace}/lock/x" + ("" if recursive else f"/{first.id}"), recursive=recursive)
    assert first.id not in a.backend.renew(a.session, [first], soon())
    second = a.take("lock/x")
    a.backend.release(first, soon())
    assert a.ids("lock/x") == [second.id]


def test_no_claim_lands_once_the_session_has_ended(server, client_of):
    a, b = client_of(server.url), client_of(server.url)
    b.backend.close(a.session, soon())
    with contextlib.suppress(Unavailable, SessionGone):  # the first to notice that the connection is gone
        a.claim(a.new("lock/x"))
    with pytest.raises(SessionGone):
        a.claim(a.new("lock/x"))
    assert b.ids("lock/x") == []


def test_a_session_that_is_not_renewed_expires_though_its_process_reads_and_watches(server, client_of):
    a = client_of(server.url)
    a.backend.ttl = 1
    a.session = a.backend.open(soon()).session
    a.take("lock/x")
    a.backend.watch("lock/x", lambda: None)
    until(lambda: a.ids("lock/x") == [])


def test_a_close_lands_even_if_no_reply_gets_back(server, client_of):
    b = client_of(server.url)
    with server.proxied() as (url, proxy):
        a = client_of(url)
        a.take("lock/x")
        a.backend.disconnect()
        proxy.hold("replies")
        with pytest.raises(Unavailable):
            a.backend.close(a.session, now() + 0.3)
        until(lambda: b.ids("lock/x") == [], timeout=10)


def test_another_client_can_close_a_session_through_any_server(ensemble, client_of):
    b = client_of(ensemble.url)
    for node in ensemble.nodes:
        a = client_of(ensemble.url)
        a.take("lock/x")
        client_of(f"zookeeper://127.0.0.1:{node.port}").backend.close(a.session, soon())
        assert b.ids("lock/x") == []


def test_a_dead_sessions_container_blocks_nobody(server, client_of):
    a, b = client_of(server.url), client_of(server.url)
    for key in "lock/x", "next/x":
        a.take(key)
    a.backend.close(a.session, soon())
    claim = b.new("lock/x")
    assert b.claim(claim, unless="next/x").id == claim.id


def test_many_names_and_watches_leave_nothing(server, operator, connect_to, client_of, namespace):
    coordinator, dead = connect_to(server.url), client_of(server.url)
    for number in range(200):
        with coordinator.lock(str(number)):
            pass
    assert operator.get_children(f"/{namespace}/lock") == operator.get_children(f"/{namespace}/next") == []
    before = watches(server)
    for number in range(200):
        placed = threading.Event()
        dead.backend.watch(f"lock/{number}", placed.set)
        assert placed.wait(10)
        dead.backend.unwatch(f"lock/{number}")
    until(lambda: watches(server) <= before)
    dead.take("lock/x")
    dead.backend.close(dead.session, soon())
    until(lambda: operator.get_children(f"/{namespace}/lock") == [])


def test_a_restart_keeps_the_lease_the_watches_and_the_order_of_tokens(connect_to, client_of):
    with ZooKeeper(host="::1") as server:
        lease = connect_to(server.url, ttl=120).elector("x").acquire()
        woken, watcher = threading.Event(), client_of(server.url)
        watcher.backend.watch("lock/x", woken.set)
        assert woken.wait(10)
        # Until its session ends, the server must be able to write that end to its log and read it back.
        with pytest.raises(ConfigError, match="several coordinators"):
            [watcher.take(f"lock/{number}{'x' * 3000}") for number in range(1000)]
        watcher.backend.close(watcher.session, soon())
        server.daemons[0].kill()
        woken.clear()
        server.daemons[0].start()
        server.wait()
        assert woken.wait(20)
        rival = connect_to(server.url).elector("x")
        assert rival.try_acquire() is None
        assert lease.valid
        woken.clear()
        lease.release()
        assert woken.wait(20)
        assert rival.acquire(timeout=20).token > lease.token
        rival.resign()


def test_a_server_with_a_smaller_timeout_cannot_end_a_session_early(connect_to):
    with ZooKeeper() as server, server.proxied() as (url, proxy):
        lease = connect_to(url, ttl=30).elector("x").acquire()
        server.daemons[0].kill()
        [config] = server.folder.glob("*/zoo.cfg")
        config.write_text(config.read_text().replace("maxSessionTimeout=120000", "maxSessionTimeout=1000"))
        proxy.hold("replies")  # so the holder never learns what that server grants
        server.daemons[0].start()
        server.wait()
        sent = proxy.requests
        until(lambda: proxy.requests > sent)
        time.sleep(0.2)
        proxy.hold()
        with pytest.raises(leaderlib.Busy):
            connect_to(server.url).elector("x").acquire(timeout=2.5)
        proxy.heal()
        lease.release()


def test_a_step_of_the_servers_clock_ends_no_session_early(connect_to, tmp_path):
    clock = SteppedClock(tmp_path)
    with ZooKeeper(prefix=clock.prefix) as server, server.proxied() as (url, proxy):
        lease = connect_to(url, ttl=3).elector("x").acquire()
        proxy.hold()
        clock.set(3600)
        with connect_to(server.url) as rival, rival.lock("x", timeout=20) as successor:
            assert not lease.valid
            assert successor.token > lease.token


def test_servers_that_are_no_ensemble_are_reported(server, client_of):
    a = client_of(f"{server.url},127.0.0.1:{free_port()}")
    assert [finding.check for finding in a.backend.diagnose(soon()) if finding.cure] == ["endpoints"]


def test_endpoints_that_are_down_or_silent_are_passed_over(server, connect_to):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"zookeeper://127.0.0.1:{free_port()},127.0.0.1:{silent.getsockname()[1]},{server.hosts}"
        with connect_to(url, connect_timeout=20).lock("x"):
            pass


def test_an_outage_names_the_endpoints_and_the_cause(connect_to):
    a, b = (f"127.0.0.1:{free_port()}" for _ in range(2))
    text = failure(connect_to(f"zookeeper://{a},{b}", connect_timeout=0.5), Unavailable)
    assert f"cannot reach ZooKeeper at {a}, {b} (connection refused)" in text


def test_a_login_protects_all_that_it_creates_and_leaks_no_secret(server, operator, connect_to, namespace, caplog):
    chroot = f"/{namespace}-chroot"
    narrowest = make_digest_acl("app", PASSWORD, create=True, delete=True, read=True, write=True)
    operator.create(chroot, acl=[narrowest])
    url = f"zookeeper://app:{quote(PASSWORD, safe='')}@{server.hosts}{chroot}"
    with caplog.at_level(1):
        a = Client(url, namespace)
        claims = [a.take("lock/y"), a.take("queue/y", shared=True)]
        assert a.backend.store(claims[0], "{}", soon())
        assert not any(finding.cure for finding in a.backend.diagnose(soon()))
        with (coordinator := connect_to(url)).lock("x") as lease:
            shown = repr([coordinator, lease, a.backend])
        wrong = failure(connect_to(url.replace("app:", "app:wrong")))
        assert "denied the user 'app'" in wrong
        assert "no login" in failure(connect_to(server.url + chroot))
    for secret in "s3cr", a.session.split(":")[1]:
        assert secret not in caplog.text + wrong + shown

    def tree(path):
        return [path, *(below for child in operator.get_children(path) for below in tree(f"{path}/{child}"))]

    operator.add_auth("digest", f"app:{PASSWORD}")
    paths = tree(chroot)
    assert len(paths) > 10
    for path in paths:
        assert [(acl.perms, acl.id.scheme) for acl in operator.get_acls(path)[0]] == [(narrowest.perms, "digest")]
    a.backend.disconnect()


def test_tls_carries_large_values_for_many_threads(server, certificates, connect_to):
    coordinator = connect_to(f"{server.tls_url}?{certificates.query}", connect_timeout=30)
    seen = []

    def work(name):
        elector = coordinator.elector(name, value="v" * 16000)
        for _ in range(10):
            elector.acquire()
            seen.append(elector.leader().value)
            elector.resign()

    threads = [threading.Thread(target=work, args=(str(number),)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == ["v" * 16000] * 80


def test_a_wrong_authority_or_no_client_certificate_is_a_config_error(server, certificates, connect_to):
    other = certificates.query.replace(str(certificates.ca), str(certificates.other_ca))
    assert "give the CA that signed it" in failure(connect_to(f"{server.tls_url}?{other}", connect_timeout=30))
    assert "?cert=&key=" in failure(connect_to(f"{server.tls_url}?ca={certificates.ca}", connect_timeout=30))


def test_a_certificate_for_another_host_is_a_config_error(certificates, connect_to, tmp_path):
    port = free_port()
    with ZooKeeper(settings=tls_settings(certificates, tmp_path, port, "misnamed")):
        url = f"zookeepers://127.0.0.1:{port}?{certificates.query}"
        assert "mismatch" in failure(connect_to(url, connect_timeout=30))


def test_a_server_without_its_quorum_renews_nothing(ensemble, client_of):
    modes = [ask(node, "srvr") for node in ensemble.nodes]
    leader = next(number for number, mode in enumerate(modes) if "Mode: leader" in mode)
    a = client_of(f"zookeeper://127.0.0.1:{ensemble.nodes[leader].port}")
    held = a.take("lock/x")
    assert [finding.check for finding in a.backend.diagnose(soon()) if finding.cure] == ["endpoints"]
    followers = [daemon for number, daemon in enumerate(ensemble.daemons) if number != leader]
    try:
        for daemon in followers:
            daemon.signal(signal.SIGSTOP)
        until(lambda: all(psutil.Process(d.process.pid).status() == psutil.STATUS_STOPPED for d in followers))
        with pytest.raises(Unavailable):
            a.backend.renew(a.session, [held], now() + 0.5)
    finally:
        for daemon in followers:
            daemon.signal(signal.SIGCONT)


@pytest.mark.parametrize(("mode", "fault"), [("follower", "freeze"), ("leader", "kill"), ("leader", "freeze")])
def test_the_holder_survives_the_loss_of_its_own_server(ensemble, connect_to, mode, fault):
    ensemble.wait()
    victim = next(node for node in ensemble.nodes if f"Mode: {mode}" in ask(node, "srvr"))
    daemon = ensemble.daemons[ensemble.nodes.index(victim)]
    url = f"zookeeper://127.0.0.1:{victim.port},{ensemble.hosts}"
    with connect_to(url, ttl=15, connect_timeout=30).lock("x") as lease:
        try:
            daemon.kill() if fault == "kill" else daemon.signal(signal.SIGSTOP)
            unrenewed_end = time.monotonic() + lease.remaining
            until(lambda: not lease.valid or time.monotonic() + lease.remaining > unrenewed_end + 3.5)
            assert lease.valid
        finally:
            daemon.start() if fault == "kill" else daemon.signal(signal.SIGCONT)
