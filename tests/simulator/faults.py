"""Which faults a history has, and when they strike.

Each history gets only some kinds. With all of them at once, the loud ones would hide what the quiet ones can do.
"""

from functools import partial

MESSAGE_FAULTS = ["delays", "lost requests", "lost replies", "repeats", "resets", "refusals"]
STRIKES = ["pauses", "crashes", "cuts", "shutdowns", "forgetting"]
KINDS = [*MESSAGE_FAULTS, *STRIKES, "lost notifications", "cancellations", "slow threads"]

FAR_AWAY = 0.3
"""The round trip of a distant process, in seconds."""


class Faults:
    def __init__(self, world, workload):
        random = world.random
        self.is_calm = random.random() < workload.calm_share
        """A calm history has at most drift and distance. More is promised then: no loss, and order of arrival."""
        self.kinds = []
        if not self.is_calm:
            likely = random.choice(workload.worst_faults if random.random() < 0.5 else KINDS)
            self.kinds += dict.fromkeys([likely, *random.sample(KINDS, random.choice([0, 0, 0, 1, 2, 4, 7]))])
        self.kinds += [kind for kind in ("clock drift", "distance") if random.random() < 0.3]
        self.strikes = 0
        self.are_over = False
        self.felt_until = 0.0
        """When the last pause, cut, delay or recovery ends."""
        self._world = world
        self._chances = {kind: random.choice([0.02, 0.1, 0.3]) for kind in self.kinds}

    def happens(self, kind):
        return kind in self._chances and self._world.random.random() < self._chances[kind]

    def duration(self):
        """From a thousandth of the TTL to twice the TTL, and often near where a lease ends."""
        random = self._world.random
        return self._lasting(random.uniform(0.25, 1.25) if random.random() < 0.5 else 2 * 2000 ** -random.random())

    def _lasting(self, ttls):
        seconds = ttls * self._world.ttl
        self.felt_until = max(self.felt_until, self._world.scheduler.time + seconds)
        return seconds

    def host_options(self):
        random, drifts = self._world.random, "clock drift" in self.kinds
        return {
            "clock_rate": random.uniform(0.9, 1.1) if drifts else 1.0,
            "clock_skew": random.uniform(-0.3, 0.3) if drifts else 0.0,
            "preemption": random.choice([0, 0.02, 0.2]),
            "slowness": 0.005 if "slow threads" in self.kinds else 0.0001,
        }

    def round_trip(self):
        random = self._world.random
        return FAR_AWAY if "distance" in self.kinds and random.random() < 0.4 else random.uniform(0.0003, 0.003)

    @property
    def disturb_messages(self):
        return any(kind in MESSAGE_FAULTS for kind in self.kinds)

    def may_cost_a_lease(self, process):
        """The docs promise that an outage shorter than a third of the TTL costs none."""
        harmless = 0 if process.connection.round_trip == FAR_AWAY else 0.28 * self._world.ttl
        if process.away_for > harmless or process.is_closed:
            return True
        return self.disturb_messages or self._world.service.has_forgotten

    def begin(self, seconds):
        random = self._world.random
        for kind, strike in zip(STRIKES, [self._pause, self.crash, self._cut, self._close, self._forget], strict=True):
            for _ in range(random.randint(1, 3) if kind in self.kinds else 0):
                self._world.scheduler.after(seconds * random.random(), partial(self._aim, strike, seconds / 10))

    def end(self):
        self.are_over, self._chances = True, {}

    def _aim(self, strike, patience):
        def hit():
            if not self.are_over and process in self._world.processes:
                self.strikes += 1
                strike(process)

        process = self._world.random.choice(self._world.processes)
        process.host.ambush(hit, patience)

    def _pause(self, process):
        seconds = self.duration()
        self._world.trace.add("FAULT", process.name, "is paused for", seconds, "s")
        process.away_for += seconds
        process.host.freeze(seconds)

    def _cut(self, process):
        seconds, connection = self.duration(), process.connection
        self._world.trace.add("FAULT", process.name, "is cut off for", seconds, "s")
        process.away_for += seconds
        connection.cut_until = max(connection.cut_until, self._world.scheduler.time + seconds)

    def crash(self, process):
        self._world.trace.add("FAULT", process.name, "crashes")
        process.crash()
        self._world.replace(process)

    def _close(self, process):
        self._world.trace.add("FAULT", process.name, "closes its coordinator")
        process.close()
        self._world.replace(process)

    def _forget(self, _):
        self._world.trace.add("FAULT", "the service forgets everything")
        self._world.service.forget()
        self._lasting(1)
