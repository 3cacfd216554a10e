"""One session at the service: it carries every claim of a coordinator, and renews them together."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from leaderlib.clock import now
from leaderlib.contract import Claim, Grant, NotYet, Record, SessionGone
from leaderlib.core import requests
from leaderlib.core.deadline import Deadline
from leaderlib.core.drivers import FOREVER, THREAD, Flag, run
from leaderlib.core.outages import ANSWERS
from leaderlib.core.retry import Stopped, retry
from leaderlib.core.witness import SURVEY_INTERVAL
from leaderlib.errors import LeaderlibError, Unavailable
from leaderlib.events import Event, log

if TYPE_CHECKING:
    from leaderlib.core.engine import Engine
    from leaderlib.core.hold import Hold

T = TypeVar("T")

IN_FLIGHT_SECONDS = 1200.0
"""How long after we gave up on it a request may still land: longer than TCP goes on retransmitting."""
CONTENDING_SECONDS = 2.0
"""How long after a lost claim its caller counts as waiting, since it may be polling."""


class Stake(Claim):
    """A claim, and what this process knows of its fate."""

    __slots__ = ("dropped_at", "hold", "owner", "unanswered")

    def __init__(self, owner: Session, key: str, id: str, data: str, shared: bool, hold: Hold | None) -> None:
        self.session = owner.id
        self.key = key
        self.id = id
        self.data = data
        self.shared = shared
        self.token = 0
        self.owner = owner
        self.hold = hold
        self.unanswered = 0
        """Requests to create it that may yet land."""
        self.dropped_at = 0.0


class Session:
    def __init__(self, engine: Engine, grant: Grant, sent: float) -> None:
        self.id = grant.session
        self.ttl = grant.ttl
        self.deadline = Deadline(min(grant.ttl, grant.recovery), sent, lagging=grant.lagging)
        self.stakes: dict[str, Stake] = {}
        """The claims that somebody here wants. Each is entered before it is sent."""
        self.orphans: dict[str, Stake] = {}
        """The claims that nobody wants, but that may stand. Renewals would keep them alive for ever."""
        self.ended: str | None = None
        """Why it takes no more claims."""
        self._engine = engine
        self._backend = engine.backend
        self._prefix = os.urandom(10).hex()
        self._numbers = itertools.count()
        self._used_at = sent
        self._round_trip = now() - sent
        self._contending_until = 0.0
        self._has_register = True
        """Until a survey finds none."""
        self._bell = THREAD.bell()
        self._stop = Flag()
        self._stop.listen(self._bell.ring)
        self._drained = Flag()
        self._closed = False
        self._alarm = 0

    def start(self) -> None:
        # Now, and not in the thread's first retry: a child that is forked during an import inherits its lock.
        import tenacity  # noqa: F401

        self._watch_deadline()
        threading.Thread(target=self._keep, name="leaderlib-session", daemon=True).start()

    # Claims

    def new_id(self) -> str:
        return f"{self._prefix}{next(self._numbers):x}"

    def stake(self, key: str, id: str, body: str, *, shared: bool = False, hold: Hold | None = None) -> Stake:
        """A claim that is not sent yet. `body` is its JSON, less the id."""
        return Stake(self, key, id, f'{{"id":"{id}",{body[1:]}', shared, hold)

    def claim(self, stake: Stake, unless: str | None, deadline: float) -> Record | None:
        """Send the claim. Raises as `Backend.claim` does."""
        with self._engine.lock:
            if self.ended or stake.dropped_at:
                raise SessionGone
            self.stakes[stake.id] = stake
            stake.unanswered += 1
        try:
            record = self._backend.claim(stake, unless, deadline)
        except SessionGone:
            self.end("the service ended its session")
            raise
        except NotYet:
            self.note_contention()
            self._answered(stake)
            raise
        if record and record.id == stake.id:
            stake.token = record.token
        else:
            self.note_contention()
        self._answered(stake)
        return record

    def _answered(self, stake: Stake) -> None:
        with self._engine.lock:
            stake.unanswered -= 1
            if stake.dropped_at:  # its task was cancelled meanwhile
                self.orphans[stake.id] = stake
                self._engine.requests.submit(partial(self.release, stake, now()))

    def drop(self, stake: Stake) -> bool:
        """Stop wanting the claim. Says whether it may stand, and so needs `release`."""
        with self._engine.lock:
            if stake.dropped_at:
                return False
            if may_stand := bool(stake.token or stake.unanswered):
                self.orphans[stake.id] = stake
            self.stakes.pop(stake.id, None)
            stake.dropped_at = self._used_at = now()
            stake.hold = None
        if self.ended and not may_stand:
            self._note_if_drained()
        return may_stand

    def abandon(self, stake: Stake) -> None:
        """Drop the claim and release it in the background."""
        if self.drop(stake):
            self._engine.requests.submit(partial(self.release, stake, now()))

    def release(self, stake: Stake, asked_at: float = FOREVER, *, deadline: float | None = None) -> None:
        """Release an orphan. If the service is away, the first renewal that gets through does it again."""
        engine, settled = self._engine, not stake.unanswered
        # Releases that queued for a thread must not each wait out the outage that the first of them met.
        if not self._closed and engine.outages.failed_at < asked_at:
            deadline = deadline or now() + engine.call_timeout
            try:
                try:
                    self._backend.release(stake, deadline)
                except Exception:  # a connection that was reset, or one endpoint that is down
                    self._call(self._backend.release, stake, deadline)
            except (LeaderlibError, SessionGone) as error:
                log.debug("a release failed: %s", error)
            else:
                if settled:
                    self.orphans.pop(stake.id, None)
        if self.ended:
            self._note_if_drained()

    def holds(self) -> list[Hold]:
        return [hold for stake in self.stakes.copy().values() if (hold := stake.hold) and hold.granted_at]

    def _call(self, request: Callable[..., T], *arguments: object) -> T:
        """One attempt, whose failure is noted."""
        try:
            return request(*arguments)
        except ANSWERS:
            raise
        except Exception as error:
            failure = self._engine.outages.failed(error)
            raise failure from failure.__cause__

    # Renewal

    def _keep(self) -> None:
        try:
            while self._wait_for_renewal() and not self._retire_if_idle():
                try:
                    self._renew()
                except Unavailable as error:
                    again = partial(THREAD.call, self._renew)
                    until, backoff = self.deadline.valid_until, self.deadline.longest_backoff
                    run(retry(THREAD, again, error, until=until, stop=(self._stop,), longest_backoff=backoff))
        except Stopped:
            pass
        except SessionGone:
            self.end("the service ended its session")
        except LeaderlibError as error:
            self.end(f"it could not be renewed: {error}")
        except BaseException as error:
            log.exception("unexpected error while renewing")
            self.end(f"its renewal met an unexpected error: {error!r}")
        run(THREAD.sleep(FOREVER, self._drained))
        self._close_when_possible()

    def _wait_for_renewal(self) -> bool:
        """False if the session ends first."""
        while not self._stop.is_set and (left := self.deadline.renew_at - now()) > 0:
            waiting = self._engine.watches.in_use or now() < self._contending_until
            if not (self._has_register and waiting and left > SURVEY_INTERVAL):
                run(self._bell.wait(left))
            elif not run(THREAD.sleep(SURVEY_INTERVAL, self._stop)):
                self._survey()
        return not self._stop.is_set

    def note_contention(self) -> None:
        """Somebody here has begun to wait, so a holder's death should be witnessed promptly."""
        if self._has_register:
            self._contending_until = now() + CONTENDING_SECONDS
            self._bell.ring()

    def _survey(self) -> None:
        """End the sessions that this process has witnessed silent for their TTL, and look again."""
        engine = self._engine
        with engine.lock:
            evidence = engine.witness.evidence(now())
        with contextlib.suppress(LeaderlibError):  # the next one has the same evidence
            surveys = self._call(self._backend.survey, evidence, now() + self._timeout())
            self._has_register = bool(surveys)
            with engine.lock:
                engine.witness.saw(surveys, now())

    def _timeout(self) -> float:
        """On a slow link, the usual timeout would fail every renewal."""
        return max(self.deadline.attempt_timeout, min(3 * self._round_trip, self.deadline.ttl / 4))

    def _renew(self) -> None:
        sent = now()
        if not self.deadline.remaining(sent):
            raise Unavailable("this process was paused, or the service did not answer in time")
        with self._engine.lock:
            stakes, orphans = list(self.stakes.values()), list(self.orphans.values())
        # Only what was granted, or settled, before the request leaves can be judged by its answer.
        granted = [stake for stake in stakes if stake.token]
        settled = {stake.id for stake in orphans if not stake.unanswered or sent > stake.dropped_at + IN_FLIGHT_SECONDS}
        try:
            standing = set(self._call(self._backend.renew, self.id, stakes + orphans, sent + self._timeout()))
        except (LeaderlibError, SessionGone) as error:
            self._engine.emit_later(Event("renewal_failed", None, None, now() - sent, str(error)))
            raise
        self._round_trip = now() - sent
        for stake in granted:
            if stake.id not in standing and (hold := stake.hold):
                hold.lose("its record is gone from the service")
        self.deadline.renewed(sent, now())
        self._engine.outages.succeeded()
        for stake in orphans:
            if stake.id in standing:
                self._engine.requests.submit(partial(self.release, stake, now()))
            elif stake.id in settled:
                self.orphans.pop(stake.id, None)
        if any(stake.hold for stake in granted):
            with contextlib.suppress(Unavailable):  # the request stays for the next renewal
                requests.obey(self._call(self._backend.ids, requests.KEY, now() + self._timeout()), self.stakes)
        if self._has_register:
            self._survey()

    def _watch_deadline(self) -> None:
        """Announces a lapse on time, even while the renewal is stuck in a call."""
        with self._engine.lock:
            if self._stop.is_set:
                return
            if self.deadline.remaining(now()):
                self._alarm = self._engine.alarms.set(self.deadline.valid_until, self._watch_deadline)
                return
        self.end("it could not be renewed in time")

    # The end

    def _retire_if_idle(self) -> bool:
        with self._engine.lock:
            if idle := not self.stakes and now() > self._used_at + self._engine.idle_seconds:
                self.end("it was idle")
        return idle

    def end(self, reason: str, *, quietly: bool = False) -> None:
        """Lose every lease. The session is closed once each has let go of its name."""
        with self._engine.lock:
            if self.ended:
                return
            self.ended = reason
            self.deadline.lapse()
            self._stop.set()
            self._engine.alarms.cancel(self._alarm)
        for hold in self.holds():
            hold.lose(reason, quietly=quietly)
        self._note_if_drained()

    def _note_if_drained(self) -> None:
        if not self._drained.is_set and not any(
            stake.hold and stake.hold.granted_at for stake in self.stakes.copy().values()
        ):
            self._drained.set()

    def close(self, deadline: float) -> None:
        """Close an ended session now, unless a block is still running under it. Raises as the backend does."""
        if self._drained.is_set and not self._closed:
            self._call(self._backend.close, self.id, deadline)
            self._closed = True
            self._engine.forget(self)

    def _close_when_possible(self) -> None:
        # Left alone, the session would outlast its TTL: a client library may go on pinging, a service that
        # restarts gives it a new TTL, and Consul adds its lock-delay.
        def close() -> None:
            self.close(now() + self._engine.call_timeout)

        try:
            with self._engine.farewell:
                try:
                    close()
                    return
                except Unavailable as error:
                    failure = error
            run(retry(THREAD, partial(THREAD.call, close), failure, until=FOREVER, stop=(self._engine.closing,)))
        except (LeaderlibError, Stopped) as error:
            log.debug("a session was left to expire: %r", error)
        finally:
            self._engine.forget(self)
