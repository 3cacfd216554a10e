"""One Redis server: what it stores, and the ways in which it forgets."""

import logging
import os
import signal
import threading

import pytest

from leaderlib import Busy, ConfigError, Unavailable
from leaderlib.clock import now
from leaderlib.contract import NotYet
from tests.backends.probes import bare
from tests.conformance.test_contract import Client, soon
from tests.servers.redis import Redis
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("redis-own")

REGISTER_FIELDS = {"generation", "history", "replid", "age", "stamp", "ttls", "longest", "swept", "silence"}


@pytest.fixture
def server():
    with Redis() as running:
        yield running


@pytest.fixture
def node(server):
    return server.nodes[0]


@pytest.fixture
def client(server):
    made = Client(server.url, "app")
    yield made
    made.backend.disconnect()


def problems(url):
    with bare(url, "app", ttl=10) as backend:
        return {finding.check: finding.cure for finding in backend.diagnose(soon()) if finding.cure}


def test_the_stored_layout_is_the_documented_one(client, node):
    lock, entry = client.take("lock/a%2Fb"), client.take("queue/q", shared=True)
    client.backend.store(lock, "history", soon())
    session = f"{{app}}:session:{client.session}"
    expiring = {"{app}:lock/a%2Fb", f"{{app}}:queue/q/{entry.id}"}
    lasting = {
        "{app}:ids:queue/q",
        "{app}:token",
        "{app}:value:lock/a%2Fb",
        "{app}:register",
        "{app}:sessions",
        session,
    }
    assert set(node.client.keys()) == expiring | lasting
    assert {key for key in node.client.scan_iter() if 0 < node.client.pttl(key) <= 20_000} == expiring
    assert node.client.get("{app}:lock/a%2Fb") == f"{lock.token} {lock.data}"
    assert node.client.get("{app}:token") == str(entry.token)
    assert node.client.smembers("{app}:ids:queue/q") == {entry.id}
    assert node.client.hgetall(session) == {":ttl": "20000", lock.id: lock.key, entry.id: f"queue/q/{entry.id}"}
    stored = {"token": str(lock.token), "sequence": "1", "value": "history"}
    assert node.client.hgetall("{app}:value:lock/a%2Fb") == stored
    register = node.client.hgetall("{app}:register")
    assert register.pop(lock.key) == f"{client.session} {lock.token} {lock.data}"
    assert register.pop(f"queue/q/{entry.id}") == f"{client.session} {entry.token} {entry.data}"
    assert register.pop(f"session:{client.session}").startswith(f"20000 0 {register['stamp']} ")
    assert set(register) == REGISTER_FIELDS


def test_many_names_leave_only_the_counter_and_an_empty_register(server, node, connect_to):
    coordinator = connect_to(server.url, namespace="app")
    for number in range(2000):
        with coordinator.lock(f"name{number}"):
            pass
    assert [node.client.hlen(key) for key in node.client.keys("*session:*")] == [1]
    coordinator.close()
    until(lambda: sorted(node.client.keys()) == ["{app}:register", "{app}:token"])
    assert set(node.client.hkeys("{app}:register")) == REGISTER_FIELDS
    until(lambda: len(node.client.client_list()) == 1)


def test_tokens_rise_exactly_when_the_clock_is_behind_the_counter(client, node):
    node.client.set("{app}:token", ahead := 9 * 10**15 + 1)
    assert [client.take(f"lock/{name}").token for name in "ab"] == [ahead + 1, ahead + 2]
    assert client.backend.read("lock/b", soon())[0].token == ahead + 2


def test_a_lost_claim_says_when_the_holder_expires(client, node):
    node.client.set("{app}:lock/x", '7 {"id":"other"}', px=9000)
    assert 0 < client.claim(client.new("lock/x")).expires_in <= 9.001


def test_a_value_that_leaderlib_did_not_write_holds_the_name(server, node, connect_to):
    node.client.set("{app}:lock/x", b"\xff maintenance")
    with pytest.raises(Busy), connect_to(server.url, namespace="app").lock("x", timeout=0):
        pass


def test_a_key_that_is_deleted_frees_nothing_and_comes_back(server, node, connect_to):
    lease = connect_to(server.url, namespace="app", ttl=10).elector("x").acquire()
    record = node.client.getdel("{app}:lock/x")
    rival = connect_to(server.url, namespace="app").elector("x")
    assert rival.try_acquire() is None
    assert rival.leader().token == lease.token
    until(lambda: node.client.get("{app}:lock/x") == record)
    assert lease.valid


