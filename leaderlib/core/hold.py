"""The life of one lease, from the wish for a name to the release of its claim."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal

from leaderlib import forks
from leaderlib.clock import now
from leaderlib.core.drivers import FOREVER, Bell, Driver, Flag
from leaderlib.errors import LeaseLost
from leaderlib.events import Event, log

if TYPE_CHECKING:
    from leaderlib.core.engine import Engine
    from leaderlib.core.session import Stake


class Hold(Flag):
    """The core's side of a `Lease`. As a flag, it is set once the holder should stop, or stop waiting."""

    __slots__ = (
        "_alarm",
        "_on_lost",
        "_valid_until",
        "asked",
        "bell",
        "engine",
        "freed",
        "granted_at",
        "in_block",
        "key",
        "lost",
        "name",
        "over",
        "pinned",
        "stake",
        "started_at",
        "task",
        "thread",
    )

    stake: Stake

    def __init__(self, engine: Engine, name: str, key: str, *, in_block: bool = True) -> None:
        self.is_set = False
        self._listeners = {}
        self.engine = engine
        self.name = name
        self.key = key
        self.in_block = in_block
        """Whether we will be told when its work has ended. If not, closing the coordinator releases it."""
        self.pinned = False
        """Keeps the name after a loss until it is released, for a holder that is sure to end its work in time."""
        self.started_at = now()
        self.granted_at = 0.0
        self.over = False
        self.freed = 0.0
        """When its release began."""
        self.asked = False
        self.lost: str | None = None
        self.bell: Bell | None = None
        self.thread = 0
        self.task: object = None
        self._valid_until = FOREVER
        self._alarm = 0
        self._on_lost: tuple[Callable[[], object], ...] = ()

    def grant(self, max_hold: float | None) -> bool:
        """Turn a claim that has won into a lease, unless its session ended while the answer was on its way."""
        engine, session = self.engine, self.stake.owner
        with engine.lock:
            moment = now()
            if self.lost or not session.deadline.remaining(moment):
                self.lost = None
                return False
            self.granted_at = moment
            if max_hold is not None:
                self._valid_until = moment + max_hold
                self._alarm = engine.alarms.set(self._valid_until, self._lose_if_due)
        if engine.hooks:
            self._report("acquired", moment - self.started_at)
        return True

    def remaining(self) -> float:
        if self.over:
            return 0.0
        forks.check()
        moment = now()
        left = self.stake.owner.deadline.remaining(moment)
        return left if moment + left <= self._valid_until else max(self._valid_until - moment, 0.0)

    def check(self) -> None:
        if not self.remaining():
            self._lose_if_due()
            raise self.error()

    def error(self) -> LeaseLost:
        cause = f"was lost: {self.lost}" if self.lost else "has been released"
        return LeaseLost(f"the lease on {self.name!r} (token {self.stake.token}) {cause}")

    def ask_to_stop(self) -> None:
        self.asked = True
        self.set()

    async def wait_for_stop(self, driver: Driver, timeout: float) -> bool:
        end = now() + timeout
        # Bounded by the validity, so that it needs no other thread to be on time.
        while (left := self.remaining()) and not await driver.sleep(min(left, end - now()), self):
            if now() >= end:
                return self.is_set or not self.remaining()
        return True

    # Loss

    def on_lost(self, listener: Callable[[], object]) -> None:
        """`listener` must be quick. It is called once: now, if the lease is already lost."""
        if not self.loss() and not self.engine.inherited:
            with self.engine.lock:
                if not self.lost:
                    self._on_lost += (listener,)
                    return
        if self.lost:
            listener()

    def loss(self) -> str | None:
        """Why it is lost, if it is, without waiting for another thread to notice."""
        self._lose_if_due()
        return self.lost

    def lose(self, reason: str, *, quietly: bool = False) -> None:
        engine = self.engine
        with engine.lock:
            if self.over:
                return
            self.lost = reason
            if not self.granted_at:
                return
            self.over = True
            listeners, self._on_lost = self._on_lost, ()
            engine.alarms.cancel(self._alarm)
            if not self.pinned:
                # The block may still be running, so it gets what is left of the margin; a hung one gets no more.
                deadline = self.stake.owner.deadline
                invalid_at = min(now(), deadline.valid_until, self._valid_until)
                self._alarm = engine.alarms.set(invalid_at + deadline.time_to_free, self.abandon)
        level = logging.INFO if quietly else logging.WARNING
        # Log handlers are user code too.
        engine.reports.submit(partial(log.log, level, "%s", self.error()))
        if self._is_reported():
            engine.emit_later(Event("lost", self.name, self.stake.token, now() - self.granted_at, reason))
        self.set()
        for listener in listeners:
            listener()

    def _lose_if_due(self) -> None:
        if self.over or self.remaining():
            return
        if self.engine.inherited:
            self.lost, self.over = "it belongs to the process that this one was forked from", True
        elif now() >= self._valid_until:
            self.lose("it was held for longer than max_hold")
        else:
            self.lose(self.stake.owner.ended or "it could not be renewed in time")

    # Release

    def end(self) -> bool:
        """Make the lease invalid. Says whether `free` is now up to the caller."""
        engine = self.engine
        if self.granted_at and not self.remaining():
            self._lose_if_due()
        if engine.inherited:
            return False
        with engine.lock:
            if self.freed:
                return False
            released = self.granted_at and not self.over
            self.over, self.freed = True, now()
            self._on_lost = ()
            if self._alarm:
                engine.alarms.cancel(self._alarm)
        self.set()
        if released and engine.hooks:
            self._report("released", self.freed - self.granted_at)
        return True

    def free(self) -> None:
        """Release the claim, and let the next in this process have its turn. Blocks for a round trip."""
        try:
            stake: Stake | None = getattr(self, "stake", None)
            if stake and stake.owner.drop(stake):
                stake.owner.release(stake, self.freed)
        finally:
            self.engine.lines.leave(self)

    async def release(self, driver: Driver) -> None:
        try:
            if self.end():
                await driver.call(self.free)
        except BaseException:  # an interrupt must not leave it half released
            self.end()
            self.engine.requests.submit(self.free)
            raise

    def abandon(self) -> None:
        """Release without waiting."""
        if self.end():
            stake: Stake | None = getattr(self, "stake", None)
            if stake and stake.token:
                self.engine.requests.submit(self.free)
            else:
                if stake:
                    stake.owner.abandon(stake)
                self.engine.lines.leave(self)

    def _is_reported(self) -> bool:
        return bool(self.engine.hooks) and not self.stake.shared

    def _report(self, kind: Literal["acquired", "released"], duration: float) -> None:
        if self._is_reported():
            self.engine.emit(Event(kind, self.name, self.stake.token, duration))


@contextlib.contextmanager
def holding(engine: Engine, name: str, key: str, stop: Flag) -> Iterator[Hold]:
    """A hold that is asked to stop when `stop` is set, and is abandoned afterwards."""
    hold = Hold(engine, name, key)
    try:
        stop.listen(hold.ask_to_stop)
        yield hold
    finally:
        stop.unlisten(hold.ask_to_stop)
        hold.abandon()
