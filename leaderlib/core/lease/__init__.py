"""Leases: a claim that has won, as its holder sees it, and the block of user code that runs under it."""

from leaderlib.core.lease.block import Block
from leaderlib.core.lease.lease import Lease, patience
from leaderlib.core.lease.managed import ManagedLease

__all__ = ["Block", "Lease", "ManagedLease", "patience"]
