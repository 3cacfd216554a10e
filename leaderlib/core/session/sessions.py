"""A coordinator's sessions: the current one, and any that have ended but are not closed yet."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Protocol

from leaderlib.contract import NotYet, SessionGone
from leaderlib.core.reporter import Reporter
from leaderlib.core.runtime import Driver, Flag, Runtime, Stopped, interruption, lifetime
from leaderlib.core.service import Service
from leaderlib.core.session.ledger import OwnClaim
from leaderlib.core.session.monitor import Monitor
from leaderlib.core.session.renewal import Renewal
from leaderlib.core.session.session import Session
from leaderlib.core.session.witness import Witness
from leaderlib.errors import Unavailable

CLOSED = "the coordinator was closed"


class SessionWatcher(Protocol):
    def opened(self, session: str) -> None: ...
    def closed(self, session: str) -> None: ...


class Sessions:
    def __init__(
        self,
        runtime: Runtime,
        service: Service,
        reporter: Reporter,
        guard: SessionWatcher | None,
        is_watching: Callable[[], bool],
    ) -> None:
        self.current: Session | None = None
        self._all: dict[str, Session] = {}
        self._runtime = runtime
        self._service = service
        self._reporter = reporter
        self._guard = guard
        self._is_watching = is_watching
        self._witness = Witness()
        self._opening = Flag()
        """Set unless a thread is opening a session."""
        self._opening.set()
        self._opener: object = None
        self._warned = ""
        self._closed = False

    def all(self) -> list[Session]:
        return list(self._all.values())

    def live(self) -> Session | None:
        session = self.current
        return session if session and session.deadline.remaining(self._runtime.now()) else None

    def open(self, deadline: float) -> Session:
        """The live session, or else a new one. One thread at a time asks the service."""
        mine = Flag()
        try:
            while True:
                with self._runtime.mutex:
                    if (other := self._opening).is_set:
                        self._opening, self._opener = mine, self._runtime.host.current_thread()
                        break
                if self._opener is self._runtime.host.current_thread():
                    raise interruption()
                if not self._runtime.sleep(deadline - self._runtime.now(), other):
                    raise Unavailable("the service did not open a session in time")
            self._service.check_open()
            return self.live() or self._open(deadline)
        finally:
            mine.set()

    def _open(self, deadline: float) -> Session:
        runtime, sent = self._runtime, self._runtime.now()
        grant = self._service.open(deadline)
        session = Session(runtime, self._service, grant, sent)
        if grant.warning and grant.warning != self._warned:
            self._warned = grant.warning
            self._reporter.log_later(logging.WARNING, grant.warning)
        lifetime.close_with_worker_process()
        renewal = Renewal(runtime, self._service, self._reporter, session)
        monitor = Monitor(runtime, self._service, session, self._witness, self._is_watching)
        try:
            self._all[session.id] = session
            if self._guard:
                self._guard.opened(session.id)
            runtime.host.start_thread(
                partial(monitor.run, renewal.request_deadline, renewal.needs_quiet), "leaderlib-monitor"
            )
            session.end_at_deadline()
            runtime.host.start_thread(partial(self._tend, session, renewal, monitor), "leaderlib-renewal")
        except BaseException as error:  # it has no claim, so it may as well expire
            session.end("it could not be started")
            self._forget(session)
            if isinstance(error, RuntimeError):
                raise Unavailable(f"a session needs threads, and {error}") from error
            raise
        self.current = session
        if self._service.closing.is_set:
            session.end(CLOSED)
        elif not session.deadline.remaining(runtime.now()):
            took = runtime.now() - sent
            raise Unavailable(f"opening a session took {took:.1f} s, most of its TTL: ask for a longer one")
        return session

    def _tend(self, session: Session, renewal: Renewal, monitor: Monitor) -> None:
        try:
            renewal.keep_alive(monitor.renewed)
            renewal.close_when_drained()
        finally:
            self._forget(session)

    def _forget(self, session: Session) -> None:
        if self._guard:
            self._guard.closed(session.id)
        self._all.pop(session.id, None)
        if self._closed and not self._all:
            self._service.disconnect()
        session.closed.set()

    # Claims of any session

    async def share(
        self, driver: Driver, key: str, body: str, id: str = "", *, until: float | None = None, stop: Flag | None = None
    ) -> OwnClaim:
        """Make a shared claim, whose id starts with `id`. The caller abandons it in the end."""
        if until is None:
            until = self._runtime.now() + self._service.connect_timeout
        while True:
            session = self.live() or await self._service.ask(driver, self.open, until=until, stop=stop)
            claim = session.new_claim(key, body, id and id + self._runtime.unique(4), shared=True)
            try:
                await self._service.ask(driver, session.send, claim, None, until=until, stop=stop)
                if claim.token:
                    return claim
            except BaseException as error:
                if not isinstance(error, SessionGone | NotYet):
                    session.abandon(claim)
                    raise
            session.abandon(claim)
            if await driver.sleep(0.05, stop or Flag()):
                raise Stopped

    def stands(self, claim: OwnClaim | None) -> bool:
        """As far as this process knows."""
        session = self.live()
        return bool(claim and session and claim.session == session.id and not claim.dropped_at and not claim.gone)

    def abandon(self, *claims: OwnClaim | None) -> None:
        """Drop the claims, and release them in the background in this order."""
        pairs = [(session, claim) for claim in claims if claim and (session := self._all.get(claim.session))]
        orphans = [(session, claim) for session, claim in pairs if session.drop(claim)]

        def release() -> None:
            for session, claim in orphans:
                session.release(claim, claim.dropped_at)

        if orphans:
            self._runtime.requests.submit(release)

    def orphan(self, id: str) -> OwnClaim | None:
        return next((claim for session in self.all() if (claim := session.ledger.orphans.get(id))), None)

    def note_contention(self) -> None:
        if session := self.current:
            session.note_contention()

    # The end

    def flush(self, deadline: float) -> None:
        """Release now what would have been released in the background, for a process that is about to end."""
        for session in self.all():
            for claim in session.ledger.orphans.copy().values():
                if self._runtime.now() < deadline:
                    session.release(claim, deadline=deadline)

    def close(self, deadline: float) -> None:
        """A block that is still running loses its lease, but keeps its name for the usual margin."""
        self._closed = True
        if not (sessions := self.all()):
            self._service.disconnect()
        for session in sessions:
            for lease in session.leases.copy().values():
                lease.drop_unless_in_use()
            session.end(CLOSED, quietly=True)
            for claim in session.ledger.wanted.copy().values():
                if claim.id not in session.leases:
                    session.drop(claim)
        for session in sessions:
            if session.drained.is_set:
                self._runtime.sleep(deadline - self._runtime.now(), session.closed)
        self.flush(deadline)
