"""Jobs that run once for each slot, however many servers call or serve them.

The name's lock stops overlap. Its durable value, written only under that lock's guard, says which slot ran last.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TypeVar

from leaderlib import history, records
from leaderlib.checks import check_count
from leaderlib.clock import now
from leaderlib.core.acquisition import Terms
from leaderlib.core.campaign import Campaign
from leaderlib.core.drivers import FOREVER, Driver, Flag
from leaderlib.core.engine import Engine
from leaderlib.core.hold import Hold
from leaderlib.core.queue import sibling
from leaderlib.core.retry import Stopped
from leaderlib.errors import ConfigError, LeaseLost, Unavailable
from leaderlib.events import log
from leaderlib.group import enrol
from leaderlib.history import Run
from leaderlib.lock import key_of, under_lock
from leaderlib.singletons import SKIPPED, Skipped
from leaderlib.slots import EARLY, Slots

R = TypeVar("R")
Body = Callable[[Hold], Awaitable[R]]
Due = Callable[[Run | None], list[datetime]]

TOO_FAR_AHEAD = timedelta(minutes=5)
HOPELESSLY_AHEAD = timedelta(days=1)


class Failure(Exception):
    """A job's failure that needs no traceback in the log."""


class _Logged(Exception):
    """A served job has failed, and the log has said so."""


def _wall() -> datetime:
    return datetime.now(UTC)


async def _sleep_until(driver: Driver, moment: datetime, stop: Flag) -> None:
    """In short naps, because the wall clock may be stepped. One that is stepped back ends the sleep."""
    longest = (moment - _wall()).total_seconds()
    while 0 < (left := (moment - _wall()).total_seconds()) <= longest + 1 and not stop.is_set:
        await driver.sleep(min(left, 1), stop)


async def reset(engine: Engine, driver: Driver, name: str, timeout: float) -> None:
    """Forget a job's history. Raises Busy while it runs."""
    await under_lock(engine, driver, name, Terms(timeout), lambda hold: _store(hold, driver, records.dump()))


async def _store(hold: Hold, driver: Driver, value: str) -> None:
    engine = hold.engine
    until = now() + max(hold.remaining(), engine.connect_timeout) * engine.backend.retry_outages
    if not await engine.ask(driver, engine.backend.store, hold.stake, value, until=until):
        hold.lose("its record is gone from the service")
        raise hold.error()


