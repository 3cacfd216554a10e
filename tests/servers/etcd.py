"""etcd: one member on loopback, or the command for each member of a cluster."""

import subprocess

from leaderlib.url import Endpoint
from tests.servers.base import Service, free_port, program


def command(name, folder, client, peers, *, scheme="http", flags=()):
    """Starts the member `name`, which serves at the Endpoint `client`. `peers` gives each member's peer Endpoint."""
    return [
        program("etcd"),
        f"--name={name}",
        f"--data-dir={folder}/{name}",
        f"--listen-client-urls={scheme}://{client}",
        f"--advertise-client-urls={scheme}://{client}",
        f"--listen-peer-urls=http://{peers[name]}",
        f"--initial-advertise-peer-urls=http://{peers[name]}",
        "--initial-cluster=" + ",".join(f"{member}=http://{peer}" for member, peer in peers.items()),
        "--logger=zap",
        *flags,
    ]


class Etcd(Service):
    """With `tls`, a Certificates, it demands a client certificate and shows the one named by `shows`."""

    def __init__(self, *flags, members=1, host="127.0.0.1", tls=None, shows="server"):
        super().__init__()
        self.flags, self.tls = list(flags), tls
        self.scheme = "https" if tls else "http"
        self.endpoints = [Endpoint(host, free_port()) for _ in range(members)]
        self.hosts = ",".join(map(str, self.endpoints))
        self.url = f"etcds://{self.hosts}?{tls.query}" if tls else f"etcd://{self.hosts}"
        if tls:
            cert, key = getattr(tls, f"{shows}_cert"), getattr(tls, f"{shows}_key")
            self.flags += [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={tls.ca}"]

    behind_gateway = Service.proxied

    def start(self):
        peers = {f"m{number}": Endpoint("127.0.0.1", free_port()) for number in range(len(self.endpoints))}
        for name, client in zip(peers, self.endpoints, strict=True):
            self.spawn(command(name, self.folder, client, peers, scheme=self.scheme, flags=self.flags))
        self.wait()

    def wait(self):
        self.daemons[0].wait_until(lambda: self.ctl("endpoint", "health") is not None)

    def ctl(self, *arguments):
        """The output of etcdctl."""
        return subprocess.check_output(self.command(*arguments), text=True, stderr=subprocess.PIPE)

    def command(self, *arguments):
        options = ["--endpoints=" + ",".join(f"{self.scheme}://{endpoint}" for endpoint in self.endpoints)]
        if self.tls:
            options += [f"--cert={self.tls.client_cert}", f"--key={self.tls.client_key}", "--insecure-skip-tls-verify"]
        return [program("etcdctl"), *options, *arguments]
