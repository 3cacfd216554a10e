"""A loop that goes on until it is stopped: an elector's, a scheduled job's, or a partition member's."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from threading import get_ident
from typing import TypeVar

from leaderlib.core.drivers import FOREVER, THREAD, Driver, Flag
from leaderlib.core.engine import Engine
from leaderlib.core.hold import Hold, holding
from leaderlib.core.retry import Stopped
from leaderlib.errors import ConfigError

T = TypeVar("T")

_inside: ContextVar[tuple[Campaign, ...]] = ContextVar("leaderlib.inside", default=())


class Campaign(Flag):
    """As a flag, it is set when the loop should end: by `stop`, by a signal, or by closing the coordinator."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        engine.check_open()
        self.engine = engine
        self._done = Flag()
        self._thread = 0

    @property
    def running(self) -> bool:
        return not self._done.is_set and not self.engine.inherited

    async def conduct(self, steps: Callable[[], Awaitable[T]]) -> T | None:
        """The result of the steps, or None if they were stopped in a wait."""
        from leaderlib.core.signals import draining

        self._thread = get_ident()
        token = _inside.set((*_inside.get(), self))
        try:
            self.engine.closing.listen(self.set)
            with draining(self.engine, self), contextlib.suppress(Stopped):
                return await steps()
        except ConfigError:
            if not self.engine.closing.is_set:
                raise
        finally:
            self.set()
            self.engine.closing.unlisten(self.set)
            _inside.reset(token)
            self._done.set()
        return None

    def hold(self, name: str, key: str) -> contextlib.AbstractContextManager[Hold]:
        return holding(self.engine, name, key, self)

    def is_caller(self, driver: Driver) -> bool:
        """Whether the loop has to wait for the caller, who therefore must not wait for the loop."""
        return self in _inside.get() or (driver is THREAD and self._thread == get_ident())

    async def stop(self, driver: Driver) -> None:
        if self.running:
            self.set()
            if not self.is_caller(driver):
                await driver.sleep(FOREVER, self._done)