class Schedule:
    """The steps of a job, for both drivers."""

    def __init__(self, engine: Callable[[], Engine], name: str, slots: Slots, attempts: int) -> None:
        check_count(attempts, "attempts")
        self.engine = engine
        self.name = name
        self.key = key_of(name)
        self.slots = slots
        self.attempts = attempts
        self.campaigns: list[Campaign] = []

    async def once(
        self, driver: Driver, body: Body[R], *, cancel: bool = False, timeout: float = 0, stop: Flag | None = None
    ) -> R | Skipped:
        """Run the slot that is meant, unless it is done. Raises Busy if another has the job."""
        engine = self.engine()
        slot = self.slots.meant(_wall())
        await _sleep_until(driver, slot, stop or engine.closing)
        if stop and stop.is_set:
            raise Stopped
        engine.check_open()
        last = await self._load(engine, driver, None, stop)
        if error := self._clock_error(last, TOO_FAR_AHEAD):
            raise error
        if not self._pending(last, [slot]):
            if last and last.outcome == "failed":
                log.warning("the job %r has failed all %d attempts for %s", self.name, last.attempt, last.slot)
            return SKIPPED
        steps = partial(self._run, driver, lambda _: [slot], body)
        return await under_lock(engine, driver, self.name, Terms(timeout), steps, stop=stop, cancel=cancel)

    async def serve(
        self, driver: Driver, body: Body[object], *, cancel: bool = False, stop: Flag | None = None
    ) -> None:
        campaign = Campaign(self.engine())
        if stop:
            stop.listen(campaign.set)
        self.campaigns.append(campaign)
        try:
            await campaign.conduct(partial(self._serve, campaign, driver, body, cancel))
        finally:
            self.campaigns.remove(campaign)

    async def _serve(self, campaign: Campaign, driver: Driver, body: Body[object], cancel: bool) -> None:
        engine, warned_of = campaign.engine, None
        began = woke = _wall()

        def due(last: Run | None) -> list[datetime]:
            current = self.slots.current(moment := _wall())
            if in_step:
                return self._since(last, current)
            # A slot that this server woke for is not missed just because the next began on its way to the lock.
            meant = self.slots.current(woke)
            slots = {meant, current} if abs(moment - woke) < min((current - meant) / 2, EARLY) else {current}
            return sorted(slot for slot in slots if last or slot > began)

        with campaign.hold(self.name, sibling("servers", self.key)) as presence:
            await enrol(presence, driver, engine.body, campaign)
            in_step = await self._is_ahead_of_peers(campaign, driver, presence)
            while not campaign.is_set:
                last, coming = await self._load(engine, driver, FOREVER, campaign), self.slots.after(_wall())
                if error := self._clock_error(last, HOPELESSLY_AHEAD):
                    raise error
                if (error := self._clock_error(last, TOO_FAR_AHEAD)) and last != warned_of:
                    warned_of = last  # one clock's brief jump must not end the service on every server
                    log.error("%s; no slot runs until then", error)
                if self._pending(last, due(last)):
                    await self._take_turn(campaign, driver, due, body, cancel)
                else:
                    await _sleep_until(driver, coming, campaign)
                in_step, woke = False, _wall()
            await presence.release(driver)

    async def _take_turn(self, campaign: Campaign, driver: Driver, due: Due, body: Body[object], cancel: bool) -> None:
        """Waiting for the lock while a peer runs the slot is what makes the takeover immediate."""

        async def logged(hold: Hold) -> object:
            try:
                return await body(hold)
            except Exception as error:
                if (
                    campaign.engine.inherited
                    or isinstance(error, Stopped)
                    or (isinstance(error, LeaseLost) and hold.lost)
                ):
                    raise
                self._log_failure(error)
                raise _Logged from error

        steps = partial(self._run, driver, due, logged)
        try:
            await under_lock(
                campaign.engine, driver, self.name, Terms(tireless=True), steps, stop=campaign, cancel=cancel
            )
        except (_Logged, LeaseLost, Unavailable):
            if campaign.engine.inherited:
                raise
            period = self.slots.after(moment := _wall()) - self.slots.current(moment)
            await driver.sleep(min(period.total_seconds() / 4, 1), campaign)  # a peer gets the next attempt

    def _log_failure(self, error: Exception) -> None:
        if not isinstance(error, _Logged) and (this := history.current_run()):
            text = f"attempt {this.attempt} of {self.attempts} for {this.slot}"
            log.error("the job %r failed in %s: %s", self.name, text, error, exc_info=not isinstance(error, Failure))

    async def _is_ahead_of_peers(self, campaign: Campaign, driver: Driver, presence: Hold) -> bool:
        """Whether slots that look missed are only not yet due for peers whose clocks are behind this one."""
        engine = campaign.engine
        last = await self._load(engine, driver, FOREVER, campaign)
        if len(due := self._since(last, self.slots.current(_wall()))) < 2:
            return False
        if len(await engine.ask(driver, engine.backend.ids, presence.key, until=FOREVER, stop=campaign)) < 2:
            return False
        await driver.sleep(1.5 * (due[1] - due[0]).total_seconds(), campaign)
        return await self._load(engine, driver, FOREVER, campaign) != last

    def _since(self, last: Run | None, current: datetime) -> list[datetime]:
        """The slots that its runner would have gone on to, up to `current`, if clocks can explain the gap."""
        if not last or current - last.slot > EARLY:
            return [current]
        slots, slot = [], max(self.slots.after(last.slot), self.slots.current(last.ended or last.slot))
        while slot < current:
            slots.append(slot)
            slot = self.slots.after(slot)
        return [*slots, current]

    async def _load(self, engine: Engine, driver: Driver, until: float | None, stop: Flag | None = None) -> Run | None:
        return history.parse(await engine.ask(driver, engine.backend.load, self.key, until=until, stop=stop))

    def _clock_error(self, last: Run | None, tolerance: timedelta) -> ConfigError | None:
        if not last or last.slot <= _wall() + tolerance:
            return None
        return ConfigError(
            f"the job {self.name!r} last ran for {last.slot.isoformat()}, which is in the future, on {last.runner!r}: "
            f"correct that server's clock or this one's; if it was that one, call job.reset() or run `leaderlib reset`"
        )

    def _pending(self, last: Run | None, due: list[datetime]) -> list[tuple[datetime, int]]:
        """The slot and attempt of each run that is owed, an unfinished one first."""
        again = [(last.slot, last.attempt + 1)] if last and last.outcome != "done" else []
        fresh = [(slot, 1) for slot in due if not last or slot > last.slot]
        return [(slot, attempt) for slot, attempt in again + fresh if attempt <= self.attempts]

    async def _run(self, driver: Driver, due: Due, body: Body[R], hold: Hold) -> R | Skipped:
        last = await self._load(hold.engine, driver, None)
        slots = due(last)
        result: R | Skipped = SKIPPED
        while (pending := self._pending(last, slots)) and not hold.asked:
            if last and last.outcome != "done" and last.attempt >= self.attempts:
                log.error("the job %r gave up on %s after %d attempts", self.name, last.slot, last.attempt)
            slot, attempt = pending[0]
            last = Run(slot, attempt, hold.engine.identity, hold.stake.token, "running")
            this = last._replace(slot=slot.astimezone(self.slots.zone))
            await _store(hold, driver, records.dump(**history.to_json(this)))
            hold.check()
            token = history.running.set(this)
            try:
                result = await body(hold)
            except Exception as error:
                with contextlib.suppress(LeaseLost, Unavailable):  # left as running, it is tried again all the same
                    await self._record_end(hold, driver, this._replace(outcome="failed"))
                if len(pending) == 1 or hold.is_set or isinstance(error, Stopped):
                    raise
                self._log_failure(error)  # an old slot that keeps failing must not cost the new one its run
            else:
                await self._record_end(hold, driver, this._replace(outcome="done"))
                last = last._replace(outcome="done")
            finally:
                history.running.reset(token)
        return result

    async def _record_end(self, hold: Hold, driver: Driver, this: Run) -> None:
        hold.check()  # work that stopped because its lease was lost is not done
        await _store(hold, driver, records.dump(**history.to_json(this._replace(ended=_wall()))))
