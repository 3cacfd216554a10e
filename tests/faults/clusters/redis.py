import contextlib
import itertools
import threading

from tests.faults.clusters.base import Cluster
from tests.faults.processes import RedisProcess
from tests.faults.schedule import CLIENT, CONDITIONS, LINK, QUORUM, SERVER, SERVER_CLOCK
from tests.servers import redis

ROOM = 1 << 20
"""The bytes that a server which evicts has to spare."""


class Redis(Cluster, redis.Redis):
    size = 1
    process = RedisProcess
    faults = (*CLIENT, *LINK, *SERVER, SERVER_CLOCK, "wipe server", "flush", *sorted(CONDITIONS))
    loses_history_to = frozenset({"wipe server", "flush"})

    def __init__(self, network):
        super().__init__(network)
        self._filled = threading.Event()

    @property
    def url(self):
        return (
            f"{self.address.replace('://', '://app:secret@')}?restart_guard={self.ttl}"  # the shortest that it can be
        )

    def node(self, *settings, **options):
        host = self.hosts_of_servers[len(self.daemons)]
        if options.get("sentinel"):
            return super().node(*settings, host=host.address, port=6379, prefix=host.prefix, **options)
        settings += ("appendonly yes", "appendfsync no", "user app on >secret ~* &* +@all")
        return super().node(*settings, host=host.address, port=6379, prefix=self.on(host), **options)

    def serves(self, number):
        return self.nodes[number].client.ping()

    def _primaries(self, rng):
        """The numbers of the servers that a flush goes to."""
        return [self.servers.index(self.leader())]

    def _clients(self):
        clients = [self.nodes[number].client for number in self.running() if number < len(self.nodes)]
        assert clients
        return clients

    def _configure(self, command, on):
        """A failover writes the settings of the moment to the file, from where a restart would bring a fault back."""
        for client in self._clients():
            client.execute_command(*command)
            if not on:
                client.config_rewrite()

    def flush(self, rng):
        numbers = self._primaries(rng)
        for number in numbers:
            self.nodes[number].client.execute_command(rng.choice(["FLUSHDB", "FLUSHALL"]))
        return [self.servers[number] for number in numbers]

    def refuse_logins(self, on):
        self._configure(["ACL", "SETUSER", "app", "resetpass", ">rotated" if on else ">secret"], on)
        if on:
            self._configure(["CLIENT", "KILL", "USER", "app"], on)

    def deny_rights(self, on):
        self._configure(["ACL", "SETUSER", "app", "-@write" if on else "+@all"], on)

    def refuse_writes(self, on):
        self._configure(["CONFIG", "SET", "maxmemory-policy", "noeviction", "maxmemory", int(on)], on)

    def evict_keys(self, on):
        self._filled.set()
        if not on:
            self.refuse_writes(False)
            return
        clients = [client for client in self._clients() if client.info("replication")["role"] == "master"]
        for client in clients:
            limit = client.info("memory")["used_memory"] + ROOM
            client.config_set("maxmemory-policy", "volatile-lru", "maxmemory", limit)
        numbers, evicted = itertools.count(), _evicted(clients)
        _fill(clients, numbers)
        assert _evicted(clients) > evicted
        self._filled = filled = threading.Event()

        def keep_filling():
            while not filled.wait(0.3):
                _fill(clients, numbers)

        threading.Thread(target=keep_filling, daemon=True).start()


def _evicted(clients):
    return sum(client.info("stats")["evicted_keys"] for client in clients)


def _fill(clients, numbers):
    """Cache entries, in the namespace's slot, which push out the older keys that have an expiry."""
    for client in clients:
        pipeline = client.pipeline(transaction=False)
        for number in itertools.islice(numbers, 16):
            key = f"cache{{leaderlib}}{number}"
            pipeline.set(key, "", px=2000).setrange(key, ROOM // 4, "x")
        with contextlib.suppress(Exception):
            pipeline.execute(raise_on_error=False)


class Redlock(Redis, redis.Redlock):
    size = 3
    faults = (*Redis.faults, *QUORUM)

    def _primaries(self, rng):
        return rng.sample(self.running(), rng.randint(1, len(self.running())))


class _Replicated(Redis):
    faults = Redlock.faults
    down_after = 2
    # Any of them can cause a failover, and the replica that is promoted need not be the one that acknowledged.
    loses_history_to = Redis.loses_history_to | {*SERVER, *QUORUM}

    def _replicates(self, node):
        info = node.client.info("replication")
        return info["role"] == "master" or info["master_link_status"] == "up"


class Sentinel(_Replicated, redis.Sentinel):
    size = 6

    def serves(self, number):
        primary = self.primary()
        if number < len(self.nodes):
            node = self.nodes[number]
            follows = node.client.info("replication").get("master_host", node.host)
            return follows == primary.host and self._replicates(node)
        view = self.sentinels[number - len(self.nodes)].client.sentinel_master("main")
        return (view["ip"], view["flags"]) == (primary.host, "master")

    def leads(self, number):
        return self.nodes[number].client.info("replication")["role"] == "master"


class RedisCluster(_Replicated, redis.Cluster):
    size = 7

    def serves(self, number):
        node = self.nodes[number]
        members = node.client.execute_command("CLUSTER", "NODES")
        healthy = "cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO")
        return healthy and "fail" not in members and members.count("slave") == 4 and self._replicates(node)

    def leads(self, number):
        members = self.nodes[number].client.execute_command("CLUSTER", "NODES").splitlines()
        return any("myself,master" in line and line.endswith("2-16383") for line in members)
