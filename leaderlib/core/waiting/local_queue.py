"""Who in this process holds each name, and who waits for it.

Waiters that arrive with no other process between them share one ticket, and only the first on it asks the service.
So a thousand tasks cost the service as little as one, and still nobody is served out of order.
"""

from __future__ import annotations

from collections import OrderedDict
from functools import partial

from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import Runtime, Wakeup
from leaderlib.core.session import OwnClaim, Sessions
from leaderlib.core.waiting.acquisition import Position

MOST_TICKETS = 32
"""Of one process for one name, since each handover reads them all. Further waiters join its last."""

AT_ONCE = 0.0005
TURN = 0.02
"""A process that re-acquires a name within `AT_ONCE` of its release stays first in the queue for up to this long.
Each use is still a claim and a release of its own, but one handover is shared among them."""


class Ticket:
    """The claims belong to the first of its waiters, as does the position. The rest belongs to `LocalQueues`."""

    claim: OwnClaim | None = None
    reservation: OwnClaim | None = None
    preemption: OwnClaim | None = None
    turn_ends = 0.0

    def __init__(self, key: str, shareable: bool) -> None:
        self.key = key
        self.shareable = shareable
        self.position = Position()
        self.waiters: OrderedDict[ManagedLease, Wakeup | None] = OrderedDict()

    def first(self) -> ManagedLease | None:
        return next(iter(self.waiters), None)

    def wake_first(self) -> None:
        if wakeup := next(iter(self.waiters.values()), None):
            wakeup.wake()


