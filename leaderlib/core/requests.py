"""Asking a holder to let go. Deleting its record would free the name while its lease still looked valid.

A request is a shared claim of the asker, so it cannot outlive the asker. Its id names the one grant that it is
aimed at. Every session that has a lease reads the ids after each renewal.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from leaderlib.core.session import Stake

KEY = "requests/all"


def new_id(kind: Literal["evict", "yield"], target: str) -> str:
    return f"{kind}-{target}-{os.urandom(4).hex()}"


def obey(ids: Iterable[str], stakes: Mapping[str, Stake]) -> None:
    for id in ids:
        kind, _, rest = id.partition("-")
        if (stake := stakes.get(rest.rpartition("-")[0])) and (hold := stake.hold) and hold.granted_at:
            if kind == "evict":
                hold.lose("it was evicted")
            elif kind == "yield":
                hold.ask_to_stop()
