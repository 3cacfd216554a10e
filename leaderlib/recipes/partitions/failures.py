"""Which partitions this member's `lead` is failing on. The controller reads that in the member's report."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from functools import partial

from leaderlib.core.runtime import Runtime
from leaderlib.core.runtime.loop import post
from leaderlib.recipes.partitions.planner import FAILURES_TO_MOVE

SHORTEST_WAIT = 5.0
LONGEST_WAIT = 600.0


def _bounded(seconds: float) -> float:
    return min(max(seconds, SHORTEST_WAIT), LONGEST_WAIT)


class Failures:
    """A failure is forgotten when a later call has outlasted it, or a while after the partition has left.

    Only a try can show that a member is well again. Each try interrupts partitions that another was leading well, so
    the wait for it is as long as the trouble has lasted so far. For the member's event loop only.
    """

    def __init__(self, runtime: Runtime, changed: Callable[[], None]) -> None:
        self.counts: dict[int, int] = {}
        """For a partition, how many calls have raised in a row, up to FAILURES_TO_MOVE."""
        self.error = ""
        """The type of the last exception. Its text may hold a secret, and stays in the log."""
        self._runtime = runtime
        self._changed = changed
        self._began_at: dict[int, float] = {}
        self._lasted: dict[int, float] = {}
        self._timers: dict[int, int] = {}
        self._first_at = self._last_at = -math.inf

    def began(self, number: int) -> None:
        """`lead` is being called."""
        self._began_at[number] = self._runtime.now()
        if number in self.counts:
            self._forget_after(number, _bounded(2 * self._lasted[number]))

    def failed(self, number: int, error: Exception) -> None:
        self._cancel_timer(number)
        if self._runtime.now() > self._last_at + 2 * LONGEST_WAIT:
            self._first_at = self._runtime.now()
        self._last_at = self._runtime.now()
        self._lasted[number] = self._runtime.now() - self._began_at.get(number, self._runtime.now())
        if (count := self.counts.get(number, 0)) < FAILURES_TO_MOVE:
            self.counts[number], self.error = count + 1, type(error).__name__
            self._changed()

    def left(self, number: int) -> None:
        """This member no longer leads the partition."""
        if number in self.counts:
            self._forget_after(number, _bounded(self._last_at - self._first_at))

    def close(self) -> None:
        for number in list(self._timers):
            self._cancel_timer(number)

    def _forget_after(self, number: int, seconds: float) -> None:
        self._cancel_timer(number)

        def forget() -> None:
            if self._timers.get(number) == timer:  # else it was cancelled on its way to the loop
                del self.counts[number], self._lasted[number], self._timers[number]
                self._changed()

        on_loop = partial(post, asyncio.get_running_loop(), forget)
        timer = self._timers[number] = self._runtime.timers.call_at(self._runtime.now() + seconds, on_loop)

    def _cancel_timer(self, number: int) -> None:
        if timer := self._timers.pop(number, None):
            self._runtime.timers.cancel(timer)
