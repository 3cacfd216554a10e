"""Consul: one server on loopback, or the command for each server of a cluster."""

import json
from functools import partial
from pathlib import Path

import urllib3

from leaderlib.url import Endpoint
from tests.servers.base import Service, free_port, program


def command(name, folder, client, *, gossip, rpc_port, peers=(), scheme="http", config=None):
    """Starts the server `name`, which serves at the Endpoint `client`. `peers` lists every server's gossip Endpoint."""
    settings = {
        "node_name": name,
        "data_dir": f"{folder}/{name}",
        "server": True,
        "bootstrap_expect": len(peers) or 1,
        "retry_join": [str(peer) for peer in peers if peer != gossip],
        "retry_interval": "1s",
        "bind_addr": gossip.host,
        "client_addr": client.host,
        "ports": {"http": -1, "dns": -1, "serf_wan": -1, "serf_lan": gossip.port, "server": rpc_port},
        "performance": {"raft_multiplier": 1},
        "autopilot": {"server_stabilization_time": "1s"},
        "disable_update_check": True,
    } | (config or {})
    settings["ports"][scheme] = client.port
    path = Path(folder, f"{name}.json")
    path.write_text(json.dumps(settings))
    return [program("consul", "consul"), "agent", f"-config-file={path}"]


class Consul(Service):
    """With `tls`, a Certificates, it demands a client certificate and shows the one named by `shows`.

    A single server that is not `durable` runs with -dev.
    """

    ttl = 10
    root_token = "5b0e3c0a-6f0b-4d6e-9d55-0c2f0d6f7a11"

    def __init__(self, *, members=1, host="127.0.0.1", tls=None, shows="server", acl=False, durable=True, **config):
        super().__init__()
        self.flags = [] if durable or members > 1 else ["-dev", "-log-level=info", "-grpc-port=-1"]
        self.scheme = "https" if tls else "http"
        self.endpoints = [Endpoint(host, free_port()) for _ in range(members)]
        self.hosts = ",".join(map(str, self.endpoints))
        self.url = f"consuls://{self.hosts}?{tls.query}" if tls else f"consul://{self.hosts}"
        self.config = {"connect": {"enabled": False}, **config}
        files = {}
        if tls:
            self.config |= {f"{part}_file": str(getattr(tls, f"{shows}_{part}")) for part in ("cert", "key")}
            self.config |= {"ca_file": str(tls.ca), "verify_incoming_https": True}
            files = {"ca_certs": tls.ca, "cert_file": tls.client_cert, "key_file": tls.client_key}
            files["assert_hostname"] = False
        if acl:
            tokens = {"master": self.root_token, "agent": self.root_token}
            self.config["acl"] = {"enabled": True, "default_policy": "deny", "tokens": tokens}
        self.http = urllib3.PoolManager(headers={"X-Consul-Token": self.root_token}, retries=False, timeout=10, **files)

    @property
    def failover(self):
        return 3 * self.ttl + 1

    behind_gateway = Service.proxied

    def start(self):
        peers = self.peers = [Endpoint("127.0.0.1", free_port()) for _ in self.endpoints]
        for number, (client, gossip) in enumerate(zip(self.endpoints, peers, strict=True)):
            options = {"gossip": gossip, "rpc_port": free_port(), "peers": peers, "scheme": self.scheme}
            self.spawn(command(f"m{number}", self.folder, client, config=self.config, **options) + self.flags)
        self.wait()

    def add_agent(self):
        """Start a client agent, which leaves the cluster on SIGTERM. Returns its daemon and its URL."""
        client, gossip = (Endpoint("127.0.0.1", free_port()) for _ in range(2))
        config = self.config | {"server": False, "bootstrap_expect": 0}
        self.spawn(
            command("agent", self.folder, client, gossip=gossip, rpc_port=free_port(), peers=self.peers, config=config)
        )
        agent = self.daemons[-1]
        agent.wait_until(lambda: self.http.request("GET", f"http://{client}/v1/catalog/node/agent").json())
        return agent, f"consul://{client}"

    def wait(self):
        """Until every server votes, and has its node in the catalog, which a session needs."""

        def ready(member):
            servers = self.api("GET", "operator/raft/configuration", member=member)["Servers"]
            nodes = self.api("GET", "catalog/nodes?consistent", member=member)
            return sum(server["Voter"] for server in servers) == len(nodes) == len(self.endpoints)

        for member, daemon in enumerate(self.daemons):
            daemon.wait_until(partial(ready, member))

    def api(self, method, path, body=None, *, member=0):
        """The reply to an operator's request, or None if there is no such thing."""
        reply = self.http.request(method, f"{self.scheme}://{self.endpoints[member]}/v1/{path}", json=body)
        assert reply.status in (200, 404), reply.data
        return reply.json() if reply.data and reply.status == 200 else None

    def reload_from_snapshot(self):
        """Leave a server with the same data and nothing else, like one that caught up or restarted from a snapshot."""
        url = f"{self.scheme}://{self.endpoints[0]}/v1/snapshot"
        assert self.http.request("PUT", url, body=self.http.request("GET", url).data).status == 200
