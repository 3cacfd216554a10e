"""Getting one name. A pure state machine: each state names what to do next, and each method reports how that went.

`waiter.py` does what the states ask for, and `tickets.py` explains the queue.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from enum import StrEnum, auto

from leaderlib import records
from leaderlib.contract import Record
from leaderlib.core.waiting import tickets


class State(StrEnum):
    BEHIND = auto()
    """Wait for the waiters of this process that are earlier on the same ticket."""
    TRYING = auto()
    """Claim the name as a newcomer: unless it is reserved."""
    READING_QUEUE = auto()
    TAKING_TICKET = auto()
    FOLLOWING = auto()
    """Wait for the queue to move."""
    READING_HOLDER = auto()
    """See whether the head is leaving the name free."""
    SKIPPING_HEAD = auto()
    CLAIMING = auto()
    """Claim the name as the head of the queue."""
    RESERVING = auto()
    PREEMPTING = auto()
    """Ask an elector of a lower priority to step down."""
    AT_HEAD = auto()
    """Wait for the holder to go."""
    READING_RESERVATION = auto()
    """The time is up, and the name is free but reserved. That counts only if the queue is moving."""
    PAUSING = auto()
    CLEARING_RESERVATION = auto()
    GRANTED = auto()
    BUSY = auto()


class Position:
    """What is known of one ticket. It belongs to the first waiter on that ticket, and passes to the next."""

    ticket_id = ""
    """Once it has been taken."""
    number = 0
    ahead: Sequence[str] = ()
    reserved = False
    reissue_at = math.inf
    """A ticket that serves many waiters is replaced now and then, or those behind it could take it for stalled."""
    contended = False
    """Whether another is known to have had the name."""
    tended_at = 0.0
    """When its first waiter last woke."""

    @property
    def is_head(self) -> bool:
        return bool(self.ticket_id) and not self.ahead


class Acquisition:
    state = State.BEHIND
    position: Position | None = None
    """Only while this waiter is the first on its ticket."""
    holder: Record | None = None
    """Who had the name at the last look."""
    rival: Record | None = None
    """A reservation that is in the way."""
    look_at = math.inf
    """When to look again, whether or not there is a hint."""
    watches_name = False
    """The second in a quiet queue does, to be there if the head misses the release."""
    was_refused = False

    _queue: Sequence[str] = ()
    """The other tickets, as last read."""
    # While following
    _neighbours = ("", "")
    """The head, and the ticket before ours. When either changes, the queue has moved."""
    _is_second = False
    """Whether all the tickets ahead are one process's."""
    _has_skipped = False
    """Those who should have removed that head did not, so the next may be dead too."""
    _holder_due = False
    _head_stalls_at = _rival_stalls_at = 0.0
    # At the head
    _claim_due = True
    """Whether the name may have changed since our last claim."""
    _reservations_left = 2
    """Tries until the next wait: one, and one after clearing a rival's away."""
    _blocker = _preempted = ""
    """The holders that last refused us, and that we last asked to step down."""

    def __init__(self, deadline: float, priority: int | None, *, eager: bool, expects_queue: bool) -> None:
        """A waiter is `eager` if its process has only just released the name."""
        self.deadline = deadline
        self._priority = priority
        self._eager = eager
        self._expects_queue = expects_queue

    # Inside the process

    def promoted(self, position: Position, now: float) -> None:
        self.position, position.tended_at = position, now
        if position.ticket_id:
            self._advance(now)
        else:
            self.state = State.READING_QUEUE if self._expects_queue and now < self.deadline else State.TRYING

    def impatient(self) -> None:
        """Its time is up, or the first on its ticket has had no answer from the service."""
        self.state = State.TRYING

    def merged(self) -> None:
        """The last ticket in the queue is this process's own, and this waiter has joined it."""
        self.position, self.state = None, State.BEHIND

    # Claims

    def granted(self, now: float) -> None:
        if self.position and self.position.is_head:
            self.position.reissue_at = min(self.position.reissue_at, now + tickets.GRACE / 2)
        self.state = State.GRANTED

    def refused(self, holder: Record | None, now: float) -> None:
        self.holder, position, as_newcomer = holder, self.position, self.state is not State.CLAIMING
        self._expects_queue, self.was_refused = False, True
        if position:
            position.contended = True
        if now >= self.deadline:
            self.state = State.BUSY if holder else State.READING_RESERVATION if as_newcomer else State.CLAIMING
        elif not position:
            self.state = State.BEHIND
        elif as_newcomer:
            self.state = State.READING_QUEUE
        else:
            before, self._blocker = self._blocker, holder.id if holder else ""
            self._claim_due = False
            if position.reserved and before and self._blocker not in {before, ""}:  # so we have been passed over
                position.reserved, self.state = False, State.READING_QUEUE
            else:
                self._lead(position)

    # The queue

    def queue_read(self, ids: Iterable[str], now: float, *, ticket_is_live: bool) -> None:
        position = self._own_position()
        queue, owner = sorted(filter(tickets.is_ticket, ids)), tickets.owner_of(position.ticket_id)
        self._queue = [id for id in queue if tickets.owner_of(id) != owner]
        expected, self._expects_queue = self._expects_queue, False
        if expected and not position.ticket_id and not self._queue:
            self.state = State.TRYING
        elif now < self.deadline and not (ticket_is_live and position.ticket_id in queue):
            # One that was passed over, or whose session has ended, goes back to where it was.
            last = 1 + max(map(tickets.number_of, self._queue), default=0)
            position.number, position.reserved = min(position.number or last, last), False
            self.state = State.TAKING_TICKET
        else:
            position.ahead = [id for id in self._queue if id < position.ticket_id]
            self._advance(now)

    def ticket_taken(self, ticket: str, now: float) -> None:
        position = self._own_position()
        position.ticket_id, position.reissue_at, position.contended = ticket, math.inf, True
        position.ahead, self._preempted = [id for id in self._queue if id < ticket], ""
        self._advance(now)

    def woke(self, now: float, *, hinted: bool) -> None:
        """From FOLLOWING or AT_HEAD."""
        self._holder_due = not hinted or self.watches_name or now >= self.look_at
        self._reservations_left, self._own_position().tended_at = 2, now
        # An elector at the head may have been overtaken by one of a higher priority.
        if now >= self.deadline or (self.state is State.AT_HEAD and hinted and self._priority is None):
            self._advance(now)
        else:
            self.state = State.READING_QUEUE

    def holder_read(self, holder: Record | None, now: float, round_trip: float) -> None:
        self.holder, self.state = holder, State.FOLLOWING
        if holder:
            self._head_stalls_at, self.look_at, self.watches_name = 0.0, math.inf, self._is_second
        elif not self._head_stalls_at:
            self._head_stalls_at = self.look_at = now + tickets.grace(self._neighbours[0], round_trip)
        elif now >= self._head_stalls_at:
            self.state = State.SKIPPING_HEAD

    def stalled_tickets(self) -> list[str]:
        """The head, and the others of its process, which would each stall the queue in turn."""
        position = self._own_position()
        head, process = position.ahead[0], tickets.process_of(position.ahead[0])
        if process == tickets.process_of(position.ticket_id):
            return [head]
        return [id for id in reversed(self._queue) if tickets.process_of(id) == process]

    def head_skipped(self) -> None:
        self._has_skipped, self._holder_due, self.state = True, False, State.READING_QUEUE

    def preempted(self) -> None:
        self._preempted, self.state = self._blocker, State.AT_HEAD

    # Reservations

    def reserved(self, *, won: bool, rival: Record | None) -> None:
        """Neither, if the service would not say. The queue works without a reservation, only less fairly."""
        position = self._own_position()
        position.reserved = won
        self._reservations_left = self._reservations_left - 1 if rival else 0
        if rival and self._reservations_left:  # it is cleared away only if we are still the head
            self.rival, self.state = rival, State.READING_QUEUE
        else:
            self._lead(position)

    def reservation_read(self, reservation: Record | None, now: float, round_trip: float) -> None:
        before, self.rival = self.rival if self._rival_stalls_at else None, reservation
        if not reservation:
            self._rival_stalls_at, self.state = 0.0, State.TRYING
        elif not before:
            self._rival_stalls_at, self.state = now + tickets.grace(reservation.id, round_trip), State.PAUSING
        elif reservation.id != before.id:
            self.state = State.BUSY
        else:
            self.state = State.CLEARING_RESERVATION if now > self._rival_stalls_at else State.PAUSING

    def paused(self) -> None:
        """It may have become the first on its ticket meanwhile, and then the reservation may be its own."""
        self.state = State.BEHIND

    def reservation_cleared(self, now: float) -> None:
        self.rival, self._rival_stalls_at = None, 0.0
        self._advance(now)

    # What comes next

    def _advance(self, now: float) -> None:
        position = self.position
        if not position or now >= self.deadline:
            self.state = State.CLAIMING if position and position.is_head else State.TRYING
        elif position.ahead:
            self._follow(position, now)
        elif now >= position.reissue_at:
            self.state = State.TAKING_TICKET
        else:
            self._neighbours, self._claim_due, self.look_at = ("", ""), True, position.reissue_at
            self._lead(position)

    def _follow(self, position: Position, now: float) -> None:
        position.reserved, position.reissue_at, self.rival, self._blocker = False, math.inf, None, ""
        head, before = position.ahead[0], position.ahead[-1]
        if (head, before) != self._neighbours:
            self._neighbours, self._head_stalls_at = (head, before), 0.0
            self._is_second = all(tickets.process_of(id) == tickets.process_of(head) for id in position.ahead)
            self.look_at = now + tickets.GRACE if self._is_second or self._has_skipped else math.inf
            self.watches_name = self._has_skipped = False
        self.state = State.READING_HOLDER if self._holder_due else State.FOLLOWING

    def _lead(self, position: Position) -> None:
        if self.rival:
            self.state = State.CLEARING_RESERVATION
        # An eager waiter reserves even a free name, so that its process can keep coming back for a turn.
        elif not position.reserved and self._reservations_left and (self._eager or not self._claim_due):
            self.state = State.RESERVING
        elif self._claim_due:
            self.state = State.CLAIMING
        else:
            self.state = State.PREEMPTING if self._outranks_holder() else State.AT_HEAD

    def _outranks_holder(self) -> bool:
        if self._priority is None or not self.holder or self.holder.id == self._preempted:
            return False
        theirs = records.parse(self.holder.data, priority=int).get("priority")
        return theirs is not None and theirs < self._priority

    def _own_position(self) -> Position:
        assert self.position, "only the first on a ticket gets beyond TRYING"
        return self.position
