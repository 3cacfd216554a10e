"""Waiting in one hub for something from another."""

from __future__ import annotations

import queue
from _queue import SimpleQueue
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from leaderlib.hubs.hub import A_DAY, current
from leaderlib.hubs.patching import Job, patched_by

T = TypeVar("T")


class Queue:
    """Like `SimpleQueue`, between the greenlets of any threads. `get` blocks only the greenlet that calls it."""

    def __init__(self) -> None:
        self._items: deque[Any] = deque()
        self._waiters: deque[Job] = deque()

    def empty(self) -> bool:
        return not self._items

    def put(self, item: object) -> None:
        self._items.append(item)
        with suppress(IndexError):
            self._waiters.pop()()

    def get(self, timeout: float) -> Any:
        if (hub := current()).is_scheduling():
            raise RuntimeError("a signal handler or a finaliser runs in the hub, which cannot wait: spawn a greenlet")
        woken, in_time = hub.semaphore(0), True
        wake = partial(hub.spawn, woken.release)
        while True:
            try:
                self._waiters.append(wake)  # before looking, so that no item falls in a gap
                with suppress(IndexError):
                    return self._items.popleft()
                if not in_time:
                    raise queue.Empty
                in_time = woken.acquire(timeout=timeout)
            finally:
                with suppress(ValueError):
                    self._waiters.remove(wake)
            hub.stop_if_forked()


def new_queue() -> SimpleQueue[Any]:
    """For one reply from another thread, which may be native while the sockets are green."""
    return cast("SimpleQueue[Any]", Queue()) if patched_by() else SimpleQueue()


def call(spawn: Callable[[Job], None], function: Callable[[], T]) -> T:
    """Wait for `function`, which `spawn` runs elsewhere. It runs to its end even if this greenlet is killed."""
    outcomes = Queue()

    def job() -> None:
        try:
            outcomes.put((function(), None))
        except BaseException as error:
            outcomes.put((None, error))

    spawn(job)
    while True:
        with suppress(queue.Empty):
            result: T
            result, error = outcomes.get(A_DAY)
            break
    if error:
        raise error
    return result
