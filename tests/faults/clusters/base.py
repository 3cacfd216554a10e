"""A test service with each server on a host of its own, and what a fault run needs to know of it."""

import contextlib

import urllib3

from tests.faults.gateway import STATUSES, Gateway
from tests.faults.processes import Process
from tests.faults.schedule import SERVER_CLOCK
from tests.servers.base import Service
from tests.servers.clock import SteppedClock

PATIENCE = 0.5
"""For a question to a server that may be frozen."""


class Cluster(Service):
    size = 3
    process = Process
    faults = ()
    """The kinds of fault that make sense here. One that is listed twice comes twice as often."""
    loses_history_to = frozenset()
    """The kinds of fault after which, as documented, a job's history may be gone."""

    def __init__(self, network, size=None):
        super().__init__()
        self.hosts_of_servers = [network.host() for _ in range(self.size if size is None else size)]
        self._clocks = {}

    def __enter__(self):
        super().__enter__()
        placed = enumerate(zip(self.hosts_of_servers, self.daemons, strict=True))
        self.servers = [self.process(f"s{n}", host, daemon, self._clocks.get(host)) for n, (host, daemon) in placed]
        return self

    @property
    def addresses(self):
        return [host.address for host in self.hosts_of_servers]

    @property
    def losses(self):
        """The kinds of fault that may take records away."""
        return self.loses_history_to | ({"evict keys"} & set(self.faults))

    @property
    def expiry(self):
        """About how long the service takes to free a silent holder's names."""
        return self.failover

    def on(self, host):
        """The prefix of a server's command, which gives it a clock that can be stepped if the faults need one."""
        if SERVER_CLOCK not in self.faults:
            return host.prefix
        self._clocks[host] = SteppedClock(self.folder)
        return [*host.prefix, *self._clocks[host].prefix]

    def open_gateways(self, tls=None):
        """Stand-ins, to which the faults lead the requests for `self.port`."""
        for host in set(self.hosts_of_servers):
            for status in STATUSES:
                Gateway(host, status, tls)

    def operation(self, kind):
        """An act takes a Random and returns its victims; a condition takes whether it is on. Either may raise."""
        return getattr(self, kind.replace(" ", "_"))

    def running(self):
        """The numbers of the servers that are neither dead nor frozen."""
        return [number for number, server in enumerate(self.servers) if server.state == "running"]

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
        return all(answer(self.serves, number) for number in range(len(self.servers)))

    def leader(self):
        return next((self.servers[number] for number in self.running() if answer(self.leads, number)), None)


def answer(question, number):
    with contextlib.suppress(Exception):
        return question(number)
    return False


def http(method, url, body=None):
    reply = urllib3.request(method, url, json=body, timeout=PATIENCE, retries=False)
    assert reply.status == 200
    return reply.json()
