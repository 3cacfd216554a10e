"""How the same steps run on a thread or on an event loop.

Whatever waits is written once, as a coroutine that takes a driver. Under the blocking driver nothing that it awaits
ever suspends: the call blocks instead, and `run` takes the coroutine to its end with no event loop. See `loop.py` for
the other driver.
"""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from queue import Empty
from typing import Any, TypeVar, TypeVarTuple

from leaderlib.core.runtime.host import Host

T = TypeVar("T")
Args = TypeVarTuple("Args")
Listener = Callable[[], object]

FOREVER = math.inf
_LONGEST_WAIT = 86_400.0

acting_for: ContextVar[tuple[object, object]] = ContextVar("leaderlib.acting_for", default=(None, None))
"""A thread, and the task that is waiting for it to return."""


class Stopped(Exception):
    """A wait was called off by a request to stop."""


class Flag:
    """Set once, from any thread or from a signal handler. Its listeners run there, so they must be quick."""

    __slots__ = ("_listeners", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._listeners: dict[Listener, None] = {}

    def set(self) -> None:
        self.is_set = True
        if self._listeners:
            for listener in self._listeners.copy():
                listener()

    def listen(self, listener: Listener) -> None:
        self._listeners[listener] = None
        if self.is_set:
            listener()

    def unlisten(self, listener: Listener) -> None:
        self._listeners.pop(listener, None)

    async def wait_for_stop(self, driver: Driver, timeout: float) -> bool:
        return await driver.sleep(timeout, self)


class Wakeup(ABC):
    """Wakes one waiter. If it is not waiting, its next wait returns at once."""

    @abstractmethod
    def wake(self) -> None:
        """Safe from any thread and from a signal handler."""

    @abstractmethod
    async def wait(self, timeout: float) -> bool:
        """Whether it was woken."""


class Driver(ABC):
    blocks: bool
    _host: Host

    @abstractmethod
    def wakeup(self) -> Wakeup: ...

    @abstractmethod
    async def call(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        """Call something of ours that blocks briefly. It runs to its end even if the caller is cancelled."""

    @abstractmethod
    async def call_user(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        """Call the user's code, which may block for ever."""

    def owner(self, thread: object) -> Any:
        """Whose steps these are: a task's if one is running here or waiting for this thread, or else the thread's."""
        asyncio: Any = sys.modules.get("asyncio")  # which another thread may be halfway through importing
        loop = asyncio._get_running_loop() if hasattr(asyncio, "current_task") else None
        if loop and (task := asyncio.current_task(loop)):
            return task
        helper, task = acting_for.get()
        return task if helper is thread else thread

    async def sleep(self, seconds: float, *flags: Flag) -> bool:
        """Wait for `seconds` or for one of the flags. Says whether a flag is set."""
        now, wakeup = self._host.now, self.wakeup()
        end = now() + seconds
        try:
            for flag in flags:
                flag.listen(wakeup.wake)
            while not await wakeup.wait(end - now()):
                if now() >= end:
                    return False
            return True
        finally:
            for flag in flags:
                flag.unlisten(wakeup.wake)


class _BlockingWakeup(Wakeup):
    def __init__(self, host: Host) -> None:
        self._queue = host.queue()

    def wake(self) -> None:
        if self._queue.empty():
            self._queue.put(None)

    async def wait(self, timeout: float) -> bool:
        try:
            self._queue.get(timeout=min(max(timeout, 0), _LONGEST_WAIT))
        except Empty:
            return False
        return True


class BlockingDriver(Driver):
    blocks = True

    def __init__(self, host: Host) -> None:
        self._host = host

    def wakeup(self) -> Wakeup:
        return _BlockingWakeup(self._host)

    async def call(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        result: T = self._host.call(function, *arguments)
        return result

    async def call_user(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        return function(*arguments)


def run(steps: Coroutine[Any, Any, T]) -> T:
    """The result of steps that were given the blocking driver."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("steps that run on a thread must not suspend")
