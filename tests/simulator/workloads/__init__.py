"""What the application does. A seed runs the workload at its position in this list, counted round and round."""

from tests.simulator.workloads.cycles import Cycles
from tests.simulator.workloads.electors import Electors
from tests.simulator.workloads.groups import Groups
from tests.simulator.workloads.jobs import Jobs
from tests.simulator.workloads.locks import Locks
from tests.simulator.workloads.partitions import Partitions
from tests.simulator.workloads.queueing import Queueing

WORKLOADS = [Locks, Queueing, Electors, Jobs, Locks, Cycles, Groups, Locks, Queueing, Electors, Jobs, Partitions]


def workload_of(seed):
    return WORKLOADS[seed % len(WORKLOADS)]
