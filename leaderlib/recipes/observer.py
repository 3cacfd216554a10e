"""Following what a key holds, as it changes."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Generic, TypeVar

from leaderlib.contract import Record
from leaderlib.core.drivers import FOREVER, THREAD, Bell, Driver, Flag, run
from leaderlib.core.engine import Engine
from leaderlib.errors import ConfigError

T = TypeVar("T")


@contextlib.contextmanager
def watching(engine: Engine, driver: Driver, keys: list[str], stop: Flag) -> Iterator[Bell]:
    """A bell that rings when one of the keys may have changed, or `stop` is set."""
    bell = driver.bell()
    try:
        stop.listen(bell.ring)
        for key in keys:
            engine.watches.add(key, bell)
        yield bell
    finally:
        stop.unlisten(bell.ring)
        for key in keys if not engine.inherited else ():
            engine.watches.remove(key, bell)


class Observer(Generic[T]):
    """Yields what `summarise` makes of the key's records, each time that differs. Ends when the coordinator closes."""

    def __init__(self, engine: Engine, key: str, summarise: Callable[[list[Record]], T]) -> None:
        engine.check_open()
        self._engine = engine
        self._key = key
        self._summarise = summarise
        self._last: list[T] = []
        self._pause = 0.0

    def follow(self) -> Iterator[T]:
        with watching(self._engine, THREAD, [self._key], self._engine.closing) as bell:
            while run(self._advance(THREAD, bell)):
                yield self._last[0]

    async def afollow(self) -> AsyncIterator[T]:
        driver = self._engine.loop_driver
        with watching(self._engine, driver, [self._key], self._engine.closing) as bell:
            while await self._advance(driver, bell):
                yield self._last[0]

    async def _advance(self, driver: Driver, bell: Bell) -> bool:
        engine = self._engine
        while True:
            await bell.wait(self._pause)
            try:
                engine.check_open()
                # Only the first look reports an outage; later ones ride it out.
                records = await engine.ask(
                    driver, engine.backend.read, self._key, until=FOREVER if self._last else None
                )
            except ConfigError:
                if engine.closing.is_set:
                    return False
                raise
            self._pause = engine.watches.until_next_look(*records)
            if (summary := [self._summarise(records)]) != self._last:
                self._last = summary
                return True
