"""What the members of one set of partitions must agree on."""

from __future__ import annotations

from typing import Any

from leaderlib import records
from leaderlib.checks import check_count
from leaderlib.contract import Record
from leaderlib.errors import ConfigError
from leaderlib.recipes.partitions.assignment import Assignment
from leaderlib.recipes.partitions.planner import Placement

MAX_COPIES = 10_000
"""Of `count` times `replicas`: as many as the stored assignment has room for."""

MEMBER = {"identity": str, "process": str, "count": int, "replicas": int}
"""The fields of a record in the roster."""


class Layout:
    def __init__(self, name: str, count: int, replicas: int, min_in_sync: int) -> None:
        for option, value in ("count", count), ("replicas", replicas), ("min_in_sync", min_in_sync):
            check_count(value, option)
        if count * replicas > MAX_COPIES:
            raise ValueError(f"count times replicas must be at most {MAX_COPIES:,}, not {count * replicas:,}")
        if min_in_sync > replicas:
            raise ValueError(f"min_in_sync ({min_in_sync}) must not be more than replicas ({replicas})")
        self.name = name
        self.count = count
        self.replicas = replicas
        self.min_in_sync = min_in_sync
        self._segment = records.encode(name)

    def key(self, kind: str) -> str:
        """`controller`, `roster` (the members) or `reports`."""
        return f"{kind}/{self._segment}"

    def partition_key(self, number: int) -> str:
        return f"partition/{number}.{self._segment}"

    def blank(self) -> Assignment:
        return Assignment([Placement()] * self.count, self.replicas)

    def fits(self, assignment: Assignment) -> bool:
        return (len(assignment), assignment.replicas) == (self.count, self.replicas)

    def agrees(self, fields: dict[str, Any]) -> bool:
        """`fields` are those of a member's record."""
        return (fields.get("count"), fields.get("replicas")) == (self.count, self.replicas)

    def check(self, members: list[Record], stored: Assignment | None) -> None:
        """Raises ConfigError if the oldest member, or replicated data, has another layout, or Unreadable."""
        mine = f"the partitions {self.name!r} have count={self.count}, replicas={self.replicas} here"
        members = records.alive(members)
        if members and not self.agrees(theirs := self._read(min(members, key=lambda member: member.token))):
            raise ConfigError(
                f"{mine}, but count={theirs.get('count')}, replicas={theirs.get('replicas')} on "
                f"{theirs.get('identity')!r}: use the same values, or stop every member before changing them"
            )
        if stored and stored.replicas > 1 and not self.fits(stored):
            raise ConfigError(
                f"{mine}, but their data was placed with count={len(stored)}, replicas={stored.replicas}: "
                f"use the same values, or a new name"
            )

    def _read(self, oldest: Record) -> dict[str, Any]:
        try:
            return records.read(oldest.data, **MEMBER)
        except records.Unreadable as error:
            raise records.Unreadable(
                f"the partitions {self.name!r} may have another count on {records.holder_of(oldest).identity!r}, "
                f"whose record cannot be read ({error}): run the same release here, or stop that member"
            ) from None
