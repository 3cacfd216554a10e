"""Injects faults and mends them. The state of the world follows from the faults in force, so they may overlap."""

import random
import time
from dataclasses import dataclass, field

from leaderlib.clock import now
from tests.faults.network import DROP, DROP_DATA, DROP_SOME, RESET, Cut, between
from tests.faults.schedule import STEPS

_STATES = {"kill": "dead", "wipe": "dead", "freeze": "frozen"}


@dataclass(eq=False)
class Harm:
    victims: list
    state: str = "running"
    skew: float = 0
    cuts: set = field(default_factory=set)
    number: int = 0


class Nemesis:
    def __init__(self, network, cluster, clients, history, holder):
        self._network, self._cluster, self._clients, self._history = network, cluster, clients, history
        self._holder = holder
        self._harms = []
        self._count = 0

    def unleash(self, storm):
        """Play a list of faults to its end."""
        began, harms = now(), {}
        moments = [(fault.start, False, fault) for fault in storm]
        moments += [(fault.start + fault.seconds, True, fault) for fault in storm]
        for moment, over, fault in sorted(moments):
            time.sleep(max(began + moment - now(), 0))
            if not over:
                harms[fault] = self.inject(fault)
            elif harms[fault]:
                self.mend(harms[fault])
            began = max(began, now() - moment)  # a slow step must not shorten the faults that follow

    def inject(self, fault):
        """The harm done, or None if everything that it could hit is down already."""
        if not (victim := self._victim(fault)):
            return None
        harm = self._harm(fault, victim)
        harm.number = self._count = self._count + 1
        self._history.add(
            "fault",
            number=harm.number,
            fault=fault.kind,
            victims=[each.name for each in harm.victims],
            skew=harm.skew,
            loses_history=fault.kind in self._cluster.loses_history_to,
        )
        self._harms.append(harm)
        self._apply()
        if fault.kind == "wipe server":
            victim.wipe()
        return harm

    def mend(self, harm):
        self._harms.remove(harm)
        self._apply()
        self._history.add("mended", number=harm.number)

    def _victim(self, fault):
        on_server = fault.kind.endswith("server")
        pool = self._cluster.servers if on_server else self._clients
        running = [process for process in pool if process.state == "running"]
        if fault.aimed and (target := self._cluster.leader() if on_server else self._holder()) in running:
            return target
        return running[fault.dice % len(running)] if running else None

    def _harm(self, fault, victim):
        if state := _STATES.get(fault.kind.split()[0]):
            return Harm([victim], state)
        servers = {server.host for server in self._cluster.servers}
        everyone = servers | {client.host for client in self._clients}
        rng, host = random.Random(fault.dice), victim.host

        def to(targets, action):
            return {Cut(host, target, action) for target in targets}

        def out_of(sources, action):
            return {Cut(source, host, action) for source in sources - {host}}

        match fault.kind:
            case "step clock":
                return Harm([victim], skew=rng.choice(STEPS))
            case "split":
                side = [victim, *self._minority(rng)]
                hosts = {process.host for process in side}
                return Harm(side, cuts=between(hosts, everyone - hosts))
            case "isolate client" | "isolate server":
                cuts = between({host}, everyone)
            case "mute client":
                cuts = to(servers, DROP)
            case "deafen server":
                cuts = out_of(servers, DROP)
            case "lose replies":
                cuts = out_of(servers, DROP_DATA)
            case "lose packets":
                cuts = to(servers, DROP_SOME) | out_of(servers, DROP_SOME)
            case "reset connections":
                cuts = to(servers, RESET)
        return Harm([victim], cuts=cuts)

    def _minority(self, rng):
        """The largest that there is. It mostly has the leader, which is the last to notice."""
        servers = rng.sample(self._cluster.servers, len(self._cluster.servers))
        if rng.random() < 0.7:
            leader = self._cluster.leader()
            servers.sort(key=lambda server: server is not leader)
        return servers[: (len(servers) - 1) // 2]

    def _apply(self):
        self._network.impose({cut for harm in self._harms for cut in harm.cuts})
        for process in *self._cluster.servers, *self._clients:
            harms = [harm for harm in self._harms if process in harm.victims]
            states = {harm.state for harm in harms}
            process.become(next((state for state in ("dead", "frozen") if state in states), "running"))
            if process in self._clients:
                process.skew(next((harm.skew for harm in harms if harm.skew), 0))
