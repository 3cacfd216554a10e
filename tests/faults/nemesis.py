"""Injects faults and mends them. The state of the world follows from the faults in force, so they may overlap."""

import contextlib
import random
import time
from dataclasses import dataclass, field

from leaderlib.clock import now
from tests.faults.network import DROP, DROP_DATA, DROP_SOME, RESET, Cut, Delay, Detour, between
from tests.faults.schedule import ACTS, CLIENT_CLOCK, CONDITIONS, SERVER_CLOCK, STEPS

_STATES = {"kill": "dead", "wipe": "dead", "leave": "dead", "freeze": "frozen"}
DELAYS = [0.02, 0.05, 0.1, 0.2, 0.4]
LULL = 6
"""How long an aimed fault waits for somebody to hold a lease. Without that, a service would mostly just be down."""


@dataclass(eq=False)
class Harm:
    victims: list
    state: str = "running"
    skew: float = 0
    rules: set = field(default_factory=set)
    kind: str = ""
    number: int = 0


class Nemesis:
    def __init__(self, network, cluster, clients, history, holder):
        self._network, self._cluster, self._clients, self._history = network, cluster, clients, history
        self._holder = holder
        self._harms = []
        self.count = 0
        self._switched = set()
        """The conditions that have been asked for since the last healing."""
        self._lingering = set()
        """Those that are over, but that a server which is away may still be in."""

    def unleash(self, storm):
        """Play a list of faults to its end. One that comes late puts off those that follow."""
        began, ends = now(), {}

        def wait_until(moment):
            while ends and ends[harm := min(ends, key=ends.get)] < moment:
                time.sleep(max(ends.pop(harm) - now(), 0))
                self.mend(harm)
            time.sleep(max(moment - now(), 0))

        for fault in storm:
            wait_until(began + fault.start)
            latest = now() + LULL
            while fault.aimed and not self._holder() and now() < latest:
                wait_until(now() + 0.1)
            if harm := self.inject(fault):
                ends[harm] = now() + fault.seconds
            began = now() - fault.start
        wait_until(max(ends.values(), default=0) + 0.001)

    def inject(self, fault):
        """The harm done, or None if there was nothing to hit or the service did not confirm it."""
        if not (harm := self._plan(fault)):
            return None
        facts = {"at": now(), "fault": fault.kind, "skew": harm.skew}
        facts["loses_history"] = fault.kind in self._cluster.loses_history_to
        try:
            self._operate(fault, harm)
        except Exception as error:
            self._history.add("unconfirmed", text=repr(error), **facts)
            self._relieve()
            return None
        harm.kind = fault.kind
        harm.number = self.count = self.count + 1
        self._history.add("fault", number=harm.number, victims=[each.name for each in harm.victims], **facts)
        self._harms.append(harm)
        self._apply()
        if fault.kind == "wipe server":
            harm.victims[0].wipe()
        return harm

    def mend(self, harm):
        self._harms.remove(harm)
        self._apply()
        self._lingering |= {harm.kind} & CONDITIONS
        self._relieve()
        self._history.add("mended", number=harm.number)

    def _relieve(self):
        self._lingering = {kind for kind in self._lingering if not self._switch_off(kind)}

    def settle(self):
        """Switch off each condition once more, since a request for it may have landed late. Says if that worked."""
        self._switched = {kind for kind in self._switched if not self._switch_off(kind)}
        self._lingering = set(self._switched)
        return not self._switched

    def _switch_off(self, kind):
        with contextlib.suppress(Exception):
            self._cluster.operation(kind)(False)
            return all(server.state == "running" for server in self._cluster.servers)
        return False

    def _operate(self, fault, harm):
        """The part of a fault that needs its victim's help, and raises without it."""
        if fault.kind == "fork client":
            harm.victims[0].fork()
        elif fault.kind in ACTS:
            harm.victims = self._cluster.operation(fault.kind)(random.Random(fault.dice))
        elif fault.kind in CONDITIONS:
            self._switched.add(fault.kind)
            self._lingering.add(fault.kind)
            self._cluster.operation(fault.kind)(True)
            self._lingering.remove(fault.kind)

    def _plan(self, fault):
        state = _STATES.get(fault.kind.split()[0], "running")
        if fault.kind in ACTS:
            return Harm([], state)
        if fault.kind in CONDITIONS:  # one at a time, because they share the servers' settings
            return None if any(harm.kind in CONDITIONS for harm in self._harms) else Harm([])
        if not (victim := self._victim(fault)):
            return None
        return Harm([victim], state) if state != "running" else self._harm(fault, victim)

    def _victim(self, fault):
        on_server = "server" in fault.kind
        pool = self._cluster.servers if on_server else self._clients
        pool = [process for process in pool if process.state == "running"]
        if fault.kind.startswith("step"):
            off = [victim for harm in self._harms if harm.skew for victim in harm.victims]
            pool = [process for process in pool if process.clock and process not in off]
        if fault.aimed and (target := self._cluster.leader() if on_server else self._holder()) in pool:
            return target
        return pool[fault.dice % len(pool)] if pool else None

    def _harm(self, fault, victim):
        servers = {server.host for server in self._cluster.servers}
        everyone = servers | {client.host for client in self._clients}
        rng, host = random.Random(fault.dice), victim.host

        def to(targets, action):
            return {Cut(host, target, action) for target in targets}

        def out_of(sources, action):
            return {Cut(source, host, action) for source in sources - {host}}

        if fault.kind in (CLIENT_CLOCK, SERVER_CLOCK):
            return Harm([victim], skew=rng.choice(STEPS))
        match fault.kind:
            case "split":
                side = [victim, *self._minority(rng)]
                hosts = {process.host for process in side}
                return Harm(side, rules=between(hosts, everyone - hosts))
            case "gateway 401" | "gateway 404":
                victims, ports = rng.choice([[victim], self._clients]), (self._cluster.port, int(fault.kind[-3:]))
                return Harm(victims, rules={Detour(c.host, server, *ports) for c in victims for server in servers})
            case "fork client":
                rules = set()
            case "isolate client" | "isolate server":
                rules = between({host}, everyone)
            case "delay client" | "delay server":
                seconds = rng.choice(DELAYS)
                rules = {Delay(cut.source, cut.target, seconds) for cut in between({host}, everyone)}
            case "mute client":
                rules = to(servers, DROP)
            case "deafen server":
                rules = out_of(servers, DROP)
            case "lose replies":
                rules = out_of(servers, DROP_DATA)
            case "lose packets":
                rules = to(servers, DROP_SOME) | out_of(servers, DROP_SOME)
            case "reset connections":
                rules = to(servers, RESET)
        return Harm([victim], rules=rules)

    def _minority(self, rng):
        """The largest that there is. It mostly has the leader, which is the last to notice."""
        servers = rng.sample(self._cluster.servers, len(self._cluster.servers))
        if rng.random() < 0.7:
            leader = self._cluster.leader()
            servers.sort(key=lambda server: server is not leader)
        return servers[: (len(servers) - 1) // 2]

    def _apply(self):
        self._network.impose({rule for harm in self._harms for rule in harm.rules})
        for process in *self._cluster.servers, *self._clients:
            harms = [harm for harm in self._harms if process in harm.victims]
            states = {harm.state for harm in harms}
            process.become(next((state for state in ("dead", "frozen") if state in states), "running"))
            if process.clock:
                process.clock.set(sum(harm.skew for harm in harms))
