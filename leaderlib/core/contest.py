"""Claiming a name and waiting for it, within the caller's timeout."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from leaderlib.clock import now
from leaderlib.contract import Claim, NotYet, Record, SessionGone
from leaderlib.core.block import held_here
from leaderlib.core.deadlock import Wait, reentry
from leaderlib.core.drivers import FOREVER, Bell, Driver
from leaderlib.core.hold import Hold
from leaderlib.core.queue import GRACE, Place, sibling
from leaderlib.core.retry import Stopped
from leaderlib.core.session import Session, Stake
from leaderlib.errors import Busy
from leaderlib.events import log
from leaderlib.records import holder_of

if TYPE_CHECKING:
    from leaderlib.core.acquisition import Terms

T = TypeVar("T")


class Contest:
    holder: Record | None = None
    """Who had the name at the last look."""
    _waiting = False
    """Whether another is known to have the name, so that an outage is ridden out."""
    _delayed_until = 0.0
    _remind_at = 0.0
    _topics: frozenset[str] = frozenset()
    _wait: Wait | None = None
    _bell: Bell

    def __init__(self, hold: Hold, driver: Driver, terms: Terms) -> None:
        self.hold = hold
        self.engine = hold.engine
        self.driver = driver
        self.terms = terms
        self.next_key = sibling("next", hold.key)

    @property
    def until(self) -> float:
        """When an outage is given up on."""
        if self.terms.tireless:
            return FOREVER
        patience = self.engine.connect_timeout
        end = max(self.hold.started_at, self._delayed_until) + patience
        if self._waiting:  # however little of the timeout is left, one failed request is no outage
            end = max(end, self.hold.started_at + self.terms.timeout, now() + min(patience, 0.25))
        return end

    async def ask(self, request: Callable[..., T], *arguments: object) -> T:
        return await self.engine.ask(self.driver, request, *arguments, until=self.until, stop=self.hold)

    async def claim_as_newcomer(self) -> bool:
        """Claim the name unless the head of its queue has reserved it."""
        return await self.claim(None if self.hold.key in self.engine.turns else self.next_key)

    async def claim(self, unless: str | None) -> bool:
        """Whether it won. If not, `holder` says who has the name, if anyone."""
        hold, engine = self.hold, self.engine
        stake: Stake | None = getattr(hold, "stake", None)
        while True:
            session = engine.session
            if session is None or not session.deadline.remaining(now()):
                session = await self.ask(engine.live_session)
            # The same id serves every try, so that one whose reply was lost is recognised.
            if stake is None or stake.owner is not session or stake.dropped_at:
                if stake:
                    stake.owner.abandon(stake)
                stake = hold.stake = session.stake(
                    hold.key, session.new_id(), self.terms.body or engine.body, hold=hold
                )
            try:
                record = await engine.ask(self.driver, session.claim, stake, unless, until=self.until, stop=hold)
            except SessionGone:
                self._check_stop()
                continue
            except NotYet as delay:
                await self._sit_out(delay)
                continue
            if record and record.id == stake.id:
                if hold.grant(self.terms.max_hold):
                    return True
                session.abandon(stake)
            elif record and (orphan := self._own_orphan(record, session)):
                await self.ask(engine.backend.release, orphan)
            else:
                self.holder = record
                self._waiting = True
                return False

    def _own_orphan(self, record: Record, current: Session) -> Stake | None:
        """A claim that this process no longer wants is not another holder."""
        sessions = {current, *self.engine.sessions.copy()}
        return next((stake for session in sessions if (stake := session.orphans.get(record.id))), None)

    async def _sit_out(self, delay: NotYet) -> None:
        """Whatever the timeout: Busy must always mean that another has the job."""
        if now() >= self._remind_at:
            self._remind_at = now() + 30
            log.warning("waiting%s for %r: %s", f" {delay.seconds:.0f} s" * (delay.seconds > 1), self.hold.name, delay)
        await self.driver.sleep(min(delay.seconds, 1), self.hold, self.engine.closing)
        self._delayed_until = now()
        self._check_stop()

    # Waiting

    async def wait(self, first: bool) -> None:
        """Return once the name is granted."""
        hold, engine = self.hold, self.engine
        self._bell = hold.bell = self.driver.bell()
        try:
            for flag in hold, engine.closing:
                flag.listen(self._bell.ring)
            held = held_here(hold)
            if any(other.key == hold.key for other in held) or self._is_blocked_by_own_thread():
                raise reentry(hold.name)
            if held:
                self._wait = Wait(self, held)
            if not first:
                await self._wait_in_line()
                if self.time_left() > 0 and await self.claim_as_newcomer():
                    return
            if self.time_left() <= 0 or not await Place(self).wait():
                await self._last_try(first and not self.terms.timeout)
        finally:
            hold.bell = None
            for flag in hold, engine.closing:
                flag.unlisten(self._bell.ring)
            if self._wait:
                self._wait.withdraw()
            if self._topics:  # ending a watch takes time that the new holder should not wait for
                engine.alarms.set(now() + 0.001, self.watch)

    def _is_blocked_by_own_thread(self) -> bool:
        """For holders outside the caller's context: an elector's `acquire`, or a task on the loop that it blocks."""
        hold, session = self.hold, self.engine.session
        if hold.task or not hold.in_block or self.terms.timeout < FOREVER or self.terms.tireless:
            return False
        stake = session.stakes.get(self.holder.id) if session and self.holder else None
        other = stake.hold if stake else self.engine.lines.first(hold.key)
        if not other or not other.granted_at or other.freed or other.thread != hold.thread:
            return False
        # A block that a pool's thread has entered may be left on another, so only a loop's thread is sure to be stuck.
        asyncio = sys.modules.get("asyncio")
        return not other.in_block or bool(asyncio and asyncio._get_running_loop())

    def time_left(self) -> float:
        return self.hold.started_at + self.terms.timeout - now()

    def watch(self, *topics: str) -> None:
        """Let these topics, and no others, end a `pause`."""
        before, self._topics = self._topics, frozenset(topics)
        for topic in self._topics - before:
            self.engine.watches.add(topic, self._bell)
        for topic in before - self._topics:
            self.engine.watches.remove(topic, self._bell)

    async def pause(self, seconds: float) -> bool:
        """Wait for a hint, and say whether one came. The timeout cuts it short."""
        end = now() + min(seconds, self.time_left())
        while True:
            rang = await self._bell.wait(min(end, self._wait.check_at if self._wait else end) - now())
            self._check_stop()
            if self._wait and now() >= self._wait.check_at:
                await self._wait.check()
            if rang or now() >= end:
                return rang

    def _check_stop(self) -> None:
        self.engine.check_open()
        if self.hold.asked:
            raise Stopped

    async def _wait_in_line(self) -> None:
        """Wait behind this process's other threads and tasks."""
        hold, engine = self.hold, self.engine
        while (ahead := engine.lines.first(hold.key)) is not hold and self.time_left() > 0:
            self._waiting |= bool(ahead and ahead.granted_at) or engine.outages.reached_at > hold.started_at
            if self._waiting:
                await self.pause(FOREVER)
            elif not await self.pause(engine.call_timeout) and engine.outages.reached_at < hold.started_at:
                # The one ahead may be riding out an outage that this call has to report.
                await self.ask(engine.backend.read, hold.key)
        if not self._waiting and engine.outages.reached_at > hold.started_at:
            self._delayed_until = now()

    async def _last_try(self, just_tried: bool) -> None:
        """The time is up: take the name, or raise Busy with who has it at this moment."""
        hold = self.hold
        if (ahead := self.engine.lines.first(hold.key)) and ahead.granted_at and ahead.remaining():
            raise self._busy(Record(ahead.stake.id, ahead.stake.token, ahead.stake.data), "is held by")
        seen, since = "", now()
        while just_tried or not await self.claim_as_newcomer():
            just_tried = False
            if self.holder:
                raise self._busy(self.holder, "is held by")
            # It is free but reserved. That counts only if the queue is moving.
            for reservation in await self.ask(self.engine.backend.read, self.next_key):
                if seen and reservation.id != seen:
                    raise self._busy(reservation, "is about to pass to")
                seen = reservation.id
                if now() > since + GRACE:
                    await self.remove(self.next_key, reservation.id)
                    seen, since = "", now()
                else:
                    await self.driver.sleep(0.01)

    async def remove(self, key: str, id: str, *, shared: bool = False) -> None:
        """Remove another waiter's entry or reservation. At worst it loses its place."""
        await self.ask(self.engine.backend.release, Claim(self.hold.stake.session, key, id, shared=shared))

    def _busy(self, record: Record, relation: str) -> Busy:
        holder = holder_of(record)
        waited = f" (waited {self.terms.timeout:g} s)" if self.terms.timeout else ""
        return Busy(f"{self.hold.name!r} {relation} {holder.identity!r}{waited}", holder)
