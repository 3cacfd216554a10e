"""All that the core takes from its process. The simulator replaces this one class, and runs the rest as it is."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from leaderlib import clock, hubs

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")


class _ThreadLocal(threading.local):
    def __init__(self) -> None:
        self.identity = object()


_thread = _ThreadLocal()


class Host:
    def __init__(self) -> None:
        self.now: Callable[[], float] = clock.now
        """The monotonic clock behind every deadline."""

    def wall_clock(self) -> datetime:
        return datetime.now(UTC)

    def random_bytes(self, count: int) -> bytes:
        """Not from `random`, whose state a program may seed and a fork copies."""
        return os.urandom(count)

    def mutex(self) -> threading.RLock:
        """Nothing waits or makes a request while it holds one."""
        return hubs.native_mutex()

    def queue(self) -> SimpleQueue[Any]:
        """The one thing that threads block on. Its `put` is safe in a signal handler, unlike `Event.set`."""
        return SimpleQueue()

    def start_thread(self, target: Callable[[], object], name: str, *, user_code: bool = False) -> None:
        """A thread that does not keep the program from ending. Raises RuntimeError if none can be started."""
        hubs.start_native_thread(target, name)

    def start_loop_thread(self, target: Callable[[], object]) -> None:
        self.start_thread(target, "leaderlib-loop")

    call: Any = staticmethod(operator.call)
    """Call something of ours that makes requests, and wait for it."""

    current_thread: Any = staticmethod(partial(getattr, _thread, "identity"))
    """An object for the calling thread. Unlike a thread's id, it is never used again for another."""

    def may_wait(self) -> bool:
        return True

    def may_run_hooks(self) -> bool:
        return True

    def receives_signals(self) -> bool:
        return threading.current_thread() is threading.main_thread()

    def new_event_loop(self) -> AbstractEventLoop:
        import asyncio

        return asyncio.new_event_loop()

    def share(self, client: T) -> T:
        """`client` in a form that every thread may call."""
        return client
