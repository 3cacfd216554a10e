"""Asking a holder to let go. Deleting its record would free the name while its lease still looked valid.

A revocation is a shared claim of the asker, so it cannot outlive the asker. Its id names the one grant that it is
aimed at. Every session that has a lease reads the ids after each renewal.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal

from leaderlib.core.session.session import Dependent

KEY = "requests/all"


def id_prefix(kind: Literal["evict", "yield"], target: str) -> str:
    return f"{kind}-{target}-"


def obey(ids: Iterable[str], leases: Mapping[str, Dependent]) -> None:
    for id in ids:
        kind, _, rest = id.partition("-")
        if lease := leases.get(rest.rpartition("-")[0]):
            if kind == "evict":
                lease.lose("it was evicted")
            elif kind == "yield":
                lease.ask_to_stop()
