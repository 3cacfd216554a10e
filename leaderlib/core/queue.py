"""Fairness between processes. The queue is advice: only the claim on the name itself grants anything.

A waiter takes a ticket, which is a shared claim, and watches only the ticket before its own. The head of the queue
reserves the name, which turns newcomers away, and claims it at each release. So a handover wakes two processes,
however many wait. A head that lets the free name lie is dead or frozen, and those behind it remove its ticket.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from leaderlib.clock import now
from leaderlib.contract import NotYet, Record, SessionGone
from leaderlib.core import requests
from leaderlib.core.session import Session, Stake
from leaderlib.records import parse

if TYPE_CHECKING:
    from leaderlib.core.contest import Contest

MAX_PRIORITY = 1_000_000

GRACE = 0.25
"""How long the head may leave the name free before it is passed over."""

TURN = 0.02
"""How long a process that keeps coming straight back for a name stays at the head. Each use is still a claim and a
release of its own, but one handover is shared among them."""

STRAIGHT_BACK = 0.0005

_TICKET = re.compile(r"\d{7}-(\d{12})-\w+")


def sibling(kind: str, key: str) -> str:
    """The key of another kind that belongs to `key`: `queue/x` for `lock/x`, `queue-partition/x` for `partition/x`."""
    return kind + key[4:] if key[:5] == "lock/" else f"{kind}-{key}"


class Place:
    """One waiter's place in the queue for a name."""

    def __init__(self, contest: Contest) -> None:
        self._contest = contest
        self._engine = engine = contest.engine
        self._key = contest.hold.key
        self._queue_key = sibling("queue", self._key)
        self._priority = contest.terms.priority
        self._eager = contest.hold.started_at < engine.lines.left_at(self._key) + STRAIGHT_BACK
        self._ticket: Stake | None = None
        self._reservation: Stake | None = None
        self._request: Stake | None = None
        self._ahead: list[str] = []

    async def wait(self) -> bool:
        """Whether the name was granted before the timeout."""
        if earlier := self._engine.turns.get(self._key):
            earlier.leave()
        try:
            await self._look()
            while self._contest.time_left() > 0:
                if self._ahead:
                    await self._follow()
                elif await self._lead():
                    self._engine.turns[self._key] = self
                    self._keep_turn(now() + TURN if self._eager else 0)
                    return True
        except BaseException:
            self.leave()
            raise
        self.leave()
        return False

    async def _look(self) -> None:
        """Find out who is ahead, with a new ticket if this waiter has none that stands."""
        contest, ticket = self._contest, self._ticket
        ids = [id for id in await contest.ask(self._engine.backend.ids, self._queue_key) if _TICKET.fullmatch(id)]
        if not ticket or ticket.id not in ids or ticket.owner.ended:
            self.leave()
            ids = [id for id in ids if not ticket or id != ticket.id]
            # Ids sort by priority, then by arrival, so the order needs no read of each record and no clock.
            number = 1 + max((int(id.split("-")[1]) for id in ids), default=0)
            prefix = f"{MAX_PRIORITY - (self._priority or 0):07}-{number:012}-"
            ticket = self._ticket = await self._share(self._queue_key, lambda session: prefix + session.new_id())
        self._ahead = sorted(id for id in ids if id < ticket.id)

    async def _share(self, key: str, make_id: Callable[[Session], str]) -> Stake:
        contest, body = self._contest, self._engine.body
        return await self._engine.share(
            contest.driver,
            lambda session: session.stake(key, make_id(session), body, shared=True),
            until=contest.until,
            stop=contest.hold,
        )

    async def _follow(self) -> None:
        """Wait until the head of the queue or the waiter before this one has changed."""
        contest = self._contest
        head, before = self._ahead[0], self._ahead[-1]
        if (stake := contest.hold.stake).unanswered:  # were it to land now, the head would wait for it for ever
            stake.owner.abandon(stake)
        topics = [f"{self._queue_key}/{before}"]
        pause = GRACE if head == before else self._engine.watches.until_next_look(contest.holder)
        stalled_at = 0.0
        while self._ahead[:1] == [head] and self._ahead[-1] == before:
            contest.watch(*topics)
            hinted = await contest.pause(pause)
            if contest.time_left() <= 0:
                return
            await self._look()
            if self._ahead[:1] != [head] or (hinted and self._key not in topics):
                continue
            asked_at = now()
            contest.holder = next(iter(await contest.ask(self._engine.backend.read, self._key)), None)
            if contest.holder:
                stalled_at, pause = 0.0, self._engine.watches.until_next_look(contest.holder)
                if head == before:  # second in a quiet queue: be there if the head misses the release
                    topics[1:] = [self._key]
            elif not stalled_at:
                pause = GRACE + 5 * (now() - asked_at)
                stalled_at = now() + pause
            elif now() >= stalled_at:
                await contest.remove(self._queue_key, head, shared=True)
                await self._look()

    async def _lead(self) -> bool:
        """As the head of the queue, claim the name at each hint. False if that has to be reconsidered."""
        contest = self._contest
        if self._eager:
            await self._reserve()
        while not self._ahead and contest.time_left() > 0:
            if await contest.claim(None):
                return True
            await self._reserve()
            if self._ahead:
                break
            await self._outrank(contest.holder)
            contest.watch(self._key)
            hinted = await contest.pause(
                self._engine.watches.until_next_look(contest.holder) if contest.holder else 0.005
            )
            # An elector may have been overtaken by one of a higher priority.
            if contest.time_left() > 0 and (not hinted or self._priority is not None):
                await self._look()
        self._drop_reservation()
        return False

    async def _reserve(self) -> None:
        contest, ticket = self._contest, self._ticket
        if not ticket or (self._reservation and self._reservation.token):
            return
        session = ticket.owner
        stake = self._reservation = self._reservation or session.stake(
            contest.next_key, session.new_id(), self._engine.body
        )
        with contextlib.suppress(SessionGone, NotYet):  # the queue works without it, only less fairly
            rival = await contest.ask(session.claim, stake, None)
            if rival and not stake.token:
                await self._look()
                if not self._ahead and self._reservation is stake:
                    await contest.remove(contest.next_key, rival.id)
                    await contest.ask(session.claim, stake, None)

    async def _outrank(self, holder: Record | None) -> None:
        """Ask an elector of a lower priority to step down."""
        if self._priority is None or not holder or (self._request and holder.id in self._request.id):
            return
        if self._request:
            self._request.owner.abandon(self._request)
            self._request = None
        theirs = parse(holder.data).get("priority")
        if isinstance(theirs, int) and theirs < self._priority:
            self._request = await self._share(requests.KEY, lambda _: requests.new_id("yield", holder.id))

    def _keep_turn(self, end: float) -> None:
        """Leave the queue when the turn is over or unused, and in any case off the winner's thread."""
        lines = self._engine.lines

        def check() -> None:
            if now() < end and (lines.first(self._key) or now() < lines.left_at(self._key) + STRAIGHT_BACK):
                self._keep_turn(end)
            else:
                self.leave()

        self._engine.alarms.set(min(now() + TURN / 4, end), check)

    def _drop_reservation(self) -> None:
        for stake in self._reservation, self._request:
            if stake:
                stake.owner.abandon(stake)
        self._reservation = self._request = None

    def leave(self) -> None:
        stakes = [self._reservation, self._ticket, self._request]
        self._reservation = self._ticket = self._request = None
        standing = [stake for stake in stakes if stake and stake.owner.drop(stake)]

        def release() -> None:
            # The reservation goes first: the ticket's going wakes the next head, which needs it.
            for stake in standing:
                stake.owner.release(stake, stake.dropped_at)
                with self._engine.lock:
                    if self._engine.turns.get(self._key) is self:
                        del self._engine.turns[self._key]

        if standing:
            self._engine.requests.submit(release)
