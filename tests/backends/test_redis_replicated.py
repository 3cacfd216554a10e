"""A primary with replicas: by `min_replicas`, under Sentinel, and in a Cluster."""

import signal
from functools import partial

import pytest
import redis

from leaderlib import ConfigError, Unavailable
from leaderlib.backends.redis import RedisBackend
from leaderlib.clock import now
from leaderlib.contract import Claim, SessionGone
from leaderlib.url import Endpoint
from tests.backends.probes import bare, outlives, patiently
from tests.conformance.test_contract import Client, soon
from tests.servers.base import free_port
from tests.servers.redis import UNGUARDED, Cluster, NewestRedis, Redis, Sentinel
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("redis-replicated-own")


class QuickSentinel(Sentinel):
    down_after = 2


class QuickCluster(Cluster):
    down_after = 2


def cut_off(node):
    """From replicas and Sentinels, which log in as the default user, but not from the user `app`."""
    node.client.execute_command("ACL", "SETUSER", "default", "off")
    node.client.client_kill_filter(user="default", skipme=True)


def add_user(nodes):
    for node in nodes:
        node.client.execute_command("ACL", "SETUSER", "app", "on", ">secret", "~*", "&*", "+@all")


def assert_handover_is_safe(lease, rival):
    """Whether or not the lease survives the failover, the rival gets the name only after it, with a larger token."""
    successors = []
    elector = rival.elector(lease.name)
    elector.start(on_elected=lambda successor: successors.append((lease.valid, successor.token)))

    def serving():
        try:
            return rival.elector("another").try_acquire()
        except Unavailable:
            return False

    until(serving, 90)
    lease.release()
    overlap, token = until(lambda: successors, 60)[0]
    assert not overlap
    assert token > lease.token


@pytest.mark.parametrize("kind", [Redis, NewestRedis])
def test_nothing_counts_until_a_replica_acknowledges_it(kind):
    with kind() as server:
        primary = server.nodes[0]
        replica = server.node(f"replicaof {primary.host} {primary.port}")
        primary.wait_for_replicas(1)
        client = Client(f"{server.url}&min_replicas=1", "app")
        backend, held, pending = client.backend, client.take("lock/held"), client.new("lock/x")
        replica.daemon.signal(signal.SIGSTOP)
        for call in (
            lambda deadline: backend.read("lock/held", deadline),  # first, while every write is acknowledged
            lambda deadline: backend.claim(pending, None, deadline),
            lambda deadline: backend.claim(pending, None, deadline),  # it stands now, so this writes nothing new
            lambda deadline: backend.claim(client.new("lock/held"), None, deadline),
            lambda deadline: backend.renew(client.session, [held, pending], deadline),
            lambda deadline: backend.store(held, "1", deadline),
            lambda deadline: backend.load("lock/held", deadline),
        ):
            with pytest.raises(Unavailable):
                call(now() + 0.3)
        with pytest.raises(Unavailable, match="0 of 1 acknowledged"):
            backend.release(held, soon())
        replica.daemon.signal(signal.SIGCONT)
        assert client.claim(pending).id == pending.id
        assert replica.client.exists("{app}:lock/x")
        primary.client.config_set("maxmemory", 1)
        assert pending.id in backend.renew(client.session, [pending], soon())
        backend.disconnect()


@pytest.mark.parametrize("fault", ["killed", "cut off"])
def test_losing_the_primary_under_sentinel_gives_no_overlap_and_no_falling_token(connect_to, fault):
    with QuickSentinel() as servers:
        add_user(servers.nodes)
        primary = servers.primary()
        url = f"{servers.address}?restart_guard=3".replace("//", "//app:secret@")
        lease = connect_to(url, ttl=3).elector("x").acquire()
        # This one never hears of the failover, like a holder on the primary's side of a partition.
        stranded = connect_to(f"redis://app:secret@{primary}?min_replicas=1&{UNGUARDED}", ttl=3).elector("y").acquire()
        primary.daemon.kill() if fault == "killed" else cut_off(primary)
        rival = connect_to(url, ttl=3)
        assert_handover_is_safe(lease, rival)
        with rival.lock("y") as successor:
            assert not stranded.valid
            assert successor.token > stranded.token
        assert servers.primary() is not primary


