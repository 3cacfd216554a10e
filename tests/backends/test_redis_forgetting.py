"""A Redis that forgets a claim, or whose clock steps, never frees a name under its holder."""

import contextlib
import os
import re
from unittest.mock import Mock

import pytest
import redis

from leaderlib.backends.redis import RedisBackend
from tests.backends.probes import bare, outlives
from tests.conformance.test_contract import soon
from tests.servers.clock import SteppedClock
from tests.servers.proxy import Proxy
from tests.servers.redis import NewestRedis, Redis, Valkey
from tests.waiting import in_thread, stopwatch, until, until_queued

pytestmark = pytest.mark.xdist_group("redis-forgetting")

TTL = 3
GUARD = f"restart_guard={TTL}"
HOUR = 3600


@pytest.fixture
def server():
    with Redis() as running:
        yield running


@pytest.fixture
def stepped(server):
    """A node with a clock of its own."""
    clock = SteppedClock(server.folder)
    node = server.node(prefix=clock.prefix)
    node.clock = clock
    return node


@pytest.fixture
def connect(connect_to):
    return lambda address, query=GUARD, ttl=TTL: connect_to(f"redis://{address}?{query}", ttl=ttl)


@pytest.fixture
def cut_off(connect):
    """A lease on "x" whose holder hears no more of the node, and so believes in it to the end."""
    with Proxy() as proxy:

        def acquire(node, **options):
            lease = connect(f"127.0.0.1:{proxy.route(node.port)}", **options).elector("x").acquire()
            proxy.hold()
            return lease

        yield acquire


def assert_succeeds(rival, lease):
    with rival.lock("x", timeout=30) as successor:
        assert not lease.valid
        assert successor.token > lease.token


def fill(node):
    """Write more than the node has room for, as a cache does."""
    for _ in range(60):
        with contextlib.suppress(redis.OutOfMemoryError):
            node.client.set(os.urandom(8).hex(), "v" * 50_000, ex=HOUR)


def evict(node, key):
    node.client.config_set("maxmemory", node.client.info()["used_memory"] + 1_000_000)
    until(lambda: fill(node) or not node.client.exists(key))


@pytest.mark.parametrize("rival_is", ["new", "connected"])
@pytest.mark.parametrize("command", ["FLUSHDB", "FLUSHALL ASYNC", "SWAPDB 0 1"])
def test_a_flush_gives_no_overlap(server, connect, cut_off, command, rival_is):
    node = server.nodes[0]
    rival = connect(node)
    lease = cut_off(node)
    if rival_is == "connected":
        rival.elector("another").acquire()
    node.client.execute_command(*command.split())
    assert_succeeds(rival, lease)


def test_a_flush_is_waited_out_although_the_statistics_were_reset(server, connect, cut_off):
    node = server.nodes[0]
    lease = cut_off(node)
    node.client.flushdb()
    node.client.config_resetstat()
    assert_succeeds(connect(node), lease)


def test_a_process_that_has_seen_the_register_knows_that_it_is_missing(server, connect, cut_off):
    node = server.nodes[0]
    rival = connect(node)
    lease = cut_off(node)
    assert rival.elector("x").leader()
    node.client.delete(*node.client.keys())
    assert_succeeds(rival, lease)


def test_an_old_register_that_is_swapped_back_in_is_waited_out(server, connect, cut_off):
    node = server.nodes[0]
    connect(node).elector("warm").acquire().release()
    node.client.swapdb(0, 1)
    lease = cut_off(node)
    node.client.swapdb(0, 1)
    assert_succeeds(connect(node), lease)


def test_a_rewind_under_an_open_connection_is_waited_out(server, connect, cut_off):
    node = server.nodes[0]
    stale = server.node(f"replicaof {node.host} {node.port}")
    node.wait_for_replicas(1)
    rival = connect(node, "restart_guard=6", ttl=60)
    rival.elector("another").acquire()
    until(lambda: stale.client.keys("*lock/another"))
    stale.client.replicaof("NO", "ONE")
    lease = cut_off(node, query="restart_guard=6", ttl=6)
    node.client.replicaof(stale.host, stale.port)
    until(lambda: node.client.info()["master_link_status"] == "up")
    node.client.replicaof("NO", "ONE")
    assert_succeeds(rival, lease)


def test_a_long_ttl_delays_nobody_where_nothing_was_lost(server, connect, caplog):
    node = server.nodes[0]
    serving = connect(node, "restart_guard=1", ttl=1)
    lease = serving.elector("x").acquire()
    for query in "restart_guard=false", "restart_guard=1":
        visitor = connect(node, query, ttl=HOUR)
        assert in_thread(visitor.elector(query).try_acquire).result(20)
    connect(node, f"restart_guard={HOUR}", ttl=HOUR).group("visitors").join().__enter__()
    outlives(lease)
    assert in_thread(serving.elector("y").try_acquire).result(20)


def test_a_long_ttl_that_has_run_out_unseen_is_witnessed_only_for_the_guard(stepped, connect, cut_off):
    lease = cut_off(stepped, ttl=HOUR)
    stepped.clock.set(2 * HOUR)
    assert_succeeds(connect(stepped), lease)


