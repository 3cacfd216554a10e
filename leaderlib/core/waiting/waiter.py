"""Runs an acquisition's state machine: one step for each state, which makes a request or waits."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable

from leaderlib import records
from leaderlib.contract import Claim, NotYet, Record, SessionGone
from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import FOREVER, Driver, Runtime, interruption
from leaderlib.core.service import Service
from leaderlib.core.session import OwnClaim, Sessions, revocation
from leaderlib.core.waiting import tickets
from leaderlib.core.waiting.acquisition import Acquisition, State
from leaderlib.core.waiting.claimant import Claimant, Options
from leaderlib.core.waiting.deadlocks import Deadlocks, Wait
from leaderlib.core.waiting.local_queue import LocalQueues, Ticket
from leaderlib.core.waiting.reentry import check_reentry
from leaderlib.core.watches import Watches
from leaderlib.errors import Busy


class Waiting:
    """What all the waiters of a coordinator share."""

    def __init__(self, runtime: Runtime, service: Service, sessions: Sessions, watches: Watches, identity: str) -> None:
        self.runtime = runtime
        self.service = service
        self.sessions = sessions
        self.watches = watches
        self.queues = LocalQueues(runtime, sessions)
        self.deadlocks = Deadlocks(runtime, service, sessions, watches, identity)
        self.process = runtime.unique(5)
        """How its tickets name this process."""
        self.body = records.dump(identity=identity)
        """What a plain claim says."""

    async def acquire(self, lease: ManagedLease, driver: Driver, options: Options) -> None:
        """Return once the lease is granted. Uncontended, that is one claim. The caller abandons it on any exception.

        Raises Busy, Unavailable, ConfigError or Deadlock, or Stopped if the lease is asked to stop.
        """
        if driver.blocks and self.runtime.is_interrupted():
            raise interruption()
        lease.requested_by(driver)
        claimant = Claimant(self.service, self.sessions, lease, driver, options, self.body)
        if options.shared:
            while not await claimant.claim(None):
                await driver.sleep(0.05, lease)
        elif options.priority is not None or not self.queues.enter_alone(lease):
            await Waiter(self, claimant).wait(refused=False)
        elif await claimant.claim(tickets.sibling("next", lease.key)):
            self.queues.granted_alone(lease)
        else:
            await Waiter(self, claimant).wait(refused=True)
        if options.max_hold is not None:
            lease.limit(options.max_hold)


class Waiter:
    """It belongs to the thread or task that asks."""

    _held_by: ManagedLease | None = None
    """The holder, if it is in this process."""
    _topics: tuple[str, ...] = ()
    _wait: Wait | None = None

    def __init__(self, waiting: Waiting, claimant: Claimant) -> None:
        self._waiting, self._service, self._sessions = waiting, waiting.service, waiting.sessions
        self._watches, self._queues, self._now = waiting.watches, waiting.queues, waiting.runtime.now
        self._claimant, self._ask = claimant, claimant.ask
        self._lease, self._driver, self._options = claimant.lease, claimant.driver, claimant.options
        priority, began = self._options.priority, self._lease.requested_at
        self._eager = priority is None and self._queues.has_just_freed(self._lease.key, began)
        expected = self._queues.expects_queue(self._lease.key)
        self._machine = Acquisition(began + self._options.timeout, priority, eager=self._eager, expects_queue=expected)

    async def wait(self, *, refused: bool) -> None:
        """With `refused`, its first claim has been made, and has lost."""
        lease, machine = self._lease, self._machine
        if position := self._queues.enter(lease, shareable=self._options.priority is None, eager=self._eager):
            machine.promoted(position, self._now())
        if refused:
            self._refused(self._claimant.holder)
        elif machine.state in {State.TRYING, State.CLAIMING}:
            await self._claim()
        if machine.state is not State.GRANTED:
            await self._run_steps()

    async def _run_steps(self) -> None:
        lease, machine, closing = self._lease, self._machine, self._service.closing
        self._wakeup = wakeup = self._driver.wakeup()
        try:
            lease.listen(wakeup.wake)
            closing.listen(wakeup.wake)
            self._queues.listen(lease, wakeup)
            endless = lease.scoped and machine.deadline == FOREVER and not self._options.retry_forever
            if held := await check_reentry(lease, self._driver, self._queues, endless=endless):
                self._wait = Wait(lease.key, held, wakeup)
                self._waiting.deadlocks.add(self._wait)
            while machine.state is not State.GRANTED:
                self._check_stop()
                await _STEPS[machine.state](self)
        finally:
            lease.unlisten(wakeup.wake)
            closing.unlisten(wakeup.wake)
            if self._wait:
                self._waiting.deadlocks.remove(self._wait)
            if self._topics:  # ending a watch takes time that the new holder should not wait for
                lease.runtime.timers.call_at(self._now() + 0.001, self._watch)

    # Claiming the name

    async def _claim(self) -> None:
        lease, machine = self._lease, self._machine
        local = self._queues.holder(lease.key)
        self._held_by = local if local and (self._now() < machine.deadline or local.remaining()) else None
        if local and self._held_by:  # which needs no request
            self._refused(Record(local.claim.id, local.claim.token, local.claim.data))
        elif await self._claimant.claim(tickets.sibling("next", lease.key) if machine.state is State.TRYING else None):
            machine.granted(self._now())
            self._queues.granted(lease, eager=self._eager)
        else:
            self._refused(self._claimant.holder)

    def _refused(self, holder: Record | None) -> None:
        self._claimant.contended(self._machine.deadline)
        self._machine.refused(holder, self._now())

    async def _give_up(self) -> None:
        record = self._machine.holder or self._machine.rival
        assert record, "Busy always means that another has the name, or is next"
        holder, relation = records.holder_of(record), "is held by" if self._machine.holder else "is about to pass to"
        waited = f" (waited {self._options.timeout:g} s)" if self._options.timeout else ""
        raise Busy(f"{self._lease.name!r} {relation} {holder.identity!r}{waited}", holder)

    # The queue

    async def _wait_behind(self) -> None:
        machine, lease, outages, now = self._machine, self._lease, self._service.outages, self._now()
        lease.withdraw_unanswered()
        first, position = self._queues.first_with(lease), self._ticket().position
        self._claimant.delayed(outages.delayed_at)
        began = max(lease.requested_at, outages.delayed_at + 1)
        if machine.was_refused or position.contended or self._queues.holder(lease.key):
            self._claimant.contended(end := machine.deadline)
        else:  # the first may be riding out an outage that this call has to report
            end = min(machine.deadline, began + self._service.call_timeout)
        # The first may be a task whose event loop has stopped. One that runs wakes at least to reread.
        stalls_at = max(began, position.tended_at, outages.failed_at) + 2 * self._watches.reread_interval()
        if first is lease:
            machine.promoted(position, now)
        elif now >= end:
            machine.impatient()
        elif first.thread is lease.thread:
            await self._wakeup.wait(end - now)
        elif now < stalls_at:
            await self._wakeup.wait(min(end, stalls_at) - now)
        else:
            self._queues.move_to_new_ticket(lease)

    async def _read_queue(self) -> None:
        ids = await self._ask(self._service.ids, tickets.sibling("queue", self._lease.key))
        if self._queues.merge(self._lease, max(filter(tickets.is_ticket, ids), default="")):
            self._machine.merged()
        else:
            if ids:
                self._claimant.contended(self._machine.deadline)
            self._machine.queue_read(ids, self._now(), ticket_is_live=self._sessions.stands(self._ticket().claim))

    async def _take_ticket(self) -> None:
        ticket = self._ticket()
        owner = tickets.owner_of(ticket.position.ticket_id) or self._waiting.process + self._lease.runtime.unique(4)
        id = tickets.id_prefix(self._options.priority or 0, ticket.position.number, owner, self._service.round_trip)
        old, ticket.claim = ticket.claim, await self._share(tickets.sibling("queue", ticket.key), id)
        self._sessions.abandon(old)
        self._machine.ticket_taken(ticket.claim.id, self._now())

    async def _follow(self) -> None:
        ticket, machine = self._ticket(), self._machine
        self._lease.withdraw_unanswered()  # were it to land now, the head would wait for it for ever
        self._sessions.abandon(ticket.reservation)
        # The ticket two ahead: when that goes, we are there to see if the one before ours is a dead head.
        queue, watched = tickets.sibling("queue", ticket.key), ticket.position.ahead[-2:][0]
        self._watch(f"{queue}/{watched}", *[ticket.key] * machine.watches_name)
        await self._wait_for_hint(self._watches.until_next_look(machine.holder))

    async def _read_holder(self) -> None:
        found = await self._ask(self._service.read, self._lease.key)
        self._machine.holder_read(found[0] if found else None, self._now(), self._service.round_trip)

    async def _skip_head(self) -> None:
        for id in self._machine.stalled_tickets():
            await self._remove("queue", id, shared=True)
        self._machine.head_skipped()

    async def _wait_at_head(self) -> None:
        holder, key = self._machine.holder, self._lease.key
        if not self._held_by:
            self._watch(key)
        elif self._queues.holder(key) is not self._held_by:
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
            if not claim or claim.session != session.id or not self._sessions.stands(claim):
                self._sessions.abandon(claim)
                id = session.new_id() + tickets.distance(self._service.round_trip)
                claim = ticket.reservation = session.new_claim(
                    tickets.sibling("next", ticket.key), self._waiting.body, id
                )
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

    async def _share(self, key: str, id: str) -> OwnClaim:
        until = self._claimant.until()
        return await self._sessions.share(self._driver, key, self._waiting.body, id, until=until, stop=self._lease)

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
        hinted = await self._wakeup.wait(min(seconds, min(machine.deadline, machine.look_at) - self._now()))
        machine.woke(self._now(), hinted=hinted)

    def _check_stop(self) -> None:
        self._claimant.check_stop()
        if self._wait and self._wait.error:
            raise self._wait.error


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
