"""Redlock on three servers."""

import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from leaderlib import ConfigError, Unavailable
from leaderlib.clock import now
from leaderlib.contract import Evidence
from tests.conformance.test_contract import Client, soon
from tests.servers.redis import UNGUARDED, Redlock
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("redlock-own")

LOCK, REGISTER = "{app}:lock/x", "{app}:register"


@pytest.fixture
def servers():
    with Redlock() as running:
        yield running


@pytest.fixture
def client(servers):
    """Makes clients whose session is on every server that runs."""
    made = []

    def make():
        made.append(each := Client(servers.url, "app"))
        running = [node.client for node in servers.nodes if node.daemon.process.poll() is None]
        renew_until(each, [], lambda: all(node.exists(f"{{app}}:session:{each.session}") for node in running))
        return each

    yield make
    for each in made:
        each.backend.disconnect()


def renew_until(client, claims, condition):
    def renewed():
        assert len(client.backend.renew(client.session, claims, soon())) == len(claims)
        return condition()

    until(renewed)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_one_lost_server_costs_no_lease_and_no_time_and_two_stop_all_grants(servers, connect_to, fault):
    coordinator = connect_to(servers.url, connect_timeout=3)
    lease = coordinator.elector("held").acquire()
    servers.nodes[0].daemon.signal(fault)
    started = now()
    for _ in range(200):
        with coordinator.lock("x", timeout=0):
            pass
    assert now() - started < 10  # waiting for it even once a call would take 60 s
    assert connect_to(servers.url).elector("held").try_acquire() is None
    assert lease.valid
    servers.nodes[1].daemon.signal(fault)
    with pytest.raises(Unavailable, match="2 are needed"), coordinator.lock("x"):
        pass


def test_the_granted_ttl_allows_for_drift(servers, connect_to):
    coordinator = connect_to(servers.url, ttl=10)
    with coordinator.lock("x"):
        assert coordinator.granted_ttl == pytest.approx(9.9)


def test_tokens_rise_when_the_server_with_the_fastest_clock_leaves(servers, client):
    a, b = client(), client()
    servers.nodes[2].daemon.kill()
    servers.nodes[0].client.set("{app}:token", ahead := 9 * 10**15)
    first = a.take("lock/x")
    assert first.token > ahead
    servers.nodes[2].restart()
    renew_until(b, [], lambda: servers.nodes[2].client.exists(f"{{app}}:session:{b.session}"))
    servers.nodes[0].daemon.kill()
    assert b.backend.read("lock/x", soon())[0].token == b.claim(b.new("lock/x")).token == first.token
    b.backend.release(first, soon())
    assert b.take("lock/x").token > first.token


def test_a_claim_renews_its_session_on_a_server_that_the_last_renewal_missed(servers, client):
    a = client()
    before = a.backend.survey({}, soon())
    held = a.take("lock/x")
    a.backend.survey({each.generation: Evidence(0, {20: each.stamp}) for each in before}, soon())
    assert a.ids("lock/x") == [held.id]


def test_a_leftover_on_one_server_is_no_holder(servers, client):
    a = client()
    servers.nodes[0].client.set(LOCK, '7 {"id":"gone"}')
    assert a.ids("lock/x") == []
    assert [a.take("lock/x").id] == a.ids("lock/x")


def test_a_split_vote_is_withdrawn_and_never_called_busy(servers, client):
    a = client()
    for node, rival in zip(servers.nodes, "bc", strict=False):
        node.client.set(LOCK, f'0 {{"id":"{rival}"}}')
    with pytest.raises(Unavailable):
        a.backend.claim(a.new("lock/x"), None, now() + 0.3)
    for node in servers.nodes:
        node.client.pexpire(LOCK, 200)
    a.take("lock/x")


def test_of_simultaneous_single_tries_exactly_one_wins(client):
    clients, barrier = [client() for _ in range(3)], Barrier(3)

    def try_each(each):
        won = []
        for number in range(200):
            claim = each.new(f"lock/{number}")
            barrier.wait(30)
            each.claim(claim)
            won.append(bool(claim.token))
        return won

    with ThreadPoolExecutor(3) as pool:
        assert {sum(outcomes) for outcomes in zip(*pool.map(try_each, clients), strict=True)} == {1}


def test_a_claim_and_a_value_survive_a_rolling_restart_without_data(servers, client):
    a = client()
    held = a.take("lock/x")
    assert a.backend.store(held, "history", soon())
    for node in servers.nodes:
        node.restart()
        renew_until(a, [held], lambda node=node: node.client.get(LOCK) == f"{held.token} {held.data}")
        assert a.backend.load("lock/x", soon()) == "history"


def test_a_repair_does_not_bring_back_a_claim_that_is_being_released(servers, client):
    a = client()
    held = a.take("lock/x")
    record = servers.nodes[0].client.get(LOCK)
    a.backend.release(held, soon())
    for node in servers.nodes[1:]:  # as a renewal sees a release that has reached one server so far
        node.client.set(LOCK, record)
        node.client.hset(REGISTER, held.key, f"{a.session} {record}")
        node.client.hset(f"{{app}}:session:{a.session}", held.id, held.key)
    a.backend.renew(a.session, [held], soon())
    assert not servers.nodes[0].client.exists(LOCK)


def test_a_claim_on_a_minority_is_lost_and_stores_nothing(servers, client):
    a = client()
    held = a.take("lock/x")
    for node in servers.nodes[1:]:
        node.client.delete(LOCK)
        node.client.hdel(REGISTER, held.key)
    assert not a.backend.store(held, "late", soon())
    assert a.backend.load("lock/x", soon()) is None
    assert held.id not in a.backend.renew(a.session, [held], soon())


def test_restarted_servers_do_not_vote_while_a_forgotten_holder_may_run(servers, connect_to):
    rival = connect_to(f"{servers.address}?restart_guard=3", ttl=3)
    with servers.proxied() as (url, proxy):
        lease = connect_to(url, ttl=3).elector("x").acquire()
        proxy.hold()
        for node in servers.nodes[:2]:
            node.restart()
        with rival.lock("x", timeout=0) as successor:
            assert not lease.valid
            assert successor.token > lease.token


def test_one_server_under_two_names_is_refused(servers, connect_to):
    a, b, _ = servers.nodes
    b.daemon.kill()
    with pytest.raises(ConfigError, match="vote twice"):
        connect_to(f"redlock://{a},localhost:{a.port},{b}?{UNGUARDED}").elector("x").try_acquire()


def test_a_password_that_a_majority_refuses_is_a_config_error(servers, connect_to):
    servers.nodes[0].client.config_set("requirepass", "secret")
    assert connect_to(servers.url).elector("x").try_acquire()
    servers.nodes[1].client.config_set("requirepass", "secret")
    with pytest.raises(ConfigError, match="password"):
        connect_to(servers.url).elector("y").try_acquire()


def test_doctor_names_the_server_that_is_down(servers, client):
    servers.nodes[1].daemon.kill()
    findings = client().backend.diagnose(soon())
    [problem] = [finding for finding in findings if finding.check == "server" and finding.cure]
    assert str(servers.nodes[1]) in problem.result
