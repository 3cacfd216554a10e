"""The test servers, each on a host of its own, with what a fault run needs to know of them."""

import contextlib
from functools import partial

import urllib3

from leaderlib.url import Endpoint
from tests.faults.processes import PostgreSQLProcess, Process, RedisProcess
from tests.faults.schedule import KINDS
from tests.servers import consul, embedded, etcd, kubernetes, postgresql, redis, zookeeper
from tests.servers.base import Service

PATIENCE = 0.5
"""For a question to a server that may be frozen."""


class Cluster(Service):
    size = 3
    process = Process
    faults = frozenset({"client", "link", "server", "quorum"})
    """The families of faults that make sense here."""
    loses_history_to = frozenset()
    """The kinds of fault after which, as documented, a job's history may be gone."""

    def __init__(self, network, size=None):
        super().__init__()
        self.hosts_of_servers = [network.host() for _ in range(self.size if size is None else size)]

    def __enter__(self):
        super().__enter__()
        placed = enumerate(zip(self.hosts_of_servers, self.daemons, strict=True))
        self.servers = [self.process(f"s{number}", host, daemon) for number, (host, daemon) in placed]
        return self

    @property
    def addresses(self):
        return [host.address for host in self.hosts_of_servers]

    def serves(self, number):
        """Whether one server does its part, asked without leaderlib. It may raise instead."""
        return True

    def leads(self, number):
        return number == 0

    def has_given_up_on(self, server):
        """Whether the others have drawn their conclusions from this server's absence."""
        return True

    def is_whole(self):
        for server in self.servers:
            assert server.daemon.process.poll() is None, (
                f"{server.name} ended:\n{server.daemon.log.read_text()[-3000:]}"
            )
        return all(_answer(self.serves, number) for number in range(len(self.servers)))

    def leader(self):
        running = [(number, server) for number, server in enumerate(self.servers) if server.state == "running"]
        return next((server for number, server in running if _answer(self.leads, number)), None)


def _answer(question, number):
    with contextlib.suppress(Exception):
        return question(number)
    return False


def _http(method, url, body=None):
    reply = urllib3.request(method, url, json=body, timeout=PATIENCE, retries=False)
    assert reply.status == 200
    return reply.json()


class Etcd(Cluster):
    def start(self):
        peers = {f"s{number}": Endpoint(address, 2380) for number, address in enumerate(self.addresses)}
        for name, host in zip(peers, self.hosts_of_servers, strict=True):
            # Without a pre-vote, a member that comes back deposes the leader some time after the healing.
            command = etcd.command(name, self.folder, Endpoint(host.address, 2379), peers, flags=["--pre-vote"])
            self.spawn(command, prefix=host.prefix)
        self.url = f"etcd://{','.join(self.addresses)}"

    def serves(self, number):
        return _http("POST", f"http://{self.addresses[number]}:2379/v3/kv/range", {"key": "AA=="})

    def leads(self, number):
        status = _http("POST", f"http://{self.addresses[number]}:2379/v3/maintenance/status", {})
        return status["leader"] == status["header"]["member_id"]


class ZooKeeper(Cluster):
    def start(self):
        self.nodes = [zookeeper.Node(address, 2181, 2888, 3888) for address in self.addresses]
        for node, host in zip(self.nodes, self.hosts_of_servers, strict=True):
            command = zookeeper.zookeeper_command(self.folder / node.host, node, self.nodes, {"initLimit": 20})
            self.spawn(command, prefix=host.prefix)
        self.url = f"zookeeper://{','.join(self.addresses)}"

    def serves(self, number):
        if self.leads(number):
            return f"zk_synced_followers\t{len(self.nodes) - 1}" in zookeeper.ask(self.nodes[number], "mntr")
        return "Mode: follower" in zookeeper.ask(self.nodes[number], "srvr")

    def leads(self, number):
        return "Mode: leader" in zookeeper.ask(self.nodes[number], "srvr")


