"""Expiry for stores whose only clock is a wall clock, which may step. Pure: time comes in as arguments.

Such a store stamps each renewal with the next number of one counter. A process that saw the counter at N a TTL ago, on
its own monotonic clock, knows that a session whose stamp is still at most N has not been renewed since. So one number
dates every session, however many there are. The same reasoning says how long ago a store may have lost its data.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterable
from operator import itemgetter

from leaderlib.contract import Evidence, Silence, Survey

SURVEY_INTERVAL = 1 / 3
"""While anything waits. One interval to see a last renewal and one to act on it keep a failover within a second."""

_FORGET_AFTER = 30.0


class Witness:
    def __init__(self) -> None:
        self._generations: dict[str, _Generation] = {}

    def saw(self, surveys: Iterable[Survey], now: float) -> None:
        """`now` is after the answer arrived."""
        for survey in surveys:
            self._generations.setdefault(survey.generation, _Generation(now)).saw(survey, now)
        # Forgetting can only delay a takeover.
        self._generations = {
            name: generation
            for name, generation in self._generations.items()
            if now < generation.seen_at + _FORGET_AFTER
        }

    def evidence(self, now: float) -> dict[str, Evidence]:
        """`now` is before the request leaves."""
        return {name: generation.evidence(now) for name, generation in self._generations.items()}


class _Generation:
    def __init__(self, now: float) -> None:
        self.seen_at = now
        self._began_by = now
        self._ttls: Collection[float] = ()
        self._sightings: list[tuple[float, int]] = []
        """When each stamp was first seen. Both rise."""
        self._on_record = (now, 0)
        """The same for the stamp that others have witnessed before."""

    def saw(self, survey: Survey, now: float) -> None:
        self.seen_at = now
        self._began_by = min(self._began_by, now - survey.age)
        self._ttls = survey.ttls
        drawn_by, stamp = now - survey.silence.seconds, survey.silence.stamp
        if stamp != self._on_record[1] or drawn_by < self._on_record[0]:
            self._on_record = drawn_by, stamp
        if not self._sightings or survey.stamp > self._sightings[-1][1]:
            self._sightings.append((now, survey.stamp))
        del self._sightings[: max(self._count_by(now - max(survey.ttls, default=0)) - 1, 0)]

    def evidence(self, now: float) -> Evidence:
        expired = {ttl: self._sightings[count - 1][1] for ttl in self._ttls if (count := self._count_by(now - ttl))}
        drawn_by, stamp = self._on_record
        expired |= {ttl: max(stamp, expired.get(ttl, 0)) for ttl in self._ttls if stamp and drawn_by <= now - ttl}
        return Evidence(now - self._began_by, expired, Silence(stamp, now - drawn_by))

    def _count_by(self, moment: float) -> int:
        return bisect_right(self._sightings, moment, key=itemgetter(0))
