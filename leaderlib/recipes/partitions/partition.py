"""What `lead` and `follow` are given."""

from __future__ import annotations

from typing import Protocol

from leaderlib.core.engine import Engine
from leaderlib.core.lease import ManagedLease, patience
from leaderlib.core.runtime import Flag, run
from leaderlib.durations import Duration
from leaderlib.recipes.partitions.assignment import Assignment
from leaderlib.recipes.partitions.layout import Layout


class Member(Protocol):
    engine: Engine
    layout: Layout
    assignment: Assignment
    name: str | None

    def report(self, number: int, term: int | None) -> None: ...


class Partition:
    """One partition, by the latest assignment that this member has seen. Nothing here does I/O."""

    def __init__(self, member: Member, number: int, stop: Flag) -> None:
        self.number = number
        self._member = member
        self._stop = stop
        self._term = member.assignment[number].term

    def __repr__(self) -> str:
        return f"<Partition {self.number} of {self._member.layout.name!r}>"

    @property
    def leader(self) -> str | None:
        return self._member.assignment[self.number].leader

    @property
    def replicas(self) -> tuple[str, ...]:
        return self._member.assignment[self.number].replicas

    @property
    def in_sync(self) -> tuple[str, ...]:
        """Any of these may lead next, so a write is safe only once all of them have it."""
        return self._member.assignment[self.number].in_sync

    @property
    def writable(self) -> bool:
        """Whether this member leads it under a valid lease, with at least `min_in_sync` replicas in sync."""
        leading = (
            isinstance(self._stop, ManagedLease) and self._stop.remaining() > 0 and self.leader == self._member.name
        )
        return leading and len(self.in_sync) >= self._member.layout.min_in_sync

    @property
    def should_stop(self) -> bool:
        """Whether this call of `lead` or `follow` should return. A follower's ends when the leader changes."""
        return self.wait_for_stop(0)

    def wait_for_stop(self, timeout: Duration | None = None) -> bool:
        return run(self._stop.wait_for_stop(self._member.engine.runtime.blocking, patience(timeout)))

    async def await_for_stop(self, timeout: Duration | None = None) -> bool:
        return await self._stop.wait_for_stop(self._member.engine.runtime.on_loop, patience(timeout))

    def report(self, in_sync: bool) -> None:
        """As a follower, say whether this copy has all that the leader has acknowledged. Repeating it is free."""
        if not self._stop.is_set:
            self._member.report(self.number, self._term if in_sync else 0)