class Consul(Cluster):
    ttl = consul.Consul.ttl
    failover = consul.Consul.failover

    def start(self):
        peers = [Endpoint(address, 8301) for address in self.addresses]
        config = {"autopilot": {"server_stabilization_time": "1s", "cleanup_dead_servers": False}}
        for number, (host, gossip) in enumerate(zip(self.hosts_of_servers, peers, strict=True)):
            options = {"gossip": gossip, "rpc_port": 8300, "peers": peers, "config": config}
            command = consul.command(f"s{number}", self.folder, Endpoint(host.address, 8500), **options)
            self.spawn(command, prefix=host.prefix)
        self.url = f"consul://{','.join(self.addresses)}"

    def _get(self, number, path):
        return _http("GET", f"http://{self.addresses[number]}:8500/v1/{path}")

    def serves(self, number):
        voters = sum(server["Voter"] for server in self._get(number, "operator/raft/configuration")["Servers"])
        alive = sum(member["Status"] == 1 for member in self._get(number, "agent/members"))
        return voters == alive == len(self._get(number, "catalog/nodes?consistent")) == len(self.servers)

    def leads(self, number):
        return self._get(number, "status/leader") == f"{self.addresses[number]}:8300"

    def has_given_up_on(self, server):
        def is_critical(number):
            return server.name in {check["Node"] for check in self._get(number, "health/state/critical")}

        return _answer(is_critical, self.servers.index(server) - 1)


class Redis(Cluster, redis.Redis):
    size = 1
    process = RedisProcess
    faults = frozenset({"client", "link", "server", "data"})
    loses_history_to = frozenset({"wipe server"})

    def __init__(self, network):
        super().__init__(network)
        self._places = ({"host": host.address, "port": 6379, "prefix": host.prefix} for host in self.hosts_of_servers)

    @property
    def url(self):
        return f"{self.address}?restart_guard={self.ttl}"  # the shortest that it can be

    def node(self, *settings, **options):
        durable = [] if options.get("sentinel") else ["appendonly yes", "appendfsync no"]
        return super().node(*settings, *durable, **options)

    def serves(self, number):
        return self.nodes[number].client.ping()


class Redlock(Redis, redis.Redlock):
    size = 3
    faults = Redis.faults | {"quorum"}


class _Replicated(Redis):
    faults = Redlock.faults
    down_after = 2
    # Any of them can cause a failover, and the replica that is promoted need not be the one that acknowledged.
    loses_history_to = frozenset(KINDS["server"] + KINDS["quorum"] + KINDS["data"])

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


class PostgreSQL(Cluster, postgresql.PostgreSQL):
    size = 1
    process = PostgreSQLProcess
    faults = frozenset({"client", "link", "server"})

    def start(self):
        [host] = self.hosts_of_servers
        self.url = self.direct_url = f"postgresql://postgres@{host.address}/postgres"
        self.spawn(postgresql.postgres_command(self.folder, host.address, 5432), prefix=host.prefix, cwd="/")

    def serves(self, number):
        return self.sql("SELECT 1")


class Kubernetes(Cluster, kubernetes.Kubernetes):
    """The API server and its etcd share the hub, whose loopback they are set up through."""

    size = 0
    faults = PostgreSQL.faults

    def __init__(self, network):
        super().__init__(network)
        self.hosts_of_servers = [network.hub] * 2

    def spawn(self, command, **options):
        return super().spawn([*command, "--bind-address=0.0.0.0"], **options)

    def start(self):
        super().start()
        remote = {"server": f"https://{self.addresses[1]}:{self.port}", "tls-server-name": "localhost"}
        self.url = f"kubernetes://?kubeconfig={self.kubeconfig(**remote)}"

    def is_whole(self):
        if self.apiserver.process.poll() is not None:  # it gives up if it starts while etcd is away
            self.apiserver.start()
        return super().is_whole()

    def serves(self, number):
        return not number or self.kubectl("get", "--raw=/readyz") == "ok"

    def leads(self, number):
        return number == 1


class SQLite(Cluster, embedded.SQLite):
    size = 0
    faults = frozenset({"client"})


CLUSTERS = {
    "etcd": Etcd,
    "etcd-5": partial(Etcd, size=5),
    "zookeeper": ZooKeeper,
    "zookeeper-5": partial(ZooKeeper, size=5),
    "consul": Consul,
    "consul-5": partial(Consul, size=5),
    "redis": Redis,
    "sentinel": Sentinel,
    "cluster": RedisCluster,
    "redlock": Redlock,
    "postgresql": PostgreSQL,
    "kubernetes": Kubernetes,
    "sqlite": SQLite,
}