class LocalQueues:
    """Any thread may call it. Each removal may be repeated, in case an interrupt has cut the first short."""

    def __init__(self, runtime: Runtime, sessions: Sessions) -> None:
        self._leases: dict[str, ManagedLease] = {}
        """By key: the holder, until its release has been answered, or a caller that is alone and has yet to win."""
        self._runtime = runtime
        self._mutex = runtime.mutex
        self._sessions = sessions
        self._tickets: dict[str, list[Ticket]] = {}
        self._ticket_of: dict[ManagedLease, Ticket] = {}
        self._last_freed = ("", 0.0)
        self._queued_for = ""
        """The name that was last won through its queue, unless it has been won without one since."""

    def has_just_freed(self, key: str, now: float) -> bool:
        last, when = self._last_freed
        return last == key and now < when + AT_ONCE

    def expects_queue(self, key: str) -> bool:
        """If so, trying as a newcomer would be futile, or would pass a head that has yet to reserve the name."""
        return key == self._queued_for == self._last_freed[0] and self._runtime.now() < self._last_freed[1] + 1

    def holder(self, key: str) -> ManagedLease | None:
        return lease if (lease := self._leases.get(key)) and lease.status.granted_at else None

    def enter_alone(self, lease: ManagedLease) -> bool:
        """Whether nobody else here has or wants the name. Then it needs no ticket, unless another comes."""
        if lease.key in self._tickets or (lease.key == self._queued_for and self.expects_queue(lease.key)):
            return False
        return self._leases.setdefault(lease.key, lease) is lease

    def enter(self, lease: ManagedLease, *, shareable: bool, eager: bool) -> Position | None:
        """Returns the ticket's position if the waiter is the first on it."""
        with self._mutex:
            if (alone := self._leases.get(lease.key)) and not alone.status.granted_at:
                self._join(alone, shareable=True, eager=False)
                del self._leases[lease.key]
            ticket = self._join(lease, shareable=shareable, eager=eager)
            return ticket.position if ticket.first() is lease else None

    def _join(self, lease: ManagedLease, *, shareable: bool, eager: bool) -> Ticket:
        tickets = self._tickets.setdefault(lease.key, [])
        shared = [each for each in tickets if each.shareable] if shareable else []
        # A ticket is open until it has been taken, and again during a turn.
        open = [
            each for each in shared if not each.position.ticket_id or (eager and lease.requested_at < each.turn_ends)
        ]
        ticket = self._ticket_of.get(lease) or next(iter(open + shared[MOST_TICKETS - 1 :]), None)
        self._ticket_of[lease] = ticket = ticket or Ticket(lease.key, shareable)
        ticket.waiters.setdefault(lease, None)
        if ticket not in tickets:
            tickets.append(ticket)
        return ticket

    def ticket_of(self, lease: ManagedLease) -> Ticket:
        return self._ticket_of[lease]

    def listen(self, lease: ManagedLease, wakeup: Wakeup) -> None:
        """It wakes when the waiter becomes the first on its ticket, and at the head, when a local holder has gone."""
        with self._mutex:
            self._ticket_of[lease].waiters[lease] = wakeup

    def first_with(self, lease: ManagedLease) -> ManagedLease:
        """The first waiter on the same ticket."""
        with self._mutex:
            return self._ticket_of[lease].first() or lease

    def move_to_new_ticket(self, lease: ManagedLease) -> None:
        with self._mutex:
            stalled = self._ticket_of[lease]
            stalled.shareable, wakeup = False, stalled.waiters[lease]
            self._leave(lease)
            self._join(lease, shareable=True, eager=False).waiters[lease] = wakeup

    def waits_on_same_thread(self, lease: ManagedLease) -> bool:
        with self._mutex:
            others = (other for ticket in self._tickets[lease.key] if ticket.shareable for other in ticket.waiters)
            return any(other is not lease and other.thread is lease.thread for other in others)

    def merge(self, lease: ManagedLease, last_in_queue: str) -> bool:
        """Move the waiters of a ticket that is yet to be taken to the last in the queue, if that is ours."""
        with self._mutex:
            new = self._ticket_of[lease]
            for last in self._tickets[lease.key] if new.shareable and not new.position.ticket_id else ():
                if last.shareable and last.claim and last.claim.id == last_in_queue:
                    last.waiters.update(new.waiters)
                    self._ticket_of.update(dict.fromkeys(new.waiters, last))
                    self._retire(new)
                    if self._runtime.now() >= last.turn_ends:  # nobody else is waiting, so it may have another
                        last.turn_ends = 0.0
                    return True
            return False

    def granted_alone(self, lease: ManagedLease) -> None:
        if lease in self._ticket_of:
            self.granted(lease, eager=False)

    def granted(self, lease: ManagedLease, *, eager: bool) -> None:
        with self._mutex:
            if not lease.status.released_at:
                self._leases[lease.key] = lease
            ticket = self._ticket_of.get(lease)
            self._queued_for = lease.key if ticket and ticket.claim else ""
            if eager and ticket and ticket.claim and not ticket.turn_ends:
                self._begin_turn(ticket)
            self._leave(lease)

    def freed(self, lease: ManagedLease) -> None:
        """It has let go of the name, or given up waiting for it."""
        with self._mutex:
            if lease in self._ticket_of:
                self._leave(lease)
            if self._leases.get(lease.key) is lease:
                del self._leases[lease.key]
            if lease.status.granted_at:
                self._last_freed = lease.key, self._runtime.now()
                for ticket in self._tickets.get(lease.key, ()):
                    if ticket.position.is_head:
                        ticket.wake_first()

    def end_turns(self) -> None:
        with self._mutex:
            for ticket in [ticket for tickets in self._tickets.values() for ticket in tickets if not ticket.waiters]:
                self._retire(ticket)

    def _leave(self, lease: ManagedLease) -> None:
        if ticket := self._ticket_of.get(lease):
            was_behind = len(ticket.waiters) > 1 and lease in ticket.waiters and ticket.first() is not lease
            ticket.waiters.pop(lease, None)
            if not ticket.waiters:
                if not ticket.turn_ends or self._runtime.now() >= ticket.turn_ends:
                    self._retire(ticket)
            elif not was_behind:
                ticket.wake_first()
            del self._ticket_of[lease]

    def _begin_turn(self, ticket: Ticket) -> None:
        if ticket.position.is_head:
            now = self._runtime.now()
            self._runtime.timers.call_at(now + TURN / 4, partial(self._check_turn, ticket))
            ticket.turn_ends = now + TURN

    def _check_turn(self, ticket: Ticket) -> None:
        with self._mutex:
            now, key = self._runtime.now(), ticket.key
            if now < ticket.turn_ends and (ticket.waiters or key in self._leases or self.has_just_freed(key, now)):
                self._runtime.timers.call_at(min(now + TURN / 4, ticket.turn_ends), partial(self._check_turn, ticket))
            elif not ticket.waiters:
                self._retire(ticket)

    def _retire(self, ticket: Ticket) -> None:
        if ticket.claim:
            # The reservation goes first: the ticket's going wakes the next head, which needs it.
            self._sessions.abandon(ticket.reservation, ticket.claim, ticket.preemption)
        if ticket in (tickets := self._tickets.get(ticket.key, [])):
            tickets.remove(ticket)
        if not tickets:
            self._tickets.pop(ticket.key, None)
