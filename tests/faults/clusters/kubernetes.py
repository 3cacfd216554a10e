import ssl

from tests.faults.clusters.base import Cluster
from tests.faults.schedule import CLIENT, GATEWAY, LINK, SERVER
from tests.servers import kubernetes


class Kubernetes(Cluster, kubernetes.Kubernetes):
    """The API server and its etcd share the hub, whose loopback they are set up through."""

    size = 0
    faults = (*CLIENT, *LINK, *SERVER, *GATEWAY)

    def __init__(self, network):
        super().__init__(network)
        self.hosts_of_servers = [network.hub] * 2

    def spawn(self, command, **options):
        return super().spawn([*command, "--bind-address=0.0.0.0"], **options)

    def start(self):
        super().start()
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(self.tls.server_cert, self.tls.server_key)
        self.open_gateways(tls)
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