def test_sessions_that_ended_with_no_claim_need_no_witness(stepped, connect, namespace):
    with bare(f"redis://{stepped}", namespace) as backend:
        for _ in range(10):
            backend.open(soon())
        stepped.clock.set(HOUR)
        backend.open(soon())
    assert len(stepped.client.keys("*session:*")) == 1


@pytest.mark.parametrize("kind", [Redis, NewestRedis, Valkey])
def test_a_first_use_of_a_long_running_server_does_not_wait(connect_to, caplog, kind):
    with kind() as server:
        clock = SteppedClock(server.folder)
        node = server.node("maxmemory 100mb", "maxmemory-policy volatile-lru", prefix=clock.prefix)
        clock.set(HOUR)
        until(lambda: node.client.info()["uptime_in_seconds"] >= HOUR)
        node.client.config_get("maxmemory")
        first_uses = [in_thread(connect_to(f"redis://{node}").elector(name).try_acquire) for name in "abcd"]
        assert all(use.result() for use in first_uses)
        assert not caplog.records


def test_a_lease_with_a_long_ttl_ends_before_the_restart_guard_does(server, connect, cut_off, caplog):
    node = server.nodes[0]
    lease = cut_off(node, ttl=2 * TTL)
    assert f"?restart_guard={2 * TTL}" in caplog.text
    assert lease.remaining <= TTL * 2 / 3
    assert node.client.pttl(node.client.keys("*lock/x")[0]) > TTL * 1000
    node.restart()
    assert_succeeds(connect(node), lease)


def test_a_process_with_a_shorter_guard_is_told_and_waits_for_the_longer(server, connect, cut_off, caplog):
    node = server.nodes[0]
    lease = cut_off(node, query="restart_guard=6", ttl=6)
    rival = connect(node, "restart_guard=1", ttl=1)
    assert rival.elector("x").try_acquire() is None
    assert "another process has leases of 6 s" in caplog.text
    node.client.flushdb()
    assert_succeeds(rival, lease)


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-ttl", "allkeys-random"])
def test_an_evicting_server_serves_locks_and_stays_safe(server, connect, cut_off, namespace, policy):
    node = server.node("maxmemory 100mb", f"maxmemory-policy {policy}")
    query = GUARD + "&allow_eviction=true" * policy.startswith("allkeys")
    lease = cut_off(node, query=query)
    evict(node, f"{{{namespace}}}:lock/x")
    assert_succeeds(connect(node, query), lease)


def test_eviction_costs_a_live_holder_nothing(server, connect, namespace):
    node = server.node("maxmemory 100mb", "maxmemory-policy volatile-ttl")
    holder, rival = (connect(node, "restart_guard=false", ttl=10) for _ in range(2))
    with holder.lock("x") as lease, holder.group("workers").join():
        (member,) = rival.group("workers").members()
        evict(node, f"{{{namespace}}}:lock/x")
        assert rival.elector("x").try_acquire() is None
        assert rival.group("workers").members() == [member]
        node.client.config_set("maxmemory", 0)
        outlives(lease, 1)


@pytest.mark.parametrize("step", [HOUR, -HOUR], ids=["forward", "back"])
def test_a_step_of_the_clock_costs_a_live_holder_nothing(stepped, connect, step):
    with connect(stepped, "restart_guard=false", ttl=6).lock("x") as lease:
        stepped.clock.set(step)
        assert connect(stepped, "restart_guard=false").elector("x").try_acquire() is None
        outlives(lease, 1)


def test_a_holder_that_only_looks_dead_still_counts(server, connect_to):
    clock = SteppedClock(server.folder)
    hosts = ",".join(str(server.node(prefix=clock.prefix)) for _ in range(3))
    holder, operator = (connect_to(f"redlock://{hosts}?restart_guard=false") for _ in range(2))
    job = holder.scheduled("job", every="10000h")(lambda: clock.set(HOUR))
    job()
    assert job.last_run().outcome == "done"
    lease = holder.elector("x").acquire()
    clock.set(2 * HOUR)
    assert operator.evict("x").token == lease.token
    assert not lease.valid


@pytest.mark.parametrize("step", [HOUR, -HOUR], ids=["forward", "back"])
def test_a_waiter_takes_over_within_the_usual_bound_when_the_clock_steps(stepped, connect, step):
    with Proxy() as proxy:
        lease = connect(f"127.0.0.1:{proxy.route(stepped.port)}").elector("x").acquire()
        rival = connect(stepped)
        waiting = in_thread(lambda: (rival.elector("x").acquire(), lease.valid))
        until_queued(rival, "x")
        outlives(lease, 1)
        proxy.hold()
        with stopwatch() as elapsed:
            stepped.clock.set(step)
            successor, overlap = waiting.result(20)
            assert elapsed() < TTL + 1
    assert not overlap
    assert successor.token > lease.token