def test_a_renewal_follows_the_sentinels_vote_even_if_another_call_fails_just_after_it(namespace, monkeypatch):
    with QuickSentinel() as servers, Redis() as promoted, bare(servers.url, namespace, ttl=60) as backend:
        session = backend.open(now() + 20).session
        claim = Claim(session, "lock/job", "one", '{"id":"one"}')
        claim.token = backend.claim(claim, None, now() + 20).token
        assert "one" in backend.renew(session, [claim], now() + 20)
        discovery, node = backend._discovery, promoted.nodes[0]
        confirm, successor = discovery.confirm, discovery._server_at(Endpoint(node.host, node.port))
        for method in "_ask_all", "_find":
            monkeypatch.setattr(discovery, method, lambda _: successor)
        monkeypatch.setattr(discovery, "confirm", lambda deadline: (confirm(deadline), discovery.forget())[0])
        with pytest.raises((SessionGone, Unavailable)):
            backend.renew(session, [claim], now() + 2)


def test_a_client_from_master_for_is_as_safe_as_a_sentinel_url(connect_to):
    with QuickSentinel() as servers:
        add_user(servers.nodes)
        sentinel = redis.Sentinel([(each.host, each.port) for each in servers.sentinels])

        def connect():
            client = sentinel.master_for("main", username="app", password="secret")
            return connect_to(RedisBackend(client, restart_guard=3), ttl=3)

        lease = connect().elector("x").acquire()
        primary = servers.primary()
        cut_off(primary)
        until(lambda: servers.primary() is not primary, 60)
        successor = until(lambda: patiently(connect().elector("x").acquire, 20), 90)
        assert not lease.valid
        assert successor.token > lease.token
        with pytest.raises(ConfigError, match="master_for"):
            RedisBackend(sentinel.slave_for("main"))


def test_replicas_that_came_back_at_new_addresses_do_not_count_twice_nor_allow_two_primaries(connect_to):
    with Sentinel() as servers:
        primary = servers.nodes[0]
        for each in servers.sentinels:  # as it is after three pods have been replaced
            each.daemon.kill()
            with (each.folder / "redis.conf").open("a") as config:
                config.writelines(f"sentinel known-replica main 127.0.0.1 {free_port()}\n" for _ in range(3))
            each.restart()
            assert each.client.sentinel_master("main")["num-slaves"] == 5
        lease = connect_to(servers.url, ttl=5).elector("x").acquire()
        servers.sentinels[0].daemon.kill()
        outlives(lease)

        # The holder is left with the primary, its replicas and one Sentinel. The other two may have chosen another.
        servers.sentinels[1].daemon.kill()
        assert lease.wait_for_stop(20)
        assert primary.client.info()["connected_slaves"] == 2


def test_sentinel_needs_one_of_two_replicas_however_long_they_are_down(connect_to):
    with QuickSentinel() as servers:
        primary, *replicas = servers.nodes
        coordinator = connect_to(servers.url, connect_timeout=3)
        replicas[0].daemon.kill()
        servers.sentinels[0].daemon.signal(signal.SIGSTOP)
        with connect_to(servers.url, connect_timeout=10).lock("x"):
            pass
        replicas[1].daemon.kill()
        until(lambda: all(each["is_sdown"] for each in servers.sentinels[1].client.sentinel_slaves("main")))
        with pytest.raises(Unavailable), coordinator.lock("x"):
            pass
        assert connect_to(f"{servers.url}&min_replicas=0", connect_timeout=10).elector("x").try_acquire()
        replicas[0].restart()
        primary.wait_for_replicas(1)
        assert until(lambda: connect_to(servers.url, connect_timeout=10).elector("y").try_acquire())


