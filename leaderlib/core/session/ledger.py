"""Which of a session's claims may stand at the service. Pure: no reply means unknown, and time is an argument."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from leaderlib.contract import Claim

IN_FLIGHT_SECONDS = 1200.0
"""How long after we gave up on it a request may still land: longer than TCP goes on retransmitting."""


class OwnClaim(Claim):
    """A claim of this process, and what it knows of its fate. Only the ledger writes these."""

    __slots__ = ("dropped_at", "gone", "unanswered")

    def __init__(self, session: str, key: str, id: str, data: str, shared: bool) -> None:
        self.session, self.key, self.id, self.data, self.shared, self.token = session, key, id, data, shared, 0
        self.unanswered = 0
        """Requests to create it that may yet land."""
        self.dropped_at = 0.0
        self.gone = False
        """A renewal found it missing after it was granted."""


class Audit(NamedTuple):
    """The ledger as a renewal leaves. Only what was granted, or settled, by then can be judged by its answer."""

    claims: list[OwnClaim]
    granted: list[OwnClaim]
    orphans: list[OwnClaim]
    settled: set[str]


class Ledger:
    def __init__(self) -> None:
        self.wanted: dict[str, OwnClaim] = {}
        """The claims that somebody here wants. Each is entered before it is sent."""
        self.orphans: dict[str, OwnClaim] = {}
        """The claims that nobody wants, but that may stand. Renewals would keep them alive for ever."""

    def sending(self, claim: OwnClaim) -> None:
        self.wanted[claim.id] = claim
        claim.unanswered += 1

    def answered(self, claim: OwnClaim, token: int) -> bool:
        """`token` is 0 unless it won. Says whether it was dropped meanwhile, and so needs a release."""
        claim.token = token or claim.token
        claim.unanswered -= 1
        if claim.dropped_at:
            self.orphans[claim.id] = claim
        return bool(claim.dropped_at)

    def drop(self, claim: OwnClaim, now: float) -> bool:
        """Stop wanting the claim. Says whether it is now up to the caller to release it."""
        if claim.dropped_at:
            return False
        if may_stand := bool(claim.token or claim.unanswered):
            self.orphans[claim.id] = claim
        self.wanted.pop(claim.id, None)
        claim.dropped_at = now
        return may_stand

    def released(self, claim: OwnClaim) -> None:
        """Only for a release that left after every request to create the claim had been answered."""
        self.orphans.pop(claim.id, None)

    def audit(self, now: float) -> Audit:
        wanted, orphans = list(self.wanted.values()), list(self.orphans.values())
        settled = {each.id for each in orphans if not each.unanswered or now > each.dropped_at + IN_FLIGHT_SECONDS}
        return Audit(wanted + orphans, [each for each in wanted if each.token], orphans, settled)

    def reconcile(self, audit: Audit, standing: Collection[str]) -> tuple[list[OwnClaim], list[OwnClaim]]:
        """Given the ids that the renewal found: the granted claims that are gone, and the orphans to release."""
        gone = [claim for claim in audit.granted if claim.id not in standing]
        for claim in gone:
            claim.gone = True
        for id in audit.settled.difference(standing):
            self.orphans.pop(id, None)
        return gone, [claim for claim in audit.orphans if claim.id in standing]
