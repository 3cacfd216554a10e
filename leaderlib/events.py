"""What `Coordinator.on_event` reports."""

from __future__ import annotations

import logging
from collections.abc import Callable
from types import CoroutineType
from typing import Literal, NamedTuple, TypeVar

from leaderlib.interrupts import reraise_from_signal_handler

log = logging.getLogger("leaderlib")

T = TypeVar("T")
EventKind = Literal["acquired", "released", "lost", "skipped", "renewal_failed", "refused"]


class Event(NamedTuple):
    """Every lease has one `acquired`, then either one `released` or one `lost`."""

    kind: EventKind
    name: str | None
    """None for `renewal_failed` and `refused`, which concern the whole coordinator."""
    token: int | None
    duration: float
    """Seconds waited (`acquired`, `skipped`), held (`released`, `lost`) or spent on the attempt (`renewal_failed`)."""
    reason: str = ""


def call_quietly(callback: Callable[[T], object], argument: T) -> bool:
    """Call user code whose failure has no caller to go to. Says whether it returned."""
    try:
        if isinstance(result := callback(argument), CoroutineType):
            result.close()
            raise TypeError("it returned a coroutine, which nothing awaits: use asyncio.run_coroutine_threadsafe")
    except Exception as error:
        reraise_from_signal_handler(error)
        log.exception("the callback %r raised", callback)
        return False
    return True