def test_five_copies_need_two_replicas_if_the_sentinels_cannot_vote_and_sentinels_have_their_own_login(connect_to):
    with Redis() as server:
        primary = server.nodes[0]
        replicas = [server.node(f"replicaof {primary.host} {primary.port}") for _ in range(4)]
        primary.wait_for_replicas(4)
        sentinel = server.node(
            f"sentinel monitor main {primary.host} {primary.port} 2",
            f"sentinel known-sentinel main 127.0.0.1 {free_port()} {'a' * 40}",
            "requirepass admin",
            "user app on >secret +sentinel|master +sentinel|get-master-addr-by-name",
            sentinel=True,
            password="admin",
        )
        until(lambda: sentinel.client.sentinel_master("main")["num-slaves"] == 4)
        anonymous = f"redis+sentinel://{sentinel}/main/2?{UNGUARDED}"
        url = f"{anonymous}&sentinel_username=app&sentinel_password=secret"
        for wrong, cure in (anonymous, "sentinel_password"), (url.replace("/main", "/other"), "Sentinels monitor"):
            with pytest.raises(ConfigError, match=cure):
                connect_to(wrong).elector("x").try_acquire()
        for replica in replicas[:2]:
            replica.daemon.kill()
        assert connect_to(url).elector("x").try_acquire()
        assert "db2" in primary.client.info("keyspace")
        replicas[2].daemon.kill()
        with pytest.raises(Unavailable, match=r"1 of 2 acknowledged.*three or more Sentinels"):
            Client(url, "app")


def test_a_lease_and_its_waiter_follow_their_slot(connect_to, namespace):
    with Cluster() as cluster:
        source, target = cluster.nodes[:2]
        holder = connect_to(cluster.url, ttl=30).elector("x")
        lease = holder.acquire()
        standby = connect_to(cluster.url, ttl=30).elector("x")
        standby.start()
        rival = Client(cluster.url, namespace)
        until(lambda: rival.ids("queue/x"))

        def halfway():
            for _ in "open connection", "new connection":
                with pytest.raises(Unavailable, match="being moved"):
                    rival.claim(rival.new("lock/x"))

        cluster.move(namespace, source, target, halfway)
        assert target.client.exists(f"{{{namespace}}}:lock/x")
        assert standby.leader().token == lease.token
        assert lease.valid
        holder.resign()
        until(lambda: standby.is_leader)
        assert standby.leader().token > lease.token


def test_a_clusters_dead_replicas_stop_counting(connect_to):
    with QuickCluster() as cluster:
        primary, bus = cluster.nodes[0], cluster.nodes[0].client.config_get("cluster-port")["cluster-port"]
        for _ in range(3):
            node = cluster.node("cluster-enabled yes", f"cluster-port {free_port()}")
            node.client.execute_command("CLUSTER", "MEET", primary.host, primary.port, bus)
            until(lambda node=node: cluster.ids[primary] in node.client.execute_command("CLUSTER", "NODES"), 60)
            node.client.execute_command("CLUSTER", "REPLICATE", cluster.ids[primary])
        views = [partial(node.client.execute_command, "CLUSTER", "NODES") for node in cluster.nodes[:3]]
        until(lambda: all(view().count(f"slave {cluster.ids[primary]}") == 5 for view in views), 60)
        for daemon in cluster.daemons[-3:]:
            daemon.kill()
        assert until(lambda: patiently(connect_to(cluster.url, namespace="app").elector("x").try_acquire), 60)


def test_a_cluster_failover_gives_no_overlap_and_needs_no_other_seed(connect_to):
    with QuickCluster() as cluster:
        primary = cluster.nodes[0]
        url = f"redis+cluster://{primary}?restart_guard=3"
        lease = connect_to(url, namespace="app", ttl=3).elector("x").acquire()
        rival = connect_to(url, namespace="app", ttl=3)
        assert rival.elector("x").try_acquire() is None
        primary.daemon.kill()
        assert_handover_is_safe(lease, rival)

        copies = cluster.nodes[3:5]
        next(node for node in copies if node.client.info()["role"] == "slave").daemon.kill()
        with pytest.raises(Unavailable):
            connect_to(cluster.url, namespace="app", connect_timeout=2).elector("y").try_acquire()
