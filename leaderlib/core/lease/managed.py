"""Runs a lease's state machine: ties it to a claim and a session, sets its timers, and reports what happens."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, Literal

from leaderlib import forks
from leaderlib.core.lease.state import HELD, LeaseState
from leaderlib.core.reporter import Reporter
from leaderlib.core.runtime import Driver, Flag, Runtime
from leaderlib.core.session import OwnClaim, Session
from leaderlib.core.session.session import NOT_RENEWED
from leaderlib.errors import LeaseLost
from leaderlib.events import Event


class ManagedLease(Flag):
    """The core's side of a `Lease`. As a flag, it is set once its holder should stop, or stop waiting.

    Any thread may call it, and `mutex` guards its state.
    """

    session: Session
    claim: OwnClaim
    """With `session`, it is there from the first try to get the name."""

    def __init__(
        self, runtime: Runtime, reporter: Reporter, on_freed: Callable[[Any], None], name: str, key: str, scoped: bool
    ) -> None:
        self.is_set = False
        self._listeners = {}
        self.runtime = runtime
        self.name = name
        self.key = key
        self.scoped = scoped
        """Whether it is for a block, so that we are told when its work has ended."""
        self.status = LeaseState()
        self.requested_at = runtime.now()
        self.owner: Any = None
        """The task, or else the thread, that asked for it."""
        self.thread: object = None
        """The thread that has to run for it to be released, if that is known."""
        self.in_block = self._has_claim = self._pinned = False
        self._timer = 0
        self._on_lost: tuple[Callable[[], object], ...] = ()
        self._reporter = reporter
        self._on_freed = on_freed

    # The grant

    def requested_by(self, driver: Driver) -> None:
        self.thread = self.runtime.host.current_thread()
        self.owner = driver.owner(self.thread)

    def claim_in(self, session: Session, body: str, shared: bool) -> OwnClaim:
        """The claim to send. One id serves every try in a session, so that one whose reply was lost is recognised."""
        if self._has_claim:
            if self.session is session and not self.claim.dropped_at:
                return self.claim
            self.session.abandon(self.claim)
        self.session, self.claim, self._has_claim = session, session.new_claim(self.key, body, "", shared), True
        return self.claim

    def withdraw_unanswered(self) -> None:
        if self._has_claim and self.claim.unanswered:
            self.session.abandon(self.claim)

    def grant(self) -> bool:
        """Turn a claim that has won into a lease. If that is too late, the claim is abandoned."""
        with self.runtime.mutex:
            granted = self.session.attach(self.claim, self) and self.status.grant(self.runtime.now())
        if not granted:
            self.session.abandon(self.claim)
        elif self._reporter.hooks:
            self._report("acquired", self.status.granted_at - self.requested_at)
        return granted

    def entered(self) -> None:
        self.in_block = True

    def left(self) -> None:
        self.thread, self.in_block = self.runtime.host.current_thread() if not self.status.released_at else None, False

    def limit(self, max_hold: float) -> None:
        """Have it lost that long from now."""
        with self.runtime.mutex:
            if self.remaining():
                self.status.limit(self.runtime.now() + max_hold)
                self._set_timer(self.status.expires_at, self.loss)

    def pin(self) -> None:
        """Keep the name after a loss until it is released, for a holder that is sure to end its work in time."""
        self._pinned = True

    # While it is held

    def remaining(self) -> float:
        if self.status.state is not HELD:
            return 0.0
        forks.check()
        moment = self.runtime.now()
        return self.status.remaining(self.session.deadline.remaining(moment), moment)

    def check(self) -> None:
        if not self.remaining():
            raise self.error()

    def error(self) -> LeaseLost:
        cause = f"was lost: {loss}" if (loss := self.loss()) else "has been released"
        return LeaseLost(f"the lease on {self.name!r} (token {self.claim.token}) {cause}")

    def ask_to_stop(self) -> None:
        self.status.ask_to_stop()
        self.set()

    async def wait_for_stop(self, driver: Driver, timeout: float) -> bool:
        now = self.runtime.now
        end = now() + timeout
        # Bounded by the validity, so that it needs no other thread to be on time.
        while (left := self.remaining()) and not await driver.sleep(min(left, end - now()), self):
            if now() >= end:
                return self.is_set or not self.remaining()
        return True

    # Loss

    def loss(self) -> str | None:
        """Why it is lost, if it is, without waiting for another thread to notice."""
        if self.status.state is HELD and not self.remaining():
            if self.runtime.inherited:
                self.status.lose("it belongs to the process that this one was forked from")
            elif self.runtime.now() >= self.status.expires_at:
                self.lose("it was held for longer than max_hold")
            else:
                self.lose(self.session.end_reason or NOT_RENEWED)
        return self.status.loss

    def on_lost(self, listener: Callable[[], object]) -> None:
        """`listener` must be quick. It is called once: now, if the lease is already lost."""
        if not self.loss() and not self.runtime.inherited:
            with self.runtime.mutex:
                if not self.status.loss:
                    self._on_lost += (listener,)
                    return
        if self.status.loss:
            listener()

    def lose(self, reason: str, *, quietly: bool = False) -> None:
        status, deadline, moment = self.status, self.session.deadline, self.runtime.now()
        with self.runtime.mutex:
            if not status.lose(reason):
                return
            listeners, self._on_lost = self._on_lost, ()
            if not self._pinned:
                # The block may still be running, so it gets what is left of the margin; a hung one gets no more.
                invalid_at = min(moment, deadline.valid_until, status.expires_at)
                self._set_timer(invalid_at + deadline.time_to_free, self.abandon)
        self._reporter.log_later(logging.INFO if quietly else logging.WARNING, self.error())
        if not self.claim.shared:
            self._reporter.emit_later(Event("lost", self.name, self.claim.token, moment - status.granted_at, reason))
        self.set()
        for listener in listeners:
            listener()

    # Release

    async def release(self, driver: Driver) -> None:
        """Returns once the service has answered, or has had its time to."""
        if driver.blocks and self.runtime.is_interrupted():
            return self.abandon()
        try:
            if self._end(self.runtime.host.current_thread() if driver.blocks else None):
                await driver.call(self._free)
        except BaseException:  # an interrupt must not leave it half released
            self._end(None)
            self.thread = None
            self.runtime.requests.submit(self._free)
            raise

    def abandon(self) -> None:
        """Release without waiting."""
        if not self._end(None):
            return
        if self.status.granted_at:
            self.runtime.requests.submit(self._free)
            return
        if self._has_claim:
            self.session.abandon(self.claim)
        self._on_freed(self)

    def drop_unless_in_use(self) -> None:
        """When the coordinator closes. Its session is about to free the name."""
        if not self.scoped and self._end(None):
            self.session.drop(self.claim)

    def _end(self, freeing_thread: object) -> bool:
        """Make the lease invalid. Says whether `_free` is now up to the caller."""
        runtime, status = self.runtime, self.status
        if not self.remaining():
            self.loss()
            if runtime.inherited:
                return False
        with runtime.mutex:
            was_valid = status.state is HELD
            if not status.release(runtime.now()):
                return False
            self.thread, self.in_block, self._on_lost = freeing_thread, False, ()
            if self._timer:
                runtime.timers.cancel(self._timer)
        self.set()
        if was_valid and self._reporter.hooks:
            self._report("released", status.released_at - status.granted_at)
        return True

    def _free(self) -> None:
        """Blocks for a round trip."""
        try:
            # An orphan already, if an interrupt has cut an earlier call short.
            if self._has_claim and (self.session.drop(self.claim) or self.claim.id in self.session.ledger.orphans):
                self.session.release(self.claim, self.status.released_at)
        finally:
            self._on_freed(self)

    def _set_timer(self, when: float, job: Callable[[], object]) -> None:
        self.runtime.timers.cancel(self._timer)
        self._timer = self.runtime.timers.call_at(when, job)

    def _report(self, kind: Literal["acquired", "released"], duration: float) -> None:
        if not self.claim.shared:
            self._reporter.emit(Event(kind, self.name, self.claim.token, duration))
