import contextlib
import signal
import time

from leaderlib.clock import now
from leaderlib.url import Endpoint
from tests.faults.clusters.base import Cluster, answer, http
from tests.faults.schedule import CLIENT, GATEWAY, LINK, QUORUM, SERVER
from tests.servers import consul


class Consul(Cluster):
    ttl = consul.Consul.ttl
    failover = consul.Consul.failover
    faults = (*CLIENT, *LINK, *SERVER, *QUORUM, *GATEWAY, "destroy session")
    port = 8500
    agents = 0
    """How many of the hosts, at the end, run a client agent and not a server."""

    @property
    def expiry(self):
        return self.failover * 0.75  # so late that only some of the long faults can wait for it

    def start(self):
        gossip = [Endpoint(address, 8301) for address in self.addresses]
        peers = gossip[: len(gossip) - self.agents]
        as_server = {"autopilot": {"server_stabilization_time": "1s", "cleanup_dead_servers": False}}
        as_agent = {"server": False, "bootstrap_expect": 0}
        for number, (host, own) in enumerate(zip(self.hosts_of_servers, gossip, strict=True)):
            config = as_server if own in peers else as_agent
            options = {"gossip": own, "rpc_port": 8300, "peers": peers, "config": config}
            command = consul.command(f"s{number}", self.folder, Endpoint(host.address, 8500), **options)
            self.spawn(command, prefix=host.prefix)
        self.open_gateways()
        self.url = f"consul://{','.join(self.addresses[-self.agents :])}"

    def _get(self, number, path):
        return http("GET", f"http://{self.addresses[number]}:8500/v1/{path}")

    def serves(self, number):
        voters = sum(server["Voter"] for server in self._get(number, "operator/raft/configuration")["Servers"])
        alive = sum(member["Status"] == 1 for member in self._get(number, "agent/members"))
        return voters + self.agents == alive == len(self._get(number, "catalog/nodes?consistent")) == len(self.servers)

    def leads(self, number):
        return self._get(number, "status/leader") == f"{self.addresses[number]}:8300"

    def has_given_up_on(self, server):
        def is_critical(number):
            return server.name in {check["Node"] for check in self._get(number, "health/state/critical")}

        return answer(is_critical, self.servers.index(server) - 1)

    def destroy_session(self, rng):
        leader = self.servers.index(self.leader())
        with self._rush():
            session = self._session(leader, rng)
            http("PUT", f"http://{self.addresses[leader]}:8500/v1/session/destroy/{session['ID']}")
        return []

    def _session(self, leader, rng):
        """That of the holder whom the rivals want to replace, or else any."""
        sessions = self._get(leader, "session/list")
        held = answer(lambda number: self._get(number, "kv/leaderlib/lock/rival/claim")[0]["Session"], leader)
        return next((session for session in sessions if session["ID"] == held), None) or rng.choice(sessions)

    @contextlib.contextmanager
    def _rush(self):
        """The rivals try without pause. That takes a core, so they do it only around the end of a session."""
        order = self.folder / "rush"
        order.touch()
        try:
            time.sleep(0.35)
            yield
            time.sleep(0.05)
        finally:
            order.unlink()


class ConsulAgents(Consul):
    """One server, which the clients reach through two client agents."""

    agents = 2
    faults = (*CLIENT, *LINK, *SERVER, *GATEWAY, "destroy session", "leave cluster", "leave cluster")

    def leave_cluster(self, rng):
        """A client agent leaves gracefully on SIGTERM, and Consul then ends its sessions."""
        assert self.leader()
        session = self._session(0, rng)
        [agent] = [each for each in self.servers if each.name == session["Node"] and each.state == "running"]
        with self._rush(), contextlib.suppress(Exception):
            agent.signal(signal.SIGTERM)
            deadline = now() + 1
            while now() < deadline and self._get(0, f"session/info/{session['ID']}"):
                time.sleep(0.05)
        return [agent]
