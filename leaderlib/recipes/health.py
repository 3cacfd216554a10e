"""An elector's `healthy` predicate. It is user code, so it runs on threads that nothing else depends on."""

from __future__ import annotations

from collections.abc import Callable

from leaderlib.clock import now
from leaderlib.core.drivers import Driver, Flag
from leaderlib.core.engine import Engine
from leaderlib.core.hold import Hold
from leaderlib.events import log


def _interval(engine: Engine) -> float:
    return min(engine.backend.ttl / 5, 1)


class Health:
    def __init__(self, name: str, predicate: Callable[[], object] | None) -> None:
        self._name = name
        self._predicate = predicate
        self._was_healthy = True

    def _check(self) -> bool:
        """A predicate that raises counts as false. Each spell of bad health is logged once."""
        cause = None
        try:
            healthy = self._predicate is None or bool(self._predicate())
        except Exception as error:
            healthy, cause = False, error
        if self._was_healthy and not healthy:
            log.warning("the elector for %r is not healthy, and stays out until it is", self._name, exc_info=cause)
        self._was_healthy = healthy
        return healthy

    async def wait(self, engine: Engine, driver: Driver, end: float, stop: Flag | None = None) -> bool:
        """Wait until healthy. False if `end` or `stop` comes first."""
        stop = stop or engine.closing
        while not stop.is_set:
            if self._predicate is None or await driver.call_user(self._check):
                return not stop.is_set
            if now() >= end:
                return False
            await driver.sleep(min(_interval(engine), end - now()), stop)
        engine.check_open()
        return False

    def monitor(self, hold: Hold) -> None:
        """Stop the hold, waiting or leading, as soon as the predicate is false or has hung for a TTL."""
        if self._predicate is None:
            return
        engine = hold.engine

        def step_down() -> None:
            hold.ask_to_stop()
            if hold.granted_at and not hold.in_block:  # no work will return and release it
                hold.lose("its elector is not healthy", quietly=True)

        def check() -> None:
            if hold.over:
                return
            hang = engine.alarms.set(now() + engine.backend.ttl, step_down)
            healthy = self._check()
            engine.alarms.cancel(hang)
            if healthy:
                self.monitor(hold)
            else:
                step_down()

        engine.alarms.set(now() + _interval(engine), lambda: engine.callbacks.submit(check))
