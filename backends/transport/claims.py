"""Which claims need protection from a service that ends their session early."""

from __future__ import annotations

from leaderlib.contract import Claim


def is_lease(claim: Claim) -> bool:
    """False for shared claims and for a queue's reservation, on which no exclusion rests."""
    return not claim.shared and not claim.key.startswith(("next/", "next-"))
