import contextlib
import logging

from kazoo.client import KazooClient
from kazoo.security import make_acl

from tests.faults.clusters.base import PATIENCE, Cluster
from tests.faults.schedule import CLIENT, LINK, QUORUM, SERVER, SERVER_CLOCK
from tests.servers import zookeeper

logging.getLogger("kazoo").setLevel(logging.CRITICAL)


class ZooKeeper(Cluster):
    faults = (*CLIENT, *LINK, *SERVER, *QUORUM, SERVER_CLOCK, "deny rights")

    def start(self):
        self.nodes = [zookeeper.Node(address, 2181, 2888, 3888) for address in self.addresses]
        for node, host in zip(self.nodes, self.hosts_of_servers, strict=True):
            command = zookeeper.zookeeper_command(self.folder / node.host, node, self.nodes, {"initLimit": 20})
            self.spawn(command, prefix=self.on(host))
        self.url = f"zookeeper://{','.join(self.addresses)}"

    def serves(self, number):
        if self.leads(number):
            return f"zk_synced_followers\t{len(self.nodes) - 1}" in zookeeper.ask(self.nodes[number], "mntr")
        return "Mode: follower" in zookeeper.ask(self.nodes[number], "srvr")

    def leads(self, number):
        return "Mode: leader" in zookeeper.ask(self.nodes[number], "srvr")

    def deny_rights(self, on):
        """No lock can be made or removed."""
        acl = make_acl("world", "anyone", read=True, admin=True, all=not on)
        with contextlib.closing(KazooClient(f"{self.leader().host.address}:2181", timeout=1)) as client:
            client.start(PATIENCE)
            try:
                client.set_acls_async("/leaderlib/lock", [acl]).get(timeout=PATIENCE)
            finally:
                client.stop()
