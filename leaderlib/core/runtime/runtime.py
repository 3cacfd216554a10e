"""The threads, timers and drivers of one coordinator in one process."""

from __future__ import annotations

from collections.abc import Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any

from leaderlib import forks
from leaderlib.core.runtime.drivers import FOREVER, BlockingDriver, Driver, Flag, run
from leaderlib.core.runtime.host import Host
from leaderlib.core.runtime.timers import Timers
from leaderlib.core.runtime.workers import Workers
from leaderlib.imports import ensure_imported

if TYPE_CHECKING:
    from leaderlib.core.runtime.loop import BackgroundLoop

REQUEST_THREADS = 8


def interruption() -> RuntimeError:
    return RuntimeError(
        "a signal handler or a finaliser has interrupted leaderlib on this thread, so this call could hang: "
        "set a flag there, and make the call from ordinary code"
    )


class Runtime:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.now = host.now
        self.requesting: set[object] = set()
        """The threads that are inside a call to the backend."""
        self._inherited = False
        self._background: BackgroundLoop | None = None
        self.mutex = host.mutex()
        """Guards all of the core's state. With several, a signal handler could take two in the wrong order."""
        self.watches_mutex = host.mutex()
        """The exception, since starting a watch may take a while. It is never held together with the other."""
        self.blocking: Driver = BlockingDriver(host)
        self.timers = Timers(host, self.mutex)
        self.requests = Workers(host, self.mutex, self.timers, "leaderlib-request", REQUEST_THREADS)
        self.callbacks = Workers(host, self.mutex, self.timers, "leaderlib-callback", FOREVER, user_code=True)
        self.reports = Workers(host, self.mutex, self.timers, "leaderlib-report", 1, user_code=True)

    @cached_property
    def on_loop(self) -> Driver:
        ensure_imported("leaderlib.core.runtime.loop")
        from leaderlib.core.runtime.loop import LoopDriver  # asyncio takes longer to import than all of leaderlib

        return LoopDriver(self.host, self.timers, self.requests, self.callbacks)

    def sleep(self, seconds: float, *flags: Flag) -> bool:
        """Block for `seconds` or until one of the flags is set. Says whether one is."""
        return run(self.blocking.sleep(seconds, *flags))

    def unique(self, size: int) -> str:
        """`size` random bytes in hexadecimal."""
        return self.host.random_bytes(size).hex()

    def random(self) -> float:
        """From 0 to 1."""
        return int.from_bytes(self.host.random_bytes(2)) / 2**16

    def spawn(self, steps: Coroutine[Any, Any, object]) -> None:
        """Run steps that use `on_loop` in the background."""
        from leaderlib.core.runtime.loop import BackgroundLoop

        with self.mutex:
            self._background = self._background or BackgroundLoop(self.host, self.mutex)
        self._background.start(steps)

    @property
    def has_spawned(self) -> bool:
        return bool(self._background and self._background.running)

    def wait_for_spawned(self, deadline: float) -> None:
        for done in self._background.running.copy() if self._background else ():
            self.sleep(deadline - self.now(), done)

    # A signal handler or a finaliser may call leaderlib on a thread that is in the middle of leaderlib's own code.

    def is_interrupted(self) -> bool:
        """Whether this thread holds something that it cannot let go of until the caller returns. It must not wait."""
        if self.mutex._is_owned() or self.watches_mutex._is_owned():  # type: ignore[attr-defined]
            return True
        return not self.host.may_wait() or (bool(self.requesting) and self.host.current_thread() in self.requesting)

    # Forks

    @property
    def inherited(self) -> bool:
        """True in a forked child, where its mutexes and sockets are not to be touched."""
        forks.check()
        return self._inherited

    def forked(self) -> None:
        self._inherited = True
