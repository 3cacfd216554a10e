"""All that one coordinator has in one process: its backend, its session and its threads."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from leaderlib import forks, records
from leaderlib.clock import now
from leaderlib.contract import Backend, NotYet, SessionGone
from leaderlib.core import lifetime
from leaderlib.core.drivers import FOREVER, THREAD, Driver, Flag, run
from leaderlib.core.lines import Lines
from leaderlib.core.outages import ANSWERS, Outages
from leaderlib.core.retry import Stopped, retry
from leaderlib.core.session import Session, Stake
from leaderlib.core.watches import Watches
from leaderlib.core.witness import Witness
from leaderlib.core.workers import Alarms, Workers
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable
from leaderlib.events import Event, call_quietly, log

if TYPE_CHECKING:
    from leaderlib.core.loop import Background
    from leaderlib.core.queue import Place

T = TypeVar("T")

REQUEST_THREADS = 8
CLOSE_SECONDS = 1.0
"""How long closing waits for background work to stop, and then for the service."""


class SessionWatcher(Protocol):
    def opened(self, session: str) -> None: ...
    def closed(self, session: str) -> None: ...


class Engine:
    def __init__(
        self,
        backend: Backend,
        identity: str | None,
        connect_timeout: float,
        hooks: list[Callable[[Event], object]],
        guard: SessionWatcher | None,
    ) -> None:
        forks.check()
        self.backend = backend
        self.identity = identity or f"{os.uname().nodename}:{os.getpid()}"
        self.body = records.dump(identity=self.identity)
        """What a plain claim says."""
        self.connect_timeout = connect_timeout if backend.retry_outages else 0.0
        self.call_timeout = min(connect_timeout / 3, 5.0)
        """For one attempt: two silent endpoints leave time for a third."""
        self.hooks = hooks
        self.lock = threading.RLock()
        """Guards the state of sessions and holds. Never held across a request."""
        self.farewell = threading.RLock()
        """Held while a session is being closed."""
        self.requests = Workers("leaderlib-request", REQUEST_THREADS)
        self.callbacks = Workers("leaderlib-callback", FOREVER)
        self.reports = Workers("leaderlib-report", 1)
        self.alarms = Alarms()
        self.watches = Watches(backend, self._note_contention)
        self.lines = Lines()
        self.turns: dict[str, Place] = {}
        """The names for which this process has won and still has its place at the head of the queue."""
        self.closing = Flag()
        self.heir: Engine | None = None
        """What takes its place in a forked child."""
        self.idle_seconds = 300.0
        """A session that has had no claim for this long is closed, and its threads end."""
        self.session: Session | None = None
        self.sessions: set[Session] = set()
        self.outages = Outages(self._log_outage, self.emit_later)
        self.witness = Witness()
        """Guarded by `lock`."""
        self._guard = guard
        self._opening = threading.RLock()
        self._warned = ""
        self._background: Background | None = None
        self._closed = False
        self._afresh = partial(Engine, backend, identity, connect_timeout, hooks, guard)
        lifetime.engines.add(self)

    @property
    def inherited(self) -> bool:
        """True in a forked child, where this engine's locks and sockets are not to be touched."""
        forks.check()
        return self.heir is not None

    @cached_property
    def loop_driver(self) -> Driver:
        from leaderlib.core.loop import LoopDriver  # asyncio takes longer to import than all of leaderlib

        return LoopDriver(self.requests, self.callbacks)

    def spawn(self, steps: Coroutine[Any, Any, object]) -> Flag:
        """Run steps that use `loop_driver` in the background. The flag is set when they have ended."""
        from leaderlib.core.loop import Background

        with self.lock:
            self._background = self._background or Background()
        return self._background.start(steps)

    # Requests

    async def ask(
        self,
        driver: Driver,
        request: Callable[..., T],
        *arguments: object,
        until: float | None = None,
        stop: Flag | None = None,
    ) -> T:
        """Call `request(*arguments, deadline)`, again while it is Unavailable: by default for `connect_timeout`.

        After first contact, a refusal counts as Unavailable too.
        """
        started = now()
        if until is None:
            until = started + self.connect_timeout
        try:
            return await driver.call(self._attempt, request, arguments, started, until, True)
        except Unavailable as error:
            again = partial(driver.call, self._attempt, request, arguments, started, until, False)
            failure = error
        try:
            return await retry(driver, again, failure, until=until, stop=(self.closing, stop or self.closing))
        except Stopped:
            self.check_open()
            raise

    def _attempt(
        self, request: Callable[..., T], arguments: tuple[object, ...], started: float, until: float, first: bool
    ) -> T:
        forks.check()
        if self._closed:
            self.check_open()
        moment, outages = now(), self.outages
        deadline = moment + self.call_timeout
        # A task's request may have waited for a thread. That counts against it only if the service is away.
        if deadline > until and (not first or outages.failed_at > started):
            deadline = max(until, moment + 0.001)
        try:
            result = request(*arguments, deadline)
        except ANSWERS:
            outages.served = True
            raise
        except Exception as error:
            if self.closing.is_set and isinstance(error, LeaderlibError):
                raise
            failure = outages.failed(error, tireless=until == FOREVER)
            raise failure from failure.__cause__
        outages.reached_at = moment
        # Some services open a session for a login that may do nothing else.
        if not outages.served and request != self.live_session:
            outages.served = True
        outages.succeeded()
        return result

    def _log_outage(self, level: int, message: str) -> None:
        if not self.closing.is_set:
            self.reports.submit(partial(log.log, level, "%s", message))

    def check_open(self) -> None:
        if self.closing.is_set:
            raise ConfigError("this coordinator is closed: call leaderlib.connect again")

    # Sessions

    def live_session(self, deadline: float) -> Session:
        """The current session, or a new one in place of one that has ended."""
        try:  # around the acquire too, or an interrupt just after it would keep the lock for good
            if not self._opening.acquire(timeout=max(deadline - now(), 0)):
                raise Unavailable("the service did not open a session in time")
            self.check_open()
            if self.session and self.session.deadline.remaining(now()):
                return self.session
            sent = now()
            grant = self.backend.open(deadline)
            session = Session(self, grant, sent)
            if grant.warning and grant.warning != self._warned:
                self._warned = grant.warning
                log.warning("%s", grant.warning)
            lifetime.close_with_worker_process()
            if self._guard:
                self._guard.opened(session.id)
            with self.lock:
                self.sessions.add(session)
                session.start()
                self.session = session
            if self.closing.is_set:
                session.end("the coordinator was closed")
            if not session.deadline.remaining(now()):
                raise Unavailable(f"opening a session took {now() - sent:.1f} s, most of its TTL: ask for a longer one")
            return session
        finally:
            with contextlib.suppress(RuntimeError):  # this thread never had it
                self._opening.release()

    def _note_contention(self) -> None:
        if session := self.session:
            session.note_contention()

    async def share(
        self,
        driver: Driver,
        make: Callable[[Session], Stake],
        *,
        until: float | None = None,
        stop: Flag | None = None,
    ) -> Stake:
        """Place the shared claim that `make` describes. The caller abandons it in the end."""
        if until is None:
            until = now() + self.connect_timeout
        while True:
            session = self.session
            if not session or not session.deadline.remaining(now()):
                session = await self.ask(driver, self.live_session, until=until, stop=stop)
            stake = make(session)
            try:
                await self.ask(driver, session.claim, stake, None, until=until, stop=stop)
                if stake.token:
                    return stake
            except BaseException as error:
                if not isinstance(error, SessionGone | NotYet):
                    session.abandon(stake)
                    raise
            session.abandon(stake)
            await driver.sleep(0.05)

    def forget(self, session: Session) -> None:
        """A session has been closed, or left to expire."""
        if self._guard:
            self._guard.closed(session.id)
        with self.lock:
            last = self._closed and self.sessions == {session}
            self.sessions.discard(session)
        if last:
            self.backend.disconnect()

    # Events

    def emit(self, event: Event) -> None:
        for hook in self.hooks:
            call_quietly(hook, event)

    def emit_later(self, event: Event) -> None:
        """For the renewal path, where no user code may run."""
        if self.hooks:
            self.reports.submit(partial(self.emit, event))

    # The end

    def close(self) -> None:
        """Release what is not in use. A running block loses its lease, but keeps its name for the usual margin."""
        with self.lock:
            if self.closing.is_set:
                return
            self.closing.set()
        deadline = now() + CLOSE_SECONDS
        for done in self._background.running.copy() if self._background else ():
            run(THREAD.sleep(deadline - now(), done))
        self.watches.close()
        with self.lock:
            self._closed = True
            sessions = list(self.sessions)
        if not sessions:
            self.backend.disconnect()
        deadline = now() + min(CLOSE_SECONDS, self.call_timeout)
        if self.farewell.acquire(timeout=max(deadline - now(), 0)):
            try:
                for session in sessions:
                    self._close_session(session, deadline)
            finally:
                self.farewell.release()
        else:
            for session in sessions:
                session.end("the coordinator was closed", quietly=True)
        self.reports.drain(CLOSE_SECONDS)

    def _close_session(self, session: Session, deadline: float) -> None:
        for hold in session.holds():
            if not hold.in_block and hold.end():
                session.drop(hold.stake)
        session.end("the coordinator was closed", quietly=True)
        with contextlib.suppress(LeaderlibError):
            session.close(deadline)
        for stake in session.stakes.copy().values():
            if not stake.hold or not stake.hold.granted_at:
                session.drop(stake)
        self.flush(deadline)

    def flush(self, deadline: float) -> None:
        """Release now what would have been released in the background, for a process that is about to end."""
        for place in self.turns.copy().values():
            place.leave()
        for session in self.sessions.copy():
            for stake in session.orphans.copy().values():
                if now() < deadline:
                    session.release(stake, deadline=deadline)

    def disown(self) -> None:
        """In a forked child: every copied lease is invalid, and releasing one does nothing."""
        for session in self.sessions:
            session.deadline.lapse()
        self.heir = self._afresh()
        self.heir.outages.served = self.outages.served
        if self.closing.is_set:
            self.heir.closing.set()
        try:
            self.backend.forked()
        except Exception:  # it may still have the parent's sockets
            self.heir.closing.set()
            log.exception("a coordinator is closed in this forked child, since it could not start afresh")