@pytest.mark.parametrize("step", [HOUR, -HOUR], ids=["forward", "back"])
def test_a_single_try_after_a_step_of_the_clock_waits_out_a_dead_holder(stepped, connect, cut_off, step):
    lease = cut_off(stepped)
    stepped.clock.set(step)
    with connect(stepped).lock("x", timeout=0) as successor:
        assert not lease.valid
        assert successor.token > lease.token


def test_live_processes_clear_away_dead_sessions(server, connect, cut_off, namespace):
    node = server.nodes[0]
    bystander = connect(node).elector("another").acquire()
    cut_off(node)
    until(lambda: not node.client.hexists(f"{{{namespace}}}:register", "lock/x"))
    assert len(node.client.keys("*session:*")) == 1
    assert bystander.valid


def test_tokens_rise_after_a_flush_although_the_clock_has_gone_back(stepped, connect):
    coordinator = connect(stepped)
    stepped.clock.set(HOUR)
    lease = coordinator.elector("x").acquire()
    outlives(lease)
    stepped.clock.set(0)
    stepped.client.flushdb()
    assert lease.wait_for_stop(20)
    assert_succeeds(coordinator, lease)


class Hosted(Proxy):
    """A proxy with an INFO of its own. The server's is called XNFO, if scripts are not to see it either."""

    def __init__(self, hidden, *, renamed):
        super().__init__()
        self.hidden, self.renamed = hidden, renamed

    def _carry(self, source, sink, direction):
        super()._carry(Mock(recv=lambda size: self._edit(source.recv(size))), sink, direction)

    def _edit(self, data):
        """Each edit keeps the length."""
        uptime = rb"(uptime_in_seconds:)(\d+\r\nuptime_in_days:\d+)"
        data = re.sub(uptime, lambda match: match[1] + b"9999999".zfill(len(match[2])), data)
        data = re.sub(rb"\n(?=%b)." % self.hidden.encode(), b"\nx", data)
        return data.replace(b"$4\r\nINFO\r\n", b"$4\r\nXNFO\r\n") if self.renamed else data


@pytest.mark.parametrize(
    ("hidden", "renamed", "loss"),
    [
        ("maxmemory", False, "eviction"),
        ("maxmemory", False, "empty restart"),
        ("maxmemory|role|uptime|run_id", False, "stale restart"),
        ("maxmemory|role|uptime|run_id|redis_|connected_sl|aof", True, "stale restart"),
    ],
)
def test_a_proxy_that_hides_what_the_server_does_gives_no_overlap(server, connect, namespace, hidden, renamed, loss):
    node = server.node("maxmemory-policy allkeys-random", *["rename-command INFO XNFO"] * renamed)
    with Hosted(hidden, renamed=renamed) as near, Hosted(hidden, renamed=renamed) as far:
        address = f"127.0.0.1:{near.route(node.port)}"
        with connect(address).lock("warm"):
            pass
        if loss == "stale restart":
            node.client.save()
        lease = connect(f"127.0.0.1:{far.route(node.port)}").elector("x").acquire()
        far.hold()
        evict(node, f"{{{namespace}}}:lock/x") if loss == "eviction" else node.restart()
        assert_succeeds(connect(address), lease)
        with bare(f"redis://{address}?{GUARD}", namespace, ttl=TTL) as backend:
            unseen = {finding.check for finding in backend.diagnose(soon()) if finding.cure}
        assert unseen == ({"eviction", "replicas", "persistence", "restarts"} if renamed else {"eviction"})


@pytest.mark.parametrize("fault", ["password", "provider", "disk", "memory"])
def test_a_passing_refusal_ends_no_campaign(server, connect_to, caplog, fault):
    class Provider(redis.CredentialProvider):
        broken = False

        def get_credentials(self):
            if self.broken:
                raise RuntimeError("the vault is sealed")
            return "app", "secret"

    node, provider = server.nodes[0], Provider()
    run = node.client.execute_command
    run("ACL", "SETUSER", "app", "on", ">secret", "~*", "&*", "+@all")
    client = redis.Redis(node.host, node.port, credential_provider=provider)
    coordinator = connect_to(RedisBackend(client, restart_guard=False), ttl=1)
    coordinator.elector("x").leader()

    def set_fault(on):
        if fault == "password":
            run("ACL", "SETUSER", "app", "resetpass", ">other" if on else ">secret")
        elif fault == "provider":
            provider.broken = on
        elif fault == "memory":
            node.client.config_set("maxmemory", int(on))
        elif on:
            (node.folder / "dump.rdb").mkdir()
            node.client.config_set("save", "3600 1")
            node.client.bgsave()
            until(lambda: node.client.info()["rdb_last_bgsave_status"] == "err")
        else:
            node.client.config_set("save", "")

    set_fault(True)
    node.client.client_kill_filter(user="app")
    events = []
    coordinator.on_event(events.append)
    campaign = in_thread(coordinator.elector("x").run, lambda lease: "led")
    until(lambda: any(event.kind == "refused" for event in events) or campaign.done())
    set_fault(False)
    assert campaign.result(20) == "led"
    assert "ERROR" in caplog.text
