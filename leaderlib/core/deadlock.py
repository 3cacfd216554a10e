"""Finds cycles of waiters, across processes, threads and tasks.

A waiter that holds other names publishes what it holds and what it waits for, and then follows the chain: the
name, its holder, what that holder waits for. What a waiter holds cannot change while it waits, so a chain that leads
back, twice, through the same records is a deadlock. Only the last to have joined it gives way.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from leaderlib import records
from leaderlib.clock import now
from leaderlib.contract import Record
from leaderlib.core.hold import Hold
from leaderlib.core.session import Session, Stake
from leaderlib.errors import Deadlock

if TYPE_CHECKING:
    from leaderlib.core.contest import Contest

KEY = "waits/all"
FIRST_CHECK = 0.2
"""A shorter wait costs the service nothing."""
MOST_HELD = 3000
"""As many claim ids as fit in a record."""


class Wait:
    def __init__(self, contest: Contest, held: list[Hold]) -> None:
        self.check_at = now() + FIRST_CHECK
        self._contest = contest
        self._held = held
        self._stake: Stake | None = None
        self._interval = FIRST_CHECK

    async def check(self) -> None:
        """Raises Deadlock if this waiter is the victim of a cycle."""
        contest = self._contest
        if not self._stake or self._stake.dropped_at or self._stake.owner.ended:
            self.withdraw()
            self._stake = await contest.engine.share(
                contest.driver, self._describe, until=contest.until, stop=contest.hold
            )
        cycle = await self._cycle(self._stake.id)
        if cycle and max(cycle, key=lambda wait: (wait.token, wait.id)).id == self._stake.id:
            await contest.driver.sleep(0.05)  # time for a wait that has just ended to be withdrawn
            if [wait.id for wait in await self._cycle(self._stake.id)] == [wait.id for wait in cycle]:
                raise _deadlock(cycle)
        self._interval = min(2 * self._interval, contest.engine.watches.reread_interval())
        self.check_at = now() + self._interval

    def withdraw(self) -> None:
        if self._stake:
            self._stake.owner.abandon(self._stake)

    def _describe(self, session: Session) -> Stake:
        body = records.dump(
            identity=self._contest.engine.identity,
            wants=self._contest.hold.key,
            holds=[hold.stake.id for hold in self._held[:MOST_HELD]],
        )
        return session.stake(KEY, session.new_id(), body, shared=True)

    async def _cycle(self, own_id: str) -> list[Record]:
        """The waits from this one round to itself, or none."""
        ask, backend = self._contest.ask, self._contest.engine.backend
        waits = await ask(backend.read, KEY)
        by_claim = {claim: wait for wait in waits for claim in records.parse(wait.data).get("holds", ())}
        chain = [wait for wait in waits if wait.id == own_id]
        if not chain:  # an operator or a failover has removed it, so the next check publishes it again
            self.withdraw()
        while chain:
            holders = await ask(backend.read, records.parse(chain[-1].data)["wants"])
            following = by_claim.get(holders[0].id) if holders else None
            if following is chain[0]:
                return chain
            if following is None or following in chain:
                break
            chain.append(following)
        return []


def reentry(name: str) -> Deadlock:
    return Deadlock(f"{name!r} is already held by this thread or task: locks are not reentrant", [name])


def _deadlock(cycle: list[Record]) -> Deadlock:
    waits = [records.parse(wait.data) for wait in cycle]
    names = [records.name_of(wait["wants"]) for wait in waits]
    links = ", which waits for ".join(
        f"{name!r}, held by {holder['identity']!r}" for name, holder in zip(names[:-1], waits[1:], strict=True)
    )
    return Deadlock(
        f"deadlock: this caller waits for {links}, which waits for {names[-1]!r}, held by this caller. "
        f"Release and try again, or take the names together with lock_all",
        names,
    )
