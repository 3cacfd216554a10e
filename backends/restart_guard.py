"""The option `restart_guard`: how long a store that may have lost data grants nothing, and so its longest lease."""

from __future__ import annotations

from leaderlib.contract import Finding

DEFAULT = 15.0
SHORTEST = 0.1
LONGEST = 86_400


def mismatch(guard: float, ttl: float, on_record: float) -> Finding | None:
    """What is wrong with this process's guard, given its TTL and the longest lease that others have on record."""
    longest = max(ttl, on_record)
    cure = f"shorten the TTL, or give every process ?restart_guard={longest:g} and wait that long after a loss of data"
    if on_record > guard:
        return Finding("restart guard", f"{guard:g} s here, but another process has leases of {on_record:g} s", cure)
    if ttl > guard:
        return Finding("restart guard", f"{guard:g} s, so a lease lasts as if the TTL were that", cure)
    return None


def warning(problem: Finding | None) -> str:
    return f"the restart guard is {problem.result}: {problem.cure}" if problem else ""
