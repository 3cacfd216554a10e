"""What a Lease object says, and when this process may take it to have lapsed."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple, Self

from leaderlib.clock import now
from leaderlib.contract import Claim, Record, claim_id
from leaderlib.errors import ConfigError

NAMESPACE, KEY, SESSION = "leaderlib/namespace", "leaderlib/key", "leaderlib/session"
CLAIM, TOKEN, VALUE, WRITE = "leaderlib/claim", "leaderlib/token", "leaderlib/value", "leaderlib/write"


class Lease(NamedTuple):
    """One version of a Lease object."""

    name: str
    version: int
    raw: Any

    @classmethod
    def parse(cls, raw: Any) -> Self:
        version = raw["metadata"]["resourceVersion"]
        if not version.isdecimal() or int(version) >= 2**63:
            raise ConfigError("this API server's resource versions cannot serve as tokens: use another backend")
        return cls(raw["metadata"]["name"], int(version), raw)

    @property
    def notes(self) -> dict[str, str]:
        return dict(self.raw["metadata"].get("annotations", {}))

    @property
    def duration(self) -> int:
        return int(self.raw["spec"].get("leaseDurationSeconds", 0))

    @property
    def record(self) -> Record | None:
        # The version of a write is not known beforehand, so the write after the grant notes it down.
        notes = self.notes
        data = notes.get(CLAIM)
        return Record(claim_id(data), int(notes.get(TOKEN, self.version)), data) if data else None

    def holds(self, claim: Claim) -> bool:
        return claim_id(self.notes.get(CLAIM, "")) == claim.id


class Sightings:
    """For how long this process has seen each Lease unchanged: the only ground for taking one over."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: dict[str, tuple[int, float]] = {}
        self._room = 1000

    def lapses_in(self, lease: Lease) -> float:
        """Counts as a sighting."""
        with self._lock:
            version, lapses = self._seen.get(lease.name, (0, 0.0))
            if lease.version != version:
                lapses = now() + lease.duration
                self._seen[lease.name] = lease.version, lapses
            if len(self._seen) > self._room:  # forgetting can only delay a takeover
                self._seen = {name: seen for name, seen in self._seen.items() if seen[1] > now() - lease.duration}
                self._room = 1000 + 2 * len(self._seen)
        return lapses - now()

    def forget(self, lease: Lease) -> None:
        with self._lock:
            self._seen.pop(lease.name, None)
