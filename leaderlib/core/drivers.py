"""How the same steps run on a thread or on an event loop.

Whatever waits is written once, as a coroutine that takes a driver. Under `THREAD` nothing it awaits ever suspends:
the call blocks instead, and `run` takes the coroutine to its end with no event loop. See `loop.py` for the other.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, TypeVarTuple

from leaderlib.clock import now

T = TypeVar("T")
Args = TypeVarTuple("Args")
Listener = Callable[[], object]

LONGEST_WAIT = 86_400.0


class Flag:
    """Set once, from any thread or from a signal handler. Its listeners must be quick and must take no lock."""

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


class Bell(ABC):
    """Wakes one waiter. A ring is kept until the next wait."""

    @abstractmethod
    def ring(self) -> None:
        """Safe from any thread and from a signal handler."""

    @abstractmethod
    async def wait(self, timeout: float) -> bool:
        """Whether it rang."""


class Driver(ABC):
    @abstractmethod
    def bell(self) -> Bell: ...

    @abstractmethod
    async def call(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        """Call something of ours that blocks briefly. It runs to its end even if the caller is cancelled."""

    @abstractmethod
    async def call_user(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        """Call the user's code, which may block for ever."""

    @abstractmethod
    def task(self) -> object:
        """The asyncio task that is running these steps, if one is."""

    async def sleep(self, seconds: float, *flags: Flag) -> bool:
        """Wait for `seconds` or for one of the flags. Says whether a flag is set."""
        end = now() + seconds
        bell = self.bell()
        try:
            for flag in flags:
                flag.listen(bell.ring)
            while not await bell.wait(end - now()):
                if now() >= end:
                    return False
            return True
        finally:
            for flag in flags:
                flag.unlisten(bell.ring)


class _ThreadBell(Bell):
    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()  # its put is reentrant, unlike Event.set

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    async def wait(self, timeout: float) -> bool:
        try:
            self._rings.get(timeout=min(max(timeout, 0), LONGEST_WAIT))
        except Empty:
            return False
        return True


class _ThreadDriver(Driver):
    def bell(self) -> Bell:
        return _ThreadBell()

    async def call(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        return function(*arguments)

    call_user = call

    def task(self) -> None:
        return None


THREAD: Driver = _ThreadDriver()
FOREVER = math.inf


def run(steps: Coroutine[Any, Any, T]) -> T:
    """The result of steps that were given the `THREAD` driver."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("steps that run on a thread must not suspend")
