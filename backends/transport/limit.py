"""A bound on the calls that are under way, which Ctrl-C cannot leave one short."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from leaderlib.clock import seconds_left

from .failures import unreachable

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class ConcurrencyLimit:
    """A semaphore, a condition or a lock with a timeout stays taken if an interrupt lands just after `acquire`.

    Here a permit is a member of a set, so it can be given back without knowing whether it was taken.
    """

    def __init__(self, most: int, server: str) -> None:
        self._most, self._server = most, server
        self._calls: set[object] = set()
        self._waiting: set[object] = set()
        self._lock = threading.Lock()
        self._freed: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self, deadline: float, action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call `action` once fewer than `most` are running. Raises Unavailable if that is not so by the deadline."""
        call, calls = object(), self._calls
        try:
            calls.add(call)
            if len(calls) > self._most:
                self._wait(call, deadline)
            return action(*arguments)
        finally:
            calls.discard(call)
            if self._waiting:
                self._waiting.discard(call)
                if self._freed.qsize() < self._most:
                    self._freed.put(None)

    def _wait(self, call: object, deadline: float) -> None:
        self._waiting.add(call)
        while True:
            with self._lock:  # so that two who count each other do not both step back
                self._calls.add(call)
                if len(self._calls) <= self._most:
                    self._waiting.discard(call)
                    return
                self._calls.discard(call)
            try:
                self._freed.get(timeout=seconds_left(deadline))
            except queue.Empty:
                raise unreachable(self._server, TimeoutError()) from None


def pop(idle: list[T]) -> T | None:
    """Take one of the connections that threads share, if any is idle."""
    try:
        return idle.pop()
    except IndexError:
        return None
