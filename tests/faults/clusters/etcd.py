from leaderlib.url import Endpoint
from tests.faults.clusters.base import Cluster, http
from tests.faults.schedule import CLIENT, GATEWAY, LINK, QUORUM, SERVER
from tests.servers import etcd


class Etcd(Cluster):
    faults = (*CLIENT, *LINK, *SERVER, *QUORUM, *GATEWAY, "refuse writes")
    port = 2379

    def start(self):
        peers = {f"s{number}": Endpoint(address, 2380) for number, address in enumerate(self.addresses)}
        for name, host in zip(peers, self.hosts_of_servers, strict=True):
            # Without a pre-vote, a member that comes back deposes the leader some time after the healing.
            command = etcd.command(name, self.folder, Endpoint(host.address, 2379), peers, flags=["--pre-vote"])
            self.spawn(command, prefix=host.prefix)
        self.open_gateways()
        self.url = f"etcd://{','.join(self.addresses)}"

    def _post(self, number, path, body):
        return http("POST", f"http://{self.addresses[number]}:2379/v3/{path}", body)

    def serves(self, number):
        return self._post(number, "kv/range", {"key": "AA=="})

    def leads(self, number):
        status = self._post(number, "maintenance/status", {})
        return status["leader"] == status["header"]["member_id"]

    def refuse_writes(self, on):
        """The alarm that a member raises when its database reaches the quota."""
        alarm = {"action": "ACTIVATE" if on else "DEACTIVATE", "alarm": "NOSPACE", "memberID": 1}
        self._post(self.servers.index(self.leader()), "maintenance/alarm", alarm)
        if not on:  # or an etcd 3.4 member that restarts next applies the refused writes, and differs for good
            self._post(self.servers.index(self.leader()), "kv/put", {"key": "AQ=="})
