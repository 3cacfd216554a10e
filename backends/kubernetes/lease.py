"""What a Lease object says."""

from __future__ import annotations

import json
import math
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
    def duration(self) -> float:
        """A holder that gives none never lapses."""
        return float(self.raw["spec"].get("leaseDurationSeconds") or (math.inf if self.record else 0))

    @property
    def record(self) -> Record | None:
        """A Lease that names a holder is held, even if its annotations are not ours."""
        notes, identity = self.notes, self.raw["spec"].get("holderIdentity")
        if not (data := notes.get(CLAIM) or (identity and json.dumps({"identity": identity}))):
            return None
        # The version of a write is not known beforehand, so the write after the grant notes it down.
        token = notes.get(TOKEN, "")
        return Record(claim_id(data), int(token) if token.isdecimal() else self.version, data)

    def holds(self, claim: Claim) -> bool:
        return claim_id(self.notes.get(CLAIM, "")) == claim.id