def test_a_holder_learns_that_another_has_taken_its_key(server, node, connect_to):
    lease = connect_to(server.url, namespace="app", ttl=3).elector("x").acquire()
    node.client.set("{app}:lock/x", '7 {"id":"other"}')
    assert lease.wait_for_stop(10)
    lease.release()
    assert node.client.get("{app}:lock/x") == '7 {"id":"other"}'


def test_flushed_scripts_are_loaded_again(server, node, connect_to):
    coordinator = connect_to(server.url)
    with coordinator.lock("x"):
        node.client.script_flush()
    node.client.script_flush()
    with coordinator.lock("x", timeout=0):
        pass


@pytest.mark.parametrize("data", ["none", "stale"])
def test_a_restart_gives_no_overlap_and_a_larger_token(server, node, connect_to, data):
    url = f"{server.address}?restart_guard=3"
    rival = connect_to(url, ttl=3)
    with rival.lock("warm"):
        pass
    if data == "stale":  # the file has the rival's session, but not the grant
        node.client.save()
    with server.proxied() as (proxied, proxy):
        holder = connect_to(proxied, ttl=3)
        lease = holder.elector("x").acquire()
        proxy.hold()  # so that it does not hear of the restart
        node.restart()
        with rival.lock("x", timeout=0) as successor:
            assert not lease.valid
            assert successor.token > lease.token


def test_the_restart_guard_lasts_15_seconds_and_spares_shared_claims(server, node):
    started = now()
    node.restart()
    client = Client(server.address, "app")
    client.backend.bind("app", 3)
    client.backend.disconnect()
    client.take("members/x", shared=True)
    with pytest.raises(NotYet) as delay:
        client.backend.claim(client.new("lock/x"), None, soon())
    assert started + 15 <= now() + delay.value.seconds <= now() + 16
    client.backend.disconnect()


def test_a_released_claim_that_an_old_file_brings_back_expires(server, node, connect_to):
    coordinator = connect_to(server.url, namespace="app", ttl=5)
    coordinator.elector("kept").acquire()
    with coordinator.lock("x"):
        node.client.save()
    node.restart()
    until(lambda: not node.client.exists("{app}:lock/x"))


def test_a_promoted_replica_grants_nothing_while_a_forgotten_holder_may_run(server, node, connect_to):
    replica = server.node(f"replicaof {node.host} {node.port}")
    node.wait_for_replicas(1)
    until(lambda: replica.client.info()["uptime_in_seconds"] > 4)
    replica.client.replicaof(node.host, server.node("requirepass other", password="other").port)
    lease = connect_to(server.url, ttl=3).elector("x").acquire()
    node.daemon.kill()
    replica.client.replicaof("NO", "ONE")
    with connect_to(f"redis://{replica}?restart_guard=3", ttl=3).lock("x", timeout=0) as successor:
        assert not lease.valid
        assert successor.token > lease.token


def test_a_demoted_server_answers_nothing_even_on_an_open_connection(server, node):
    clients = [Client(server.url, "app") for _ in range(5)]
    held = clients[0].take("lock/x")
    node.client.replicaof(node.host, server.node("requirepass other", password="other").port)
    calls = [
        lambda backend: backend.renew(held.session, [held], soon()),
        lambda backend: backend.read("lock/x", soon()),
        lambda backend: backend.load("lock/x", soon()),
        lambda backend: backend.claim(clients[3].new("lock/x"), None, soon()),
        lambda backend: backend.release(held, soon()),
    ]
    for each, call in zip(clients, calls, strict=True):
        for _ in "open", "new":
            with pytest.raises(Unavailable, match="replica"):
                call(each.backend)


def test_a_server_that_is_loading_is_waited_for(server, node, connect_to):
    node.client.mset({f"key{number}": os.urandom(2000) for number in range(100)})
    node.client.save()
    node.daemon.kill()
    node.daemon.command += ["--key-load-delay", "10000", "--loading-process-events-interval-bytes", "1024"]
    node.daemon.start()
    with connect_to(server.url, connect_timeout=30).lock("x", timeout=0):
        assert node.client.exists("key99")


def test_a_server_that_evicts_any_key_is_refused_unless_allowed(server, node, connect_to):
    node.client.config_set("maxmemory-policy", "allkeys-lru")
    assert connect_to(server.url).elector("no limit").try_acquire()
    node.client.config_set("maxmemory", "1gb")
    with pytest.raises(ConfigError, match=r"allkeys-lru.*noeviction"):
        connect_to(server.url).elector("x").try_acquire()
    assert connect_to(f"{server.url}&allow_eviction=true").elector("x").try_acquire()
    assert set(problems(f"{server.url}&allow_eviction=true")) == {"eviction", "restart guard"}


