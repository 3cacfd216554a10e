"""Hosts on one bridge, and the firewalls between them. No route leads anywhere else."""

import os
import subprocess
from typing import NamedTuple

from tests.servers.base import program

DROP = "drop"
DROP_DATA = "tcp flags & psh == psh drop"  # connections open and requests are acknowledged, but no reply arrives
DROP_SOME = "numgen random mod 3 == 0 drop"
RESET = "meta l4proto tcp reject with tcp reset"


class Host(NamedTuple):
    address: str
    prefix: tuple[str, ...] = ()
    """Runs a command on this host."""


class Cut(NamedTuple):
    """What happens to the packets of one direction."""

    source: Host
    target: Host
    action: str = DROP


def between(these, those):
    """The cuts that part two groups of hosts."""
    return {cut for one in these for other in those if one != other for cut in (Cut(one, other), Cut(other, one))}


class Network:
    """The bridge is in this process's namespace, so the run itself reaches every host whatever is cut."""

    hub = Host("10.77.0.1")

    def __init__(self):
        assert os.getpid() == 1, "a network is made only under isolation.isolated"
        self._size = 1
        self._cuts = set()
        _ip(self.hub, "link set lo up", "link add hub type bridge", *_address("hub", self.hub))

    def host(self):
        self._size += 1
        name = f"host{self._size}"
        host = Host(f"10.77.0.{self._size}", (program("nsenter"), f"--net=/run/netns/{name}"))
        _ip(self.hub, f"netns add {name}")
        _ip(self.hub, f"link add {name} type veth peer name eth0 netns {name}", f"link set {name} master hub up")
        _ip(host, "link set lo up", *_address("eth0", host))
        return host

    def impose(self, cuts):
        """Make these the only cuts. Packets are dropped on arrival, so that their sender is told nothing."""
        for host in {cut.target for cut in cuts ^ self._cuts}:
            rules = "".join(f"ip saddr {cut.source.address} {cut.action}\n" for cut in cuts if cut.target == host)
            table = f"table inet faults {{\nchain input {{\ntype filter hook input priority 0\n{rules}}}\n}}\n"
            script = f"table inet faults\ndelete table inet faults\n{table}"
            subprocess.run([*host.prefix, program("nft"), "-f", "-"], input=script, text=True, check=True)
        self._cuts = cuts


def _address(device, host):
    return f"address add {host.address}/24 dev {device}", f"link set {device} up"


def _ip(host, *commands):
    subprocess.run([*host.prefix, program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)
