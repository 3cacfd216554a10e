"""The thread that keeps a session alive, and closes it in the end. It does nothing else, so that nothing delays it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

from leaderlib.contract import SessionGone
from leaderlib.core.reporter import Reporter
from leaderlib.core.runtime import FOREVER, Flag, Runtime, Stopped, run
from leaderlib.core.service import Service
from leaderlib.core.session.session import Session
from leaderlib.errors import LeaderlibError, Unavailable
from leaderlib.events import Event, log

IDLE_SECONDS = 300.0
"""A session that has had no claim for this long is closed, and its threads end."""


class Renewal:
    def __init__(self, runtime: Runtime, service: Service, reporter: Reporter, session: Session) -> None:
        self._runtime = runtime
        self._service = service
        self._reporter = reporter
        self._session = session
        self._round_trip = runtime.now() - session.used_at

    def timeout(self) -> float:
        """For one attempt. On a slow connection, the usual one would fail every renewal."""
        deadline = self._session.deadline
        return max(deadline.attempt_timeout, min(3 * self._round_trip, deadline.ttl / 4))

    def keep_alive(self, on_renewed: Callable[[], None]) -> None:
        """Returns once the session has ended."""
        session, deadline = self._session, self._session.deadline
        try:
            while not self._runtime.sleep(deadline.renew_at - self._runtime.now(), session.ended):
                session.end_if_idle(IDLE_SECONDS)
                if not session.ended.is_set:
                    self._persist(self._renew, deadline.valid_until, session.ended, deadline.longest_backoff)
                    on_renewed()
        except Stopped:
            pass
        except SessionGone:
            session.end("the service ended its session")
        except LeaderlibError as error:
            session.end(f"it could not be renewed: {error}")
        except BaseException as error:
            session.end(f"its renewal met an unexpected error: {error!r}")
            log.exception("unexpected error while renewing")

    def close_when_drained(self) -> None:
        """Left alone, the session would outlast its TTL.

        A client library may go on pinging, a service that restarts gives it a new TTL, and Consul adds its lock-delay.
        """
        service = self._service

        def close() -> None:
            service.close(self._session.id, self._runtime.now() + service.call_timeout)

        self._runtime.sleep(FOREVER, self._session.drained)
        try:
            self._persist(close, FOREVER, service.closing, 0.5)
        except (LeaderlibError, Stopped) as error:
            self._reporter.log_later(logging.DEBUG, f"a session was left to expire: {error!r}")

    def _renew(self) -> None:
        sent = self._runtime.now()
        if not self._session.deadline.remaining(sent):
            raise Unavailable("this process was paused, or the service did not answer in time")
        try:
            self._session.renew(self.timeout())
        except (LeaderlibError, SessionGone) as error:
            self._reporter.emit_later(Event("renewal_failed", None, None, self._runtime.now() - sent, str(error)))
            raise
        self._round_trip = self._runtime.now() - sent

    def _persist(self, attempt: Callable[[], None], until: float, stop: Flag, longest_backoff: float) -> None:
        driver = self._runtime.blocking
        try:
            attempt()
        except Unavailable as error:
            run(self._service.retry(driver, partial(driver.call, attempt), error, until, (stop,), longest_backoff))
