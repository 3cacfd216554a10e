"""One session: its deadline, its claims, and the leases that end with it."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Protocol

from leaderlib.contract import Grant, NotYet, Record, SessionGone
from leaderlib.core.runtime import FOREVER, Driver, Flag, Runtime
from leaderlib.core.service import Service
from leaderlib.core.session.deadline import Deadline
from leaderlib.core.session.ledger import Ledger, OwnClaim
from leaderlib.errors import LeaderlibError
from leaderlib.events import log

NOT_RENEWED = "it could not be renewed in time"
RECORD_GONE = "its record is gone from the service"


class Dependent(Protocol):
    """A lease, as far as its session knows it."""

    def lose(self, reason: str, *, quietly: bool = False) -> None: ...
    def ask_to_stop(self) -> None: ...
    def drop_unless_in_use(self) -> None: ...


class Session:
    """Any thread may call it. `mutex` guards its state, and is never held across a request."""

    def __init__(self, runtime: Runtime, service: Service, grant: Grant, sent: float) -> None:
        self.id = grant.session
        self.ttl = grant.ttl
        self.deadline = Deadline(min(grant.ttl, grant.recovery), sent, lagging=grant.lagging)
        self.ledger = Ledger()
        self.leases: dict[str, Dependent] = {}
        """By claim id: those that were granted and have not let go of their names."""
        self.end_reason = ""
        self.ended = Flag()
        """It takes no more claims, and its leases are lost."""
        self.drained = Flag()
        """It has ended, and no block is still running under it."""
        self.closed = Flag()
        """The service has closed it, or we have given up on that."""
        self.used_at = sent
        self.contended_at = -FOREVER
        self.on_contention = runtime.blocking.wakeup()
        self._runtime = runtime
        self._service = service
        self._mutex = runtime.mutex
        self._prefix = runtime.unique(10)
        self._numbers = itertools.count()
        self._renewed = Flag()
        self._timer = 0

    # Claims

    def new_id(self) -> str:
        return f"{self._prefix}{next(self._numbers):x}"

    def new_claim(self, key: str, body: str, id: str = "", shared: bool = False) -> OwnClaim:
        """A claim that is not sent yet. `body` is its JSON, less the id."""
        id = id or self.new_id()
        return OwnClaim(self.id, key, id, f'{{"id":"{id}",{body[1:]}', shared)

    def send(self, claim: OwnClaim, unless: str | None, deadline: float) -> Record | None:
        """One attempt, which returns and raises as `Backend.claim` does."""
        with self._mutex:
            if self.ended.is_set or claim.dropped_at:
                raise SessionGone
            self.ledger.sending(claim)
        try:
            record = self._service.claim(claim, unless, deadline)
        except SessionGone:
            self.end("the service ended its session")
            raise
        except NotYet:
            self._answered(claim, 0)
            raise
        self._answered(claim, record.token if record and record.id == claim.id else 0)
        return record

    def _answered(self, claim: OwnClaim, token: int) -> None:
        with self._mutex:
            cancelled = self.ledger.answered(claim, token)
        if cancelled:
            self.release_later(claim)
        if not token:
            self.note_contention()

    def note_contention(self) -> None:
        """Somebody here has begun to wait, so a holder's death should be witnessed promptly."""
        quiet_since, self.contended_at = self.contended_at, self._runtime.now()
        if self.contended_at > quiet_since + 0.1:
            self.on_contention.wake()

    def attach(self, claim: OwnClaim, lease: Dependent) -> bool:
        """Put a lease on a claim that has won, unless that is too late. The caller holds `mutex`."""
        if in_time := not claim.gone and not claim.dropped_at and self.deadline.remaining(self._runtime.now()) > 0:
            self.leases[claim.id] = lease
        return in_time

    def drop(self, claim: OwnClaim) -> bool:
        """Stop wanting the claim. Says whether it may stand, and so needs `release`."""
        with self._mutex:
            self.used_at = moment = self._runtime.now()
            may_stand = self.ledger.drop(claim, moment)
            self.leases.pop(claim.id, None)
        if not may_stand:
            self._note_if_drained()
        return may_stand

    def abandon(self, claim: OwnClaim) -> None:
        """Drop the claim and release it in the background."""
        if self.drop(claim):
            self.release_later(claim)

    def release_later(self, claim: OwnClaim) -> None:
        self._runtime.requests.submit(partial(self.release, claim, self._runtime.now()))

    def release(self, claim: OwnClaim, asked_at: float = FOREVER, deadline: float | None = None) -> None:
        """Release an orphan. If the service is away, the first renewal that gets through does it again."""
        service, settled = self._service, not claim.unanswered
        # Releases that queued for a thread must not each wait out the outage that the first of them met.
        if not self.closed.is_set and service.outages.failed_at < asked_at:
            deadline = deadline or service.deadline()
            try:
                try:
                    service.release(claim, deadline)
                except LeaderlibError:  # a connection that was reset, or one endpoint that is down
                    service.release(claim, deadline)
            except (LeaderlibError, SessionGone) as error:
                log.debug("a release failed: %s", error)
            else:
                if settled:
                    self.ledger.released(claim)
        self._note_if_drained()

    # Renewal

    def renew(self, deadline: float) -> None:
        """One attempt. Raises as `Backend.renew` does."""
        sent = self._runtime.now()
        with self._mutex:
            audit = self.ledger.audit(sent)
        standing = set(self._service.renew(self.id, audit.claims, deadline))
        with self._mutex:
            gone, orphans = self.ledger.reconcile(audit, standing)
        for claim in gone:
            if lease := self.leases.get(claim.id):
                lease.lose(RECORD_GONE)
        self.deadline.renewed(sent, self._runtime.now())
        self._service.outages.answered()
        renewed, self._renewed = self._renewed, Flag()
        renewed.set()
        for claim in orphans:
            self.release_later(claim)

    async def wait_for_renewal(self, driver: Driver, stop: Flag) -> None:
        """If the session is close to lapsing, wait until it has been renewed or has ended."""
        renewed = self._renewed
        if self.deadline.is_near(self._runtime.now()):
            await driver.sleep(self.deadline.remaining(self._runtime.now()), renewed, self.ended, stop)

    def end_at_deadline(self) -> None:
        """Announces a lapse on time, even while the renewal is stuck in a call."""
        with self._mutex:
            if self.deadline.remaining(self._runtime.now()):
                self._timer = self._runtime.timers.call_at(self.deadline.valid_until, self.end_at_deadline)
                return
        self.end(NOT_RENEWED)

    # The end

    def end_if_idle(self, seconds: float) -> None:
        with self._mutex:
            if not self.ledger.wanted and self._runtime.now() >= self.used_at + seconds:
                self.end("it was idle")

    def end(self, reason: str, *, quietly: bool = False) -> None:
        """Lose every lease. The session is closed once each has let go of its name."""
        with self._mutex:
            if self.ended.is_set:
                return
            self.end_reason = reason
            self.deadline.lapse()
            self.ended.set()
            self._runtime.timers.cancel(self._timer)
        for lease in self.leases.copy().values():
            lease.lose(reason, quietly=quietly)
        self._note_if_drained()

    def _note_if_drained(self) -> None:
        if self.ended.is_set and not self.leases:
            self.drained.set()
