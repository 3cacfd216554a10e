"""The thread that keeps a session alive, and closes it in the end. It does nothing else, so that nothing delays it.

Busy threads still can: it then waits for the GIL after each sleep and each round trip, and longer for each other
thread that wants it. So once it has woken late, it renews without a pause, and keeps the monitor from competing.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

from leaderlib.clock import SlidingDeadline
from leaderlib.contract import SessionGone
from leaderlib.core.reporter import Reporter
from leaderlib.core.runtime import FOREVER, Flag, Runtime, Stopped, run
from leaderlib.core.service import Service
from leaderlib.core.session.session import Session
from leaderlib.errors import LeaderlibError, Unavailable
from leaderlib.events import Event, log

IDLE_SECONDS = 300.0
"""A session that has had no claim for this long is closed, and its threads end."""
_LONGEST_QUIET = 60.0
"""Even a starved holder looks for a revocation this often."""


class Renewal:
    def __init__(self, runtime: Runtime, service: Service, reporter: Reporter, session: Session) -> None:
        self._runtime = runtime
        self._service = service
        self._reporter = reporter
        self._session = session
        self._round_trip = runtime.now() - session.used_at
        self._late = max(session.deadline.ttl / 50, 0.2)
        self._starved_until = 0.0

    def needs_quiet(self) -> bool:
        return self._runtime.now() < self._starved_until and bool(self._session.leases)

    def request_deadline(self, *, renewal: bool = False) -> float:
        """For one attempt. A service that was slow last time may be silent for longer, or no renewal would succeed."""
        deadline = self._session.deadline
        timeout = max(deadline.attempt_timeout, min(3 * self._round_trip, deadline.ttl / 4))
        return SlidingDeadline(start := self._runtime.now(), timeout, start + deadline.ttl, renewal)

    def keep_alive(self, on_renewed: Callable[[], None]) -> None:
        """Returns once the session has ended."""
        session, deadline, now = self._session, self._session.deadline, self._runtime.now
        due, monitored_at = deadline.renew_at, now()
        try:
            while not self._sleep_until(due):
                session.end_if_idle(IDLE_SECONDS)
                if session.ended.is_set:
                    break
                due = now() + self._late
                self._persist(self._renew, deadline.valid_until, session.ended, deadline.longest_backoff)
                if now() > self._starved_until:
                    self._sleep_until(now() + 0.001)  # the long sleep may end just as the GIL comes free
                due = min(due, deadline.renew_at) if now() < self._starved_until else deadline.renew_at
                if not self.needs_quiet() or now() > monitored_at + _LONGEST_QUIET:
                    monitored_at = now()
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
            service.close(self._session.id, service.deadline())

        self._runtime.sleep(FOREVER, self._session.drained)
        try:
            self._persist(close, FOREVER, service.closing, 0.5)
        except (LeaderlibError, Stopped) as error:
            self._reporter.log_later(logging.DEBUG, f"a session was left to expire: {error!r}")

    def _sleep_until(self, moment: float) -> bool:
        """Says whether the session has ended."""
        seconds = moment - self._runtime.now()
        ended = self._runtime.sleep(seconds, self._session.ended)
        if seconds > 0 and (woke := self._runtime.now()) > moment + self._late:
            self._starved_until = woke + self._session.deadline.ttl / 3
        return ended

    def _renew(self) -> None:
        sent = self._runtime.now()
        if not self._session.deadline.remaining(sent):
            raise Unavailable("this process was paused, or the service did not answer in time")
        try:
            self._session.renew(self.request_deadline(renewal=True))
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
