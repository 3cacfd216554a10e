"""Events and log lines. Hooks and log handlers are user code, so the core's own threads hand them to another."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from leaderlib.core.runtime import Flag, Runtime
from leaderlib.events import Event, call_quietly, log

Hook = Callable[[Event], object]


class Reporter:
    def __init__(self, runtime: Runtime, hooks: list[Hook]) -> None:
        self.hooks = hooks
        self._runtime = runtime

    def emit(self, event: Event) -> None:
        if not self._runtime.host.may_run_hooks():
            return self.emit_later(event)
        for hook in self.hooks:
            call_quietly(hook, event)
        return None

    def emit_later(self, event: Event) -> None:
        if self.hooks:
            self._runtime.reports.submit(partial(self.emit, event))

    def log_later(self, level: int, message: object) -> None:
        self._runtime.reports.submit(partial(log.log, level, "%s", message))

    def drain(self, timeout: float) -> None:
        """Wait until what has been handed over so far is done."""
        if self._runtime.reports.unfinished:
            self._runtime.reports.submit((done := Flag()).set)
            self._runtime.sleep(timeout, done)


class Throttle:
    """Lets a message through once a minute for as long as it repeats, and another one after a second."""

    _last = ("", -math.inf)

    def allows(self, message: str, now: float) -> bool:
        last_message, allowed_at = self._last
        if allowed := now > allowed_at + (60 if message == last_message else 1):
            self._last = message, now
        return allowed
