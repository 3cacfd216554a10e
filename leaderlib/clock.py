"""The one clock behind every deadline. It never steps, and it counts the time that the machine was suspended."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Self

from leaderlib.errors import Unavailable

if sys.platform == "linux":
    _CLOCK = time.CLOCK_BOOTTIME
else:
    _CLOCK = time.CLOCK_MONOTONIC  # counts suspend on macOS, unlike time.monotonic()

now: Callable[[], float] = partial(time.clock_gettime, _CLOCK)
"""Seconds since boot: the same in every process of one machine."""


class SlidingDeadline(float):
    """A deadline that moves on while the service is answering, so that slowness is not taken for an outage.

    It is `timeout` after the last request or reply, and never past `limit`. As a number it stays where it began, so
    code that does not call `note_progress` treats it as any other deadline.
    """

    __slots__ = ("at", "limit", "renewal", "timeout")
    at: float
    limit: float
    renewal: bool
    """Whether leases depend on the call, which may then keep the GIL for a few milliseconds."""
    timeout: float

    def __new__(cls, start: float, timeout: float, limit: float, renewal: bool = False) -> Self:
        self = float.__new__(cls, at := limit if start + timeout > limit else start + timeout)
        self.at, self.timeout, self.limit, self.renewal = at, timeout, limit, renewal
        return self


def note_progress(deadline: float) -> None:
    """A request has just left, or some of a reply has come."""
    if type(deadline) is SlidingDeadline:
        at = now() + deadline.timeout
        deadline.at = at if at < deadline.limit else deadline.limit


def seconds_left(deadline: float) -> float:
    """For use as a timeout: 0 once the deadline has passed."""
    left = (deadline.at if type(deadline) is SlidingDeadline else deadline) - now()
    return left if left > 0 else 0.0


def time_left(deadline: float) -> float:
    """Like `seconds_left`, but raises Unavailable once there are none."""
    if not (left := seconds_left(deadline)):
        raise Unavailable("the service did not answer in time")
    return left
