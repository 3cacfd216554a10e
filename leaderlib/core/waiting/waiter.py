"""Runs an acquisition's state machine: one step for each state, which makes a request or waits."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from leaderlib.contract import Claim, NotYet, Record, SessionGone
from leaderlib.core.lease import ManagedLease
from leaderlib.core.outages import BLIP
from leaderlib.core.reporter import Throttle
from leaderlib.core.runtime import FOREVER, Driver, Runtime, Stopped, Wakeup
from leaderlib.core.service import Service
from leaderlib.core.session import OwnClaim, Sessions, revocation
from leaderlib.core.waiting import tickets
from leaderlib.core.waiting.acquisition import Acquisition, State
from leaderlib.core.waiting.deadlocks import Deadlocks, Wait
from leaderlib.core.waiting.local_queue import LocalQueues, Ticket
from leaderlib.core.waiting.reentry import check_reentry
from leaderlib.core.watches import Watches
from leaderlib.errors import Busy
from leaderlib.events import log
from leaderlib.records import holder_of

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


class Waiting(NamedTuple):
    """What all waiters of a coordinator use."""

    runtime: Runtime
    service: Service
    sessions: Sessions
    watches: Watches
    queues: LocalQueues
    deadlocks: Deadlocks
    body: str


class Waiter:
    """It belongs to the thread or task that asks."""

    _contended = False
    """Whether another is known to have the name, so that an outage is ridden out."""
    _delayed_at = 0.0
    _reminders: Throttle | None = None
    _held_by: ManagedLease | None = None
    """The holder, if it is in this process."""
    _topics: tuple[str, ...] = ()
    _wait: Wait | None = None
    _wakeup: Wakeup

    def __init__(self, waiting: Waiting, lease: ManagedLease, driver: Driver, options: Options) -> None:
        self._runtime, self._service, self._sessions, self._watches, self._queues, self._deadlocks, self._body = waiting
        self._now = self._runtime.now
        self._lease = lease
        self._driver = driver
        self._options = options
        self._eager = options.priority is None and self._queues.has_just_freed(lease.key, lease.requested_at)
        self._machine = Acquisition(self._now() + options.timeout, options.priority, eager=self._eager)

    async def acquire(self) -> None:
        """Return once the lease is granted. The caller abandons it on any exception.

        Raises Busy, Unavailable, ConfigError or Deadlock, or Stopped if the lease is asked to stop.
        """
        lease, machine, options = self._lease, self._machine, self._options
        if self._driver.blocks:
            self._runtime.check_not_interrupted()
        lease.requested_by(self._driver)
        if options.shared:
            while await self._send_claim(None) is not True:
                await self._driver.sleep(0.05, lease)
            return
        if position := self._queues.enter(lease, shareable=options.priority is None, eager=self._eager):
            machine.promoted(position, lease.requested_at)
        if machine.state in _CLAIMS:
            await self._claim()
        if machine.state is not _GRANTED:
            await self._contend()
        if options.max_hold is not None:
            lease.limit(options.max_hold)

    async def _contend(self) -> None:
        lease, machine, closing = self._lease, self._machine, self._service.closing
        self._wakeup = wakeup = self._driver.wakeup()
        try:
            lease.listen(wakeup.wake)
            closing.listen(wakeup.wake)
            self._queues.listen(lease, wakeup)
            endless = lease.scoped and machine.deadline == FOREVER and not self._options.retry_forever
            if held := await check_reentry(lease, self._driver, self._queues, endless=endless):
                self._wait = Wait(lease.key, held, wakeup)
                self._deadlocks.add(self._wait)
            while machine.state is not _GRANTED:
                self._check_stop()
                await _STEPS[machine.state](self)
        finally:
            lease.unlisten(wakeup.wake)
            closing.unlisten(wakeup.wake)
            if self._wait:
                self._deadlocks.remove(self._wait)
            if self._topics:  # ending a watch takes time that the new holder should not wait for
                self._runtime.timers.call_at(self._now() + 0.001, self._watch)

    # Claiming the name

    async def _claim(self) -> None:
        lease, machine = self._lease, self._machine
        local = self._queues.holders.get(lease.key)
        outcome: Record | bool | None
        if local and (self._now() < machine.deadline or local.remaining()):
            self._held_by, outcome = local, Record(local.claim.id, local.claim.token, local.claim.data)
        else:
            unless = tickets.sibling("next", lease.key) if machine.state is _TRYING else None
            self._held_by, outcome = None, await self._send_claim(unless)
        if outcome is True:
            machine.granted(lease.status.granted_at)
            self._queues.granted(lease, eager=self._eager)
        else:
            self._contended = True
            machine.refused(outcome or None, self._now())

    async def _send_claim(self, unless: str | None) -> Record | bool | None:
        """True once the lease is granted, or else who has the name, if anyone."""
        lease, options, sessions = self._lease, self._options, self._sessions
        while True:
            session = sessions.live() or await self._ask(sessions.open)
            claim = lease.claim_in(session, options.body or self._body, shared=options.shared)
            try:
                record = await self._ask(session.send, claim, unless)
            except SessionGone:
                pass
            except NotYet as delay:
                await self._sit_out(delay)
            else:
                if record and record.id == claim.id:
                    if session.deadline.is_near(self._now()):
                        await session.wait_for_renewal(self._driver, lease)
                    if lease.grant():
                        return True
                elif record and (orphan := sessions.orphan(record.id)):  # one of our own is not another holder
                    await self._ask(self._service.release, orphan)
                else:
                    return record
            self._check_stop()

    async def _sit_out(self, delay: NotYet) -> None:
        """Whatever the timeout: Busy must always mean that another has the job."""
        if self._now() + delay.seconds > self._lease.requested_at + self._options.longest_delay:
            raise delay
        self._reminders = self._reminders or Throttle()
        if self._reminders.allows("", self._now()):
            log.warning(
                "waiting%s for %r: %s", f" {delay.seconds:.0f} s" * (delay.seconds > 1), self._lease.name, delay
            )
        self._machine.delayed(self._now())
        await self._driver.sleep(min(delay.seconds, 1), self._lease, self._service.closing)
        self._delayed_at = self._now()

    async def _give_up(self) -> None:
        record = self._machine.holder or self._machine.rival
        assert record, "Busy always means that another has the name, or is next"
        holder, relation = holder_of(record), "is held by" if self._machine.holder else "is about to pass to"
        waited = f" (waited {self._options.timeout:g} s)" if self._options.timeout else ""
        raise Busy(f"{self._lease.name!r} {relation} {holder.identity!r}{waited}", holder)

    # The queue

    async def _wait_behind(self) -> None:
        machine, lease = self._machine, self._lease
        lease.withdraw_unanswered()
        while True:
            is_first, position = self._queues.is_first(lease), self._ticket().position
            self._contended |= position.contended or lease.key in self._queues.holders
            self._delayed_at = max(self._delayed_at, position.delayed_at)
            if is_first:
                return machine.promoted(position, self._now())
            # The first may be riding out an outage that this call has to report.
            ask_at = max(lease.requested_at, self._delayed_at + 1) + self._service.call_timeout
            if (left := min(machine.deadline, FOREVER if self._contended else ask_at) - self._now()) <= 0:
                return machine.impatient()
            await self._pause(left)

    async def _read_queue(self) -> None:
        ids = await self._ask(self._service.ids, tickets.sibling("queue", self._lease.key))
        if self._queues.merge(self._lease, max(filter(tickets.is_ticket, ids), default="")):
            self._machine.merged()
        else:
            self._machine.queue_read(ids, self._now(), ticket_is_live=self._sessions.stands(self._ticket().claim))

    async def _take_ticket(self) -> None:
        ticket = self._ticket()
        owner = tickets.owner_of(ticket.position.ticket) or self._runtime.unique(8)
        id = tickets.id_prefix(self._options.priority or 0, ticket.position.number, owner, self._service.round_trip)
        old, ticket.claim = ticket.claim, await self._share(tickets.sibling("queue", ticket.key), id)
        self._sessions.abandon(old)
        self._machine.ticket_taken(ticket.claim.id, self._now())

    async def _follow(self) -> None:
        ticket, machine = self._ticket(), self._machine
        self._lease.withdraw_unanswered()  # were it to land now, the head would wait for it for ever
        self._sessions.abandon(ticket.reservation)
        before = f"{tickets.sibling('queue', ticket.key)}/{ticket.position.ahead[-1]}"
        self._watch(before, *[ticket.key] * machine.watches_name)
        await self._wait_for_hint(self._watches.until_next_look(machine.holder))

    async def _read_holder(self) -> None:
        found = await self._ask(self._service.read, self._lease.key)
        self._machine.holder_read(found[0] if found else None, self._now(), self._service.round_trip)

    async def _skip_head(self) -> None:
        await self._remove("queue", self._ticket().position.ahead[0], shared=True)
        self._machine.head_skipped()

    async def _wait_at_head(self) -> None:
        holder, key = self._machine.holder, self._lease.key
        if not self._held_by:
            self._watch(key)
        elif self._queues.holders.get(key) is not self._held_by:
            self._wakeup.wake()
        await self._wait_for_hint(self._watches.until_next_look(holder) if holder else 0.005)

    async def _preempt(self) -> None:
        ticket, holder = self._ticket(), self._machine.holder
        self._sessions.abandon(ticket.preemption)
        ticket.preemption = await self._share(
            revocation.KEY, revocation.id_prefix("yield", holder.id if holder else "")
        )
        self._machine.preempted()

    # Reservations

    async def _reserve(self) -> None:
        ticket, record = self._ticket(), None
        if session := self._sessions.live():
            claim = ticket.reservation
            if not claim or not self._sessions.stands(claim):
                self._sessions.abandon(claim)
                id = session.new_id() + tickets.distance(self._service.round_trip)
                claim = ticket.reservation = session.new_claim(tickets.sibling("next", ticket.key), self._body, id)
            with contextlib.suppress(SessionGone, NotYet):
                record = await self._ask(session.send, claim, None)
        won = bool(record and ticket.reservation and record.id == ticket.reservation.id)
        self._machine.reserved(won=won, rival=None if won else record)

    async def _read_reservation(self) -> None:
        found = await self._ask(self._service.read, tickets.sibling("next", self._lease.key))
        self._machine.reservation_read(found[0] if found else None, self._now(), self._service.round_trip)

    async def _pause_briefly(self) -> None:
        await self._driver.sleep(0.01)
        self._machine.paused()

    async def _clear_reservation(self) -> None:
        if rival := self._machine.rival:
            await self._remove("next", rival.id, shared=False)
        self._machine.reservation_cleared(self._now())

    # Requests and waits

    def _ticket(self) -> Ticket:
        return self._queues.ticket_of(self._lease)

    def _until(self) -> float:
        """When an outage is given up on."""
        if self._options.retry_forever:
            return FOREVER
        patience = self._service.connect_timeout
        end = max(self._lease.requested_at, self._delayed_at) + patience
        if self._contended:  # however little of the timeout is left, one failed request is no outage
            end = max(end, self._machine.deadline, self._now() + min(patience, BLIP))
        return end

    def _ask(self, request: Callable[..., T], *arguments: object) -> Awaitable[T]:
        return self._service.ask(self._driver, request, *arguments, until=self._until(), stop=self._lease)

    async def _share(self, key: str, id: str) -> OwnClaim:
        return await self._sessions.share(self._driver, key, self._body, id, until=self._until(), stop=self._lease)

    async def _remove(self, kind: str, id: str, *, shared: bool) -> None:
        """Another waiter's ticket or reservation. If that one is alive after all, it makes it again."""
        session = self._sessions.current or await self._ask(self._sessions.open)
        key = tickets.sibling(kind, self._lease.key)
        await self._ask(self._service.release, Claim(session.id, key, id, shared=shared))

    def _watch(self, *topics: str) -> None:
        """Let these topics, and no others, end a pause."""
        before, self._topics = self._topics, topics
        for topic in topics:
            if topic not in before:
                self._watches.add(topic, self._wakeup)
        for topic in before:
            if topic not in topics:
                self._watches.remove(topic, self._wakeup)

    async def _wait_for_hint(self, seconds: float) -> None:
        machine = self._machine
        hinted = await self._pause(min(seconds, min(machine.deadline, machine.look_at) - self._now()))
        machine.woke(self._now(), hinted=hinted)

    async def _pause(self, seconds: float) -> bool:
        hinted = await self._wakeup.wait(seconds)
        self._check_stop()
        return hinted

    def _check_stop(self) -> None:
        self._service.check_open()
        if self._lease.is_set:
            raise Stopped
        if self._wait and self._wait.error:
            raise self._wait.error


_TRYING, _GRANTED, _CLAIMS = State.TRYING, State.GRANTED, {State.TRYING, State.CLAIMING}
_STEPS: dict[State, Callable[[Waiter], Awaitable[None]]] = {
    State.BEHIND: Waiter._wait_behind,
    State.TRYING: Waiter._claim,
    State.READING_QUEUE: Waiter._read_queue,
    State.TAKING_TICKET: Waiter._take_ticket,
    State.FOLLOWING: Waiter._follow,
    State.READING_HOLDER: Waiter._read_holder,
    State.SKIPPING_HEAD: Waiter._skip_head,
    State.CLAIMING: Waiter._claim,
    State.RESERVING: Waiter._reserve,
    State.PREEMPTING: Waiter._preempt,
    State.AT_HEAD: Waiter._wait_at_head,
    State.READING_RESERVATION: Waiter._read_reservation,
    State.PAUSING: Waiter._pause_briefly,
    State.CLEARING_RESERVATION: Waiter._clear_reservation,
    State.BUSY: Waiter._give_up,
}
