"""Hosts on one bridge, and the firewalls between them. No route leads anywhere else."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.faults.delay import DelayLine
from tests.servers.base import program

DROP = "drop"
DROP_DATA = "tcp flags & psh == psh drop"  # connections open and requests are acknowledged, but no reply arrives
DROP_SOME = "numgen random mod 3 == 0 drop"
RESET = "meta l4proto tcp reject with tcp reset"


class Host(NamedTuple):
    address: str
    name: str = ""
    """Of its network namespace, and of its port on the bridge. The hub has neither."""

    @property
    def prefix(self):
        """Runs a command on this host."""
        return (program("nsenter"), f"--net=/run/netns/{self.name}") if self.name else ()

    def call(self, function, *arguments):
        """Call a function, whose sockets are then this host's."""

        def enter_and_call():
            if self.name:
                with Path("/run/netns", self.name).open() as namespace:
                    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_call).result()


class Cut(NamedTuple):
    """What happens to the packets of one direction."""

    source: Host
    target: Host
    action: str = DROP


class Delay(NamedTuple):
    """The packets of one direction take this long, give or take a half. Those that the hub sends are not delayed."""

    source: Host
    target: Host
    seconds: float


class Detour(NamedTuple):
    """Connections to one port reach another. Those that are open are reset."""

    source: Host
    target: Host
    port: int
    instead: int


def between(these, those):
    """The cuts that part two groups of hosts."""
    return {cut for one in these for other in those if one != other for cut in (Cut(one, other), Cut(other, one))}


class Network:
    """The bridge is in this process's namespace, so the run itself reaches every host whatever is cut."""

    hub = Host("10.77.0.1")

    def __init__(self):
        assert os.getpid() == 1, "a network is made only under isolation.isolated"
        self._size = 1
        self._rules = set()
        self._line = DelayLine("slow")
        # A bridge's own address would follow that of its ports.
        _ip(self.hub, "link set lo up", "link add hub address 02:00:00:00:00:01 type bridge", *_up("hub", self.hub))
        _ip(self.hub, "link set slow master hub up", "link set slow type bridge_slave learning off flood off")

    def host(self):
        self._size += 1
        name = f"host{self._size}"
        host = Host(f"10.77.0.{self._size}", name)
        _ip(self.hub, f"netns add {name}")
        _ip(self.hub, f"link add {name} type veth peer name eth0 netns {name}", f"link set {name} master hub up")
        _ip(host, "link set lo up", *_up("eth0", host))
        return host

    def impose(self, rules):
        """Make these the only cuts, delays and detours."""
        changed, self._rules = rules ^ self._rules, rules
        if _only(Delay, changed):
            self._delay(_only(Delay, rules))
        for host in {rule.target for rule in changed if not isinstance(rule, Delay)}:
            self._filter(host, [rule for rule in rules if rule.target == host])

    def _delay(self, delays):
        self._line.seconds = {(each.source.address, each.target.address): each.seconds for each in delays}
        chains = {
            f'filter hook ingress device "{source.name}" priority 0': [
                f'ip daddr {each.target.address} fwd to "slow"' for each in delays if each.source == source
            ]
            for source in {each.source for each in delays} - {self.hub}
        }
        _nft(self.hub, "netdev", chains)

    def _filter(self, host, rules):
        """Packets are dropped on arrival, so that their sender is told nothing."""
        detours = _only(Detour, rules)
        chains = {
            "filter hook input priority 0": [f"ip saddr {c.source.address} {c.action}" for c in _only(Cut, rules)],
            "filter hook prerouting priority 0": [
                f"ip saddr {d.source.address} tcp dport {d.port} tcp dport set {d.instead}" for d in detours
            ],
            "filter hook output priority 0": [
                f"ip daddr {d.source.address} tcp sport {d.instead} tcp sport set {d.port}" for d in detours
            ],
        }
        _nft(host, "inet", chains)


def _only(kind, rules):
    return [rule for rule in rules if isinstance(rule, kind)]


def _up(device, host):
    return f"address add {host.address}/24 dev {device}", f"link set {device} up"


def _nft(host, family, chains):
    """Replace the host's table of this family, atomically."""
    table = f"table {family} faults"
    lines = [table, f"delete {table}", f"{table} {{"]
    for number, (hook, rules) in enumerate(chains.items()):
        lines += [f"chain c{number} {{", f"type {hook}", *rules, "}"]
    subprocess.run([*host.prefix, program("nft"), "-f", "-"], input="\n".join([*lines, "}\n"]), text=True, check=True)


def _ip(host, *commands):
    subprocess.run([*host.prefix, program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)
