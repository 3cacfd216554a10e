"""Which claims need more protection than the rest."""

from __future__ import annotations

from collections.abc import Iterable

from leaderlib.contract import Claim


def is_lease(claim: Claim) -> bool:
    """False for shared claims and for a queue's reservation, on which no exclusion rests."""
    return not claim.shared and not claim.key.startswith(("next/", "next-"))


def need_own_connection(claims: Iterable[Claim]) -> bool:
    """Whether their renewals should keep a connection that no other call can occupy or close.

    Under strain a new one may take too long, or be impossible. A process that only waits is not worth the cost.
    """
    return any(claim.token and not claim.key.startswith(("queue", "next", "waits/")) for claim in claims)
