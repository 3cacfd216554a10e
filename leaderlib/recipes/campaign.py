"""A loop that goes on until it is stopped: an elector's, a scheduled job's, or a group member's."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

from leaderlib.core.engine import Engine
from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import FOREVER, Driver, Flag, Stopped
from leaderlib.errors import ConfigError
from leaderlib.imports import ensure_imported

T = TypeVar("T")

_inside: ContextVar[tuple[Campaign, ...]] = ContextVar("leaderlib.inside", default=())


class Campaign(Flag):
    """As a flag, it is set when the loop should end: by `stop`, by a signal, or by closing the coordinator."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        engine.service.check_open()
        self.engine = engine
        self._done = Flag()
        self._thread: object = None

    @property
    def running(self) -> bool:
        return not self._done.is_set and not self.engine.runtime.inherited

    async def conduct(self, steps: Callable[[], Awaitable[T]]) -> T | None:
        """The result of the steps, or None if they were stopped in a wait."""
        ensure_imported("leaderlib.core.runtime.signals")
        from leaderlib.core.runtime.signals import draining

        host, closing = self.engine.runtime.host, self.engine.service.closing
        self._thread = host.current_thread()
        token = _inside.set((*_inside.get(), self))
        try:
            closing.listen(self.set)
            with draining(host, self, self.engine.flush), contextlib.suppress(Stopped):
                return await steps()
        except ConfigError:
            if not closing.is_set:
                raise
        finally:
            self.set()
            closing.unlisten(self.set)
            _inside.reset(token)
            self._done.set()
        return None

    def spawn(self, steps: Coroutine[Any, Any, object]) -> None:
        """Run what `conduct` returned in the background."""
        try:
            self.engine.runtime.spawn(steps)
        except (RuntimeError, OSError):  # no thread or descriptor: it never began
            steps.close()
            self._done.set()
            raise

    def leasing(self, name: str, key: str) -> contextlib.AbstractContextManager[ManagedLease]:
        return self.engine.leasing(name, key, self)

    def waits_for_caller(self, driver: Driver) -> bool:
        """Whether the loop may have to wait for the caller, who therefore must not wait for the loop."""
        runtime = self.engine.runtime
        blocks_it = driver.blocks and (self._thread is runtime.host.current_thread() or runtime.is_interrupted())
        return blocks_it or self in _inside.get()

    async def stop(self, driver: Driver) -> None:
        if self.running:
            self.set()
            if not self.waits_for_caller(driver):
                await driver.sleep(FOREVER, self._done)
