"""ZooKeeper from Debian's jars: one server, or an ensemble."""

import socket
from pathlib import Path
from typing import NamedTuple

from tests.servers.base import Service, free_port, program

JARS = ["zookeeper", "slf4j-simple", "netty-codec"]  # the first names the rest, but forgets what TLS needs
SMALL_JVM = ["-Xmx256m", "-Xms16m", "-Xss256k", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]


class Node(NamedTuple):
    host: str
    port: int
    quorum_port: int = 0
    election_port: int = 0


def zookeeper_command(folder, node, peers=(), settings=None):
    """Write the files of one server into `folder`, and return its command. `peers` is the whole ensemble."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    config = {
        "dataDir": folder,
        "clientPortAddress": node.host,
        "clientPort": node.port,
        "tickTime": 250,
        "initLimit": 80,
        "syncLimit": 12,
        "minSessionTimeout": 1000,
        "maxSessionTimeout": 120_000,
        "maxClientCnxns": 0,
        "preAllocSize": 4096,
        "admin.enableServer": "false",
        "4lw.commands.whitelist": "*",
    }
    for number, peer in enumerate(peers, 1):
        config[f"server.{number}"] = f"{peer.host}:{peer.quorum_port}:{peer.election_port}"
        if peer == node:
            (folder / "myid").write_text(str(number))
    lines = [f"{name}={value}\n" for name, value in (config | (settings or {})).items() if value is not None]
    (folder / "zoo.cfg").write_text("".join(lines))
    return [
        program("java"),
        *SMALL_JVM,
        "-Dzookeeper.jmx.log4j.disable=true",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "-Dznode.container.checkIntervalMs=1000",
        *("-cp", ":".join(f"/usr/share/java/{jar}.jar" for jar in JARS)),
        "org.apache.zookeeper.server.quorum.QuorumPeerMain",
        folder / "zoo.cfg",
    ]


def ask(node, word):
    """The answer to one of ZooKeeper's four-letter commands."""
    with socket.create_connection((node.host, node.port), timeout=5) as connection:
        connection.sendall(word.encode())
        return b"".join(iter(lambda: connection.recv(65536), b"")).decode()


class ZooKeeper(Service):
    def __init__(self, size=1, host="127.0.0.1", settings=None, prefix=()):
        super().__init__()
        self.prefix = prefix
        self.nodes = [Node(host, free_port(), free_port(), free_port()) for _ in range(size)]
        self.settings = settings
        self.hosts = ",".join(f"[{host}]:{n.port}" if ":" in host else f"{host}:{n.port}" for n in self.nodes)
        self.url = f"zookeeper://{self.hosts}"

    def start(self):
        peers = self.nodes if len(self.nodes) > 1 else ()
        for node in self.nodes:
            self.spawn(zookeeper_command(self.folder / str(node.port), node, peers, self.settings), prefix=self.prefix)
        self.wait()

    def wait(self):
        for node, daemon in zip(self.nodes, self.daemons, strict=True):
            daemon.wait_until(lambda node=node: "Mode:" in ask(node, "srvr"))


def tls_settings(certificates, folder, port, role="server"):
    """Settings for a second port, which speaks TLS and demands a client certificate."""
    store = Path(folder, f"{role}-store.pem")
    store.write_text(_pkcs8(getattr(certificates, f"{role}_key")) + getattr(certificates, f"{role}_cert").read_text())
    return {
        "secureClientPortAddress": "127.0.0.1",
        "secureClientPort": port,
        "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
        "ssl.keyStore.location": store,
        "ssl.trustStore.location": certificates.ca,
        "ssl.hostnameVerification": "false",  # of the client's certificate
    }


def _pkcs8(path):
    from cryptography.hazmat.primitives import serialization as pem

    key = pem.load_pem_private_key(path.read_bytes(), None)
    return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()).decode()
