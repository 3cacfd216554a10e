"""Getting a name. Uncontended, that is one claim; whatever else may happen is in `Contest`."""

from __future__ import annotations

from threading import get_ident
from typing import NamedTuple

from leaderlib.core.contest import Contest
from leaderlib.core.drivers import FOREVER, Driver
from leaderlib.core.hold import Hold


class Terms(NamedTuple):
    """How a name is asked for."""

    timeout: float = FOREVER
    max_hold: float | None = None
    body: str | None = None
    """The record's JSON, if it says more than the identity."""
    priority: int | None = None
    """Electors have one. They do not line up inside the process, where a lower one could stand in the way."""
    tireless: bool = False
    """Ride out an outage even before any holder has been seen."""


async def acquire(hold: Hold, driver: Driver, terms: Terms) -> None:
    """Return once `hold` is granted. The caller abandons it on any exception.

    Raises Busy, Unavailable, ConfigError or Deadlock, or Stopped if the hold is asked to stop.
    """
    hold.thread, hold.task = get_ident(), driver.task()
    contest = Contest(hold, driver, terms)
    first = terms.priority is not None or hold.engine.lines.enter(hold)
    if not (first and await contest.claim_as_newcomer()):
        await contest.wait(first)