def test_a_server_that_has_become_unsafe_grants_nothing_and_ends_no_campaign(server, node, connect_to, caplog):
    coordinator = connect_to(server.url, ttl=3, connect_timeout=1)
    elector = coordinator.elector("x")
    elector.start()
    until(lambda: elector.is_leader)
    node.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    until(lambda: "noeviction" in caplog.text)
    with pytest.raises(ConfigError, match="noeviction"):
        coordinator.elector("y").try_acquire()
    until(lambda: not elector.is_leader)
    node.client.config_set("maxmemory-policy", "noeviction")
    until(lambda: elector.is_leader)


def test_a_full_server_grants_nothing_but_renews_and_releases(client, node):
    held = client.take("lock/x")
    node.client.config_set("maxmemory", 1)
    with pytest.raises(Unavailable, match="OOM"):
        client.claim(client.new("lock/y"))
    assert held.id in client.backend.renew(client.session, [held], soon())
    client.backend.release(held, soon())
    assert client.ids("lock/x") == client.ids("lock/y") == []


def test_a_delayed_store_does_not_undo_a_later_one(client):
    held = client.take("lock/x")
    client.backend._sequence = iter([2, 1])
    for value in "later", "delayed":
        assert client.backend.store(held, value, soon())
    assert client.backend.load("lock/x", soon()) == "later"


def test_a_dead_or_frozen_server_is_unavailable_by_the_deadline(client, node):
    large = client.new("lock/x", value="v" * 20_000_000)  # more than the socket's buffers take
    node.daemon.signal(signal.SIGSTOP)
    for call in (
        lambda deadline: client.backend.claim(large, None, deadline),
        lambda deadline: client.backend.read("lock/x", deadline),
    ):
        deadline = now() + 0.3
        with pytest.raises(Unavailable, match="no answer in time"):
            call(deadline)
        assert now() < deadline + 2
    node.daemon.kill()
    with pytest.raises(Unavailable, match=rf"^cannot reach Redis at {node} \(connection refused\)$"):
        client.ids("lock/x")


def test_a_watch_hears_nothing_of_other_keys_or_entries(client):
    entries = [client.take("queue/x", shared=True) for _ in range(2)]
    wakes, last = [], threading.Event()
    client.backend.watch(f"queue/x/{entries[0].id}", lambda: wakes.append(1))
    client.backend.watch("lock/last", last.set)
    assert last.wait(10)
    last.clear()
    client.backend.release(entries[1], soon())
    client.take("lock/x")
    client.take("lock/last")
    assert last.wait(10)
    assert len(wakes) == 1


def test_ended_watches_leave_no_subscription_and_no_thread(client, node):
    before = set(threading.enumerate())
    for number in range(1000):
        client.backend.watch(f"lock/{number}", lambda: None)
    until(lambda: len(node.client.pubsub_channels()) == 1000)
    [thread] = [each for each in set(threading.enumerate()) - before if each.name == "leaderlib-watch"]
    for number in range(1000):
        client.backend.unwatch(f"lock/{number}")
    until(lambda: not node.client.pubsub_channels())
    client.backend.disconnect()
    until(lambda: not thread.is_alive())


@pytest.mark.parametrize("fault", ["dropped", "silent"])
def test_a_broken_notification_link_is_replaced(server, node, client, fault):
    def subscribers():
        return {each["id"] for each in node.client.client_list("pubsub")}

    with server.proxied() as (url, proxy):
        watcher, woken = Client(url, "app"), threading.Event()
        watcher.backend.watch("lock/x", woken.set)
        assert woken.wait(10)
        woken.clear()
        first = subscribers()
        if fault == "dropped":
            node.client.client_kill_filter(_type="pubsub")
        else:
            connections = proxy.connections
            proxy.hold("replies")
            until(lambda: subscribers() - first or proxy.connections > connections)
            proxy.heal()
        until(lambda: subscribers() - first)
        assert woken.wait(10)
        watcher.backend.disconnect()


def test_waiters_poll_when_the_acl_forbids_channels(server, node, connect_to, caplog):
    node.client.execute_command("ACL", "SETUSER", "default", "resetchannels")
    holder = connect_to(server.url, ttl=60).elector("x")
    holder.acquire()
    standby = connect_to(server.url, ttl=60).elector("x")
    with caplog.at_level(logging.WARNING):
        standby.start()
        until(lambda: "waiters poll" in caplog.text)
    holder.resign()
    until(lambda: standby.is_leader, 10)


def test_doctor_finds_replicas_that_need_not_acknowledge(server, node):
    assert problems(server.address) == {}
    server.node(f"replicaof {node.host} {node.port}")
    node.wait_for_replicas(1)
    assert "min_replicas=1" in problems(server.address)["replicas"]
    assert problems(f"{server.address}?min_replicas=1") == {}
