"""Sending one caller's claim until the service has answered it, within the caller's patience for outages."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from leaderlib.contract import NotYet, Record, SessionGone
from leaderlib.core.lease import ManagedLease
from leaderlib.core.outages import BLIP
from leaderlib.core.reporter import Throttle
from leaderlib.core.runtime import FOREVER, Driver, Stopped
from leaderlib.core.service import Service
from leaderlib.core.session import Sessions
from leaderlib.events import log

T = TypeVar("T")


class Options(NamedTuple):
    """How a name is asked for."""

    timeout: float = FOREVER
    max_hold: float | None = None
    body: str | None = None
    """The record's JSON, if it says more than the identity."""
    priority: int | None = None
    """Electors have one. They share no ticket, on which a lower one could stand in the way."""
    retry_forever: bool = False
    """Ride out an outage even before any holder has been seen."""
    shared: bool = False
    """Any number hold the key together, so nobody waits."""
    longest_delay: float = FOREVER
    """NotYet is waited out for this long from the request, and raised if that would not be enough."""


class Claimant:
    """It belongs to the thread or task that asks."""

    def __init__(
        self, service: Service, sessions: Sessions, lease: ManagedLease, driver: Driver, options: Options, body: str
    ) -> None:
        self.lease = lease
        self.driver = driver
        self.options = options
        self.holder: Record | None = None
        """Who had the name at the last claim that lost."""
        self._contended_until = self._delayed_at = 0.0
        self._reminders: Throttle | None = None
        self._service = service
        self._sessions = sessions
        self._body = options.body or body

    async def claim(self, unless: str | None) -> bool:
        """Whether the lease was granted."""
        lease, service, sessions = self.lease, self._service, self._sessions
        while True:
            session = sessions.live() or await self.ask(sessions.open)
            claim = lease.claim_in(session, self._body, self.options.shared)
            try:
                record = await service.ask(self.driver, session.send, claim, unless, until=self.until(), stop=lease)
            except SessionGone:
                pass
            except NotYet as delay:
                await self._sit_out(delay)
            else:
                if record and record.id == claim.id:
                    if session.deadline.is_near(lease.runtime.now()):
                        await session.wait_for_renewal(self.driver, lease)
                    if lease.grant():
                        return True
                elif record and (orphan := sessions.orphan(record.id)):  # one of our own is not another holder
                    await self.ask(service.release, orphan)
                else:
                    self.holder = record
                    return False
            self.check_stop()

    def ask(self, request: Callable[..., T], *arguments: object) -> Awaitable[T]:
        return self._service.ask(self.driver, request, *arguments, until=self.until(), stop=self.lease)

    def until(self) -> float:
        """When an outage is given up on."""
        if self.options.retry_forever:
            return FOREVER
        patience = self._service.connect_timeout
        end = (self._delayed_at or self.lease.requested_at) + patience
        if self._contended_until:  # however little of the timeout is left, one failed request is no outage
            end = max(end, self._contended_until, self.lease.runtime.now() + min(patience, BLIP))
        return end

    def contended(self, deadline: float) -> None:
        """Another is known to have the name, so an outage is ridden out until the caller's deadline."""
        self._contended_until = deadline

    def delayed(self, at: float) -> None:
        """The service answered then, though it granted nothing, so the patience for an outage starts again."""
        if at > self.lease.requested_at:
            self._delayed_at = at

    def check_stop(self) -> None:
        self._service.check_open()
        if self.lease.is_set:
            raise Stopped

    async def _sit_out(self, delay: NotYet) -> None:
        """Whatever the timeout: Busy must always mean that another has the job."""
        now = self.lease.runtime.now
        if now() + delay.seconds > self.lease.requested_at + self.options.longest_delay:
            raise delay
        self._reminders = self._reminders or Throttle()
        if self._reminders.allows("", now()):
            log.warning("waiting%s for %r: %s", f" {delay.seconds:.0f} s" * (delay.seconds > 1), self.lease.name, delay)
        await self.driver.sleep(min(delay.seconds, 1), self.lease, self._service.closing)
        self.delayed(now())
