"""Following what a key holds, as it changes."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Generic, TypeVar

from leaderlib.contract import Record
from leaderlib.core.engine import Engine
from leaderlib.core.runtime import FOREVER, Driver, Flag, Wakeup, run
from leaderlib.errors import ConfigError

T = TypeVar("T")


@contextlib.contextmanager
def watching(engine: Engine, driver: Driver, keys: list[str], stop: Flag) -> Iterator[Wakeup]:
    """A wakeup that is woken when one of the keys may have changed, or `stop` is set."""
    wakeup = driver.wakeup()
    try:
        stop.listen(wakeup.wake)
        for key in keys:
            engine.watches.add(key, wakeup)
        yield wakeup
    finally:
        stop.unlisten(wakeup.wake)
        for key in keys if not engine.runtime.inherited else ():
            engine.watches.remove(key, wakeup)


class Observer(Generic[T]):
    """Yields what `summarise` makes of the key's records, each time that differs. Ends when the coordinator closes."""

    def __init__(self, provider: Callable[[], Engine], key: str, summarise: Callable[[list[Record]], T]) -> None:
        self._provider = provider  # which keeps the coordinator from being closed as dropped
        self._engine = provider()
        self._engine.service.check_open()
        self._key = key
        self._summarise = summarise
        self._last: list[T] = []
        self._pause = 0.0

    def follow(self) -> Iterator[T]:
        driver = self._engine.runtime.blocking
        with watching(self._engine, driver, [self._key], self._engine.service.closing) as wakeup:
            while run(self._advance(driver, wakeup)):
                yield self._last[0]

    async def afollow(self) -> AsyncIterator[T]:
        driver = self._engine.runtime.on_loop
        with watching(self._engine, driver, [self._key], self._engine.service.closing) as wakeup:
            while await self._advance(driver, wakeup):
                yield self._last[0]

    async def _advance(self, driver: Driver, wakeup: Wakeup) -> bool:
        engine = self._engine
        while True:
            await wakeup.wait(self._pause)
            try:
                engine.service.check_open()
                # Only the first look reports an outage; later ones ride it out.
                records = await engine.service.ask(
                    driver, engine.service.read, self._key, until=FOREVER if self._last else None
                )
            except ConfigError:
                if engine.service.closing.is_set:
                    return False
                raise
            self._pause = engine.watches.until_next_look(*records)
            if (summary := [self._summarise(records)]) != self._last:
                self._last = summary
                return True
