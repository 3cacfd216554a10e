"""What a Lease object says."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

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
