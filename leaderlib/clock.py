"""The one clock behind every deadline. It never steps, and it counts the time that the machine was suspended."""

import sys
import time
from collections.abc import Callable
from functools import partial

from leaderlib.errors import Unavailable

if sys.platform == "linux":
    _CLOCK = time.CLOCK_BOOTTIME
else:
    _CLOCK = time.CLOCK_MONOTONIC  # counts suspend on macOS, unlike time.monotonic()

now: Callable[[], float] = partial(time.clock_gettime, _CLOCK)
"""Seconds since boot: the same in every process of one machine."""


def time_left(deadline: float) -> float:
    """The seconds until `deadline`, for use as a timeout. Raises Unavailable once there are none."""
    left = deadline - now()
    if left <= 0:
        raise Unavailable("the service did not answer in time")
    return left
