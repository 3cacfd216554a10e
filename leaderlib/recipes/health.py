"""An elector's `healthy` predicate. It is user code and may hang, so it runs on a thread that nothing depends on."""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Callable
from functools import partial

from leaderlib.checks import finished
from leaderlib.core.engine import Engine
from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import Driver, Flag
from leaderlib.events import log


def _interval(engine: Engine) -> float:
    return min(engine.service.ttl / 5, 1)


class _Check(Flag):
    """One call of the predicate. As a flag, it is set when that has returned."""

    healthy = False

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        self.hung_at = engine.runtime.now() + engine.service.ttl


class Health:
    def __init__(self, name: str, predicate: Callable[[], object] | None) -> None:
        self._name = name
        self._predicate = predicate
        self._was_healthy = True
        self._latest: _Check | None = None

    async def wait(self, engine: Engine, driver: Driver, end: float, stop: Flag) -> bool:
        """Wait until healthy. False if `end` or `stop` comes first. With no time at all, one check is waited for."""
        now, closing = engine.runtime.now, engine.service.closing
        give_up_at = max(end, now() + 1) if end > now() else now() + engine.service.ttl
        while not stop.is_set and not closing.is_set:
            if self._predicate is None:
                return True
            check = self._check(engine)
            await driver.sleep(min(give_up_at, check.hung_at) - now(), check, stop, closing)
            if check.healthy:
                return not stop.is_set
            self._has_hung(check)
            if now() >= end:
                break
            await driver.sleep(min(_interval(engine), end - now()), stop, closing)
        engine.service.check_open()
        return False

    def monitor(self, engine: Engine, lease: ManagedLease) -> None:
        """Stop the lease, waiting or leading, as soon as the predicate is false or has hung for a TTL."""
        if self._predicate is None:
            return
        runtime = engine.runtime

        def judge(check: _Check | None) -> None:
            if lease.status.released_at or lease.status.loss:
                return
            if check and (not check.healthy if check.is_set else self._has_hung(check)):
                step_down()
            else:
                runtime.timers.call_at(runtime.now() + _interval(engine), partial(judge, start()))

        def start() -> _Check:
            check = self._check(engine)
            check.listen(lambda: None if check.healthy else step_down())
            return check

        def step_down() -> None:
            lease.ask_to_stop()
            if lease.status.granted_at and not lease.scoped:  # no work will return and release it
                lease.lose("its elector is not healthy", quietly=True)

        runtime.timers.call_at(runtime.now() + _interval(engine), partial(judge, None))

    def _has_hung(self, check: _Check) -> bool:
        if (hung := not check.is_set and check.engine.runtime.now() >= check.hung_at) and self._was_healthy:
            self._was_healthy = False
            text = f"the elector for {self._name!r} stays out, since healthy() has not returned for a TTL"
            check.engine.reporter.log_later(logging.WARNING, text)
        return hung

    def _check(self, engine: Engine) -> _Check:
        """The call that is under way, or else a new one. So a predicate that hangs costs one thread."""
        check = self._latest
        if not check or check.is_set or check.engine is not engine:
            check = self._latest = _Check(engine)
            engine.runtime.callbacks.submit(partial(contextvars.copy_context().run, self._call, check))
        return check

    def _call(self, check: _Check) -> None:
        cause = None
        try:
            check.healthy = bool(self._predicate and finished(self._predicate()))
        except Exception as error:
            cause = error
        finally:
            if self._was_healthy and not check.healthy:  # each spell of bad health is logged once
                log.warning("the elector for %r is not healthy, and stays out until it is", self._name, exc_info=cause)
            self._was_healthy = check.healthy
            check.set()
