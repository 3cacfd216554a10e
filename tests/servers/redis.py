"""Redis and Valkey: alone, under Sentinel, as a Cluster, and as three independent servers."""

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from tests.servers.base import Service, free_port, program
from tests.waiting import until

UNGUARDED = "restart_guard=false"


class Node:
    """One server process of a service, with its own folder. `prefix` may enter a network namespace."""

    def __init__(self, service, *settings, host="127.0.0.1", port=None, prefix=(), sentinel=False, **client):
        self.host, self.port = host, port or free_port()
        self.folder = service.folder / f"node-{len(service.daemons)}"
        self.folder.mkdir()
        defaults = [f"bind {host}", f"port {self.port}", f"dir {self.folder}", "protected-mode no"]
        if not sentinel:
            defaults += ['save ""', "repl-diskless-sync-delay 0"]
        config = self.folder / "redis.conf"
        config.write_text("\n".join([*defaults, *settings, ""]))
        self.client = redis.Redis(
            host, self.port, decode_responses=True, protocol=2, socket_timeout=5, retry=Retry(NoBackoff(), 0), **client
        )
        self.daemon = service.spawn([program(*service.program), config, *["--sentinel"] * sentinel], prefix=prefix)
        self.daemon.wait_until(self.client.ping)

    def __str__(self):
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def restart(self):
        """Kill it if it runs, and start it with whatever its folder holds."""
        self.daemon.kill()
        self.daemon.start().wait_until(self.client.ping)

    def wait_for_replicas(self, count):
        """Until they acknowledge writes, which is up to a second after they count as connected."""

        def acknowledged():
            replicas = [each for name, each in self.client.info("replication").items() if name[5:].isdigit()]
            return sum(each["state"] == "online" and each["offset"] > 0 for each in replicas) >= count

        self.client.config_set("repl-ping-replica-period", 1)
        until(acknowledged, 60)


class Redis(Service):
    """`places` holds, for each node in the order of their start, Node's `host`, `port` and `prefix`."""

    program = ("redis-server",)
    query = UNGUARDED

    def __init__(self, places=()):
        super().__init__()
        self._places = iter(places)

    def node(self, *settings, **options):
        return Node(self, *settings, **next(self._places, {}) | options)

    def start(self):
        self.nodes = [self.node()]
        self.address = f"redis://{self.nodes[0]}"

    @property
    def url(self):
        """`address` is the same with the restart guard on."""
        return f"{self.address}?{self.query}"


class NewestRedis(Redis):
    program = ("redis-server", "redis")


class Valkey(Redis):
    program = ("valkey-server", "valkey")


class Redlock(Redis):
    def start(self):
        self.nodes = [self.node() for _ in range(3)]
        self.address = f"redlock://{','.join(map(str, self.nodes))}"


class Sentinel(Redis):
    """A primary, two replicas and three Sentinels."""

    lacks = frozenset({"network"})  # clients learn the servers' own addresses, and so pass a proxy by
    down_after = 5
    """Long enough that a busy machine causes no failover."""

    def start(self):
        primary = self.node()
        self.nodes = [primary, *(self.node(f"replicaof {primary.host} {primary.port}") for _ in range(2))]
        primary.wait_for_replicas(2)
        settings = [
            f"sentinel monitor main {primary.host} {primary.port} 2",
            f"sentinel down-after-milliseconds main {self.down_after * 1000}",
            "sentinel failover-timeout main 3000",
        ]
        self.sentinels = [self.node(*settings, sentinel=True) for _ in range(3)]
        views = [sentinel.client.sentinel_master for sentinel in self.sentinels]
        until(lambda: all(view("main")["num-slaves"] == view("main")["num-other-sentinels"] == 2 for view in views), 60)
        self.address = f"redis+sentinel://{','.join(map(str, self.sentinels))}/main"

    def primary(self):
        host, port = self.sentinels[0].client.sentinel_get_master_addr_by_name("main")
        return next(node for node in self.nodes if (node.host, node.port) == (host, port))


class Cluster(Redis):
    """Three primaries. The first has two replicas and all slots but two; the others have one replica and one slot."""

    lacks = Sentinel.lacks
    down_after = 5

    def start(self):
        settings = ["cluster-enabled yes", f"cluster-node-timeout {self.down_after * 1000}"]
        settings += ["cluster-allow-replica-migration no", "cluster-replica-validity-factor 0"]
        buses = [free_port() for _ in range(7)]
        self.nodes = [self.node(*settings, f"cluster-port {bus}") for bus in buses]
        self.ids = {node: _cluster(node, "MYID") for node in self.nodes}
        primaries = self.nodes[:3]
        for epoch, (node, slots) in enumerate(zip(primaries, [(2, 16383), (0, 0), (1, 1)], strict=True), 1):
            _cluster(node, "ADDSLOTSRANGE", *slots)
            _cluster(node, "SET-CONFIG-EPOCH", epoch)
        for number, node in enumerate(self.nodes):
            for other, bus in zip(self.nodes[:number], buses, strict=False):
                _cluster(node, "MEET", other.host, other.port, bus)
        until(lambda: all(each in _cluster(node, "NODES") for node in self.nodes for each in self.ids.values()), 60)
        for replica, primary in zip(self.nodes[3:], [primaries[0], *primaries], strict=True):
            _cluster(replica, "REPLICATE", self.ids[primary])
        for primary, count in zip(primaries, [2, 1, 1], strict=True):
            primary.wait_for_replicas(count)
        until(lambda: all(_cluster(node, "NODES").count("slave") == 4 for node in self.nodes), 60)
        until(lambda: all("cluster_state:ok" in _cluster(node, "INFO") for node in self.nodes), 60)
        self.address = f"redis+cluster://{','.join(map(str, primaries))}"

    def move(self, namespace, source, target, halfway=lambda: None):
        """Move a namespace's slot as `redis-cli --cluster reshard` does, calling `halfway` after the first key."""
        slot = key_slot(namespace.encode())
        _cluster(target, "SETSLOT", slot, "IMPORTING", self.ids[source])
        _cluster(source, "SETSLOT", slot, "MIGRATING", self.ids[target])
        for number, key in enumerate(sorted(_cluster(source, "GETKEYSINSLOT", slot, 100_000))):
            source.client.migrate(target.host, target.port, key, 0, 5000)
            if number == 0:
                halfway()
        for node in target, source:
            _cluster(node, "SETSLOT", slot, "NODE", self.ids[target])


def _cluster(node, *arguments):
    return node.client.execute_command("CLUSTER", *arguments)
