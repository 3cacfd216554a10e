"""For operators' tools: all that the `leaderlib` command needs beyond a coordinator. Every call here blocks."""

from leaderlib.contract import Finding
from leaderlib.core.runtime import Stopped
from leaderlib.operations.diagnosis import diagnose
from leaderlib.operations.jobs import reset_job
from leaderlib.operations.snapshots import PartitionsSnapshot, Snapshot, snapshot
from leaderlib.operations.supervision import SupervisedLease, Supervision, WorkFailed

__all__ = [
    "Finding",
    "PartitionsSnapshot",
    "Snapshot",
    "Stopped",
    "SupervisedLease",
    "Supervision",
    "WorkFailed",
    "diagnose",
    "reset_job",
    "snapshot",
]
