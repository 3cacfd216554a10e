"""Everything that exists in one history."""

from random import Random

from tests.simulator.checks.leases import Leases
from tests.simulator.faults import Faults
from tests.simulator.process import Process
from tests.simulator.scheduler import Scheduler
from tests.simulator.services import SERVICES
from tests.simulator.trace import Trace

MOST_STEPS = 200_000


class World:
    def __init__(self, seed, workload):
        self.seed = seed
        self.random = Random(seed)
        """The one source of chance: for the workload, the faults, the interleaving and leaderlib itself."""
        self.ttl = self.random.choice(workload.ttls)
        self.scheduler = Scheduler(MOST_STEPS)
        self.trace = Trace(self.scheduler)
        self.faults = Faults(self, workload)
        self.service = self.random.choice(SERVICES)(self)
        self.leases = Leases(self)
        self.processes = []
        self.gone = []
        """Those that have crashed, or closed their coordinators early."""
        self.is_ending = False
        """Tells the actors that would go on for ever to stop."""
        self.workload = workload(self)

    def add_process(self):
        process = Process(self, chr(ord("A") + len(self.processes) + len(self.gone)))
        self.processes.append(process)
        self.leases.follow_events(process)
        self.workload.start(process)

    def replace(self, process):
        """Start another, as a supervisor would."""
        self.processes.remove(process)
        self.gone.append(process)
        self.add_process()

    def living(self):
        return [process for process in self.processes + self.gone if not process.host.is_dead]

    def longest_round_trip(self):
        return max(process.connection.round_trip for process in self.processes + self.gone)

    def require(self, condition, promise, detail):
        if not condition:
            self.scheduler.fail(promise, detail)

    def short_or_long(self, longest):
        """A time for an actor to work or rest: none, a moment, or up to `longest` seconds."""
        return self.random.choice([0, 0.002, 0.2, longest]) * self.random.random()
