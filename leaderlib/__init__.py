"""Leader election and distributed locks with fencing tokens, on the service that you already run.

A lease cannot stop a paused process from writing after it has lost the name. Only a fence at the resource can:
pass `lease.token` to it. See `leaderlib.fencing`.
"""

from leaderlib import fencing
from leaderlib.contract import Backend
from leaderlib.coordinator import Coordinator, connect, singleton
from leaderlib.core.lease import Lease
from leaderlib.core.lease.block import current_lease
from leaderlib.errors import Busy, ConfigError, Deadlock, JobFailed, LeaderlibError, LeaseLost, StaleToken, Unavailable
from leaderlib.events import Event
from leaderlib.holder import Holder
from leaderlib.recipes.elector import Elector
from leaderlib.recipes.group import Group
from leaderlib.recipes.jobs.history import Run, current_run
from leaderlib.recipes.lock import Lock
from leaderlib.recipes.partitions import Assignment, Partition, Partitions
from leaderlib.recipes.singleton import SKIPPED, Skipped

__version__ = "0.2.0"

__all__ = [
    "SKIPPED",
    "Assignment",
    "Backend",
    "Busy",
    "ConfigError",
    "Coordinator",
    "Deadlock",
    "Elector",
    "Event",
    "Group",
    "Holder",
    "JobFailed",
    "LeaderlibError",
    "Lease",
    "LeaseLost",
    "Lock",
    "Partition",
    "Partitions",
    "Run",
    "Skipped",
    "StaleToken",
    "Unavailable",
    "connect",
    "current_lease",
    "current_run",
    "fencing",
    "singleton",
]
