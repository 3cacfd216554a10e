"""Serving a job: running each slot as it comes. No answer from the service ends it, and no failure of the job."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from leaderlib.core.reporter import Throttle
from leaderlib.core.runtime import FOREVER, Driver
from leaderlib.core.waiting import Options
from leaderlib.core.waiting.tickets import sibling
from leaderlib.errors import LeaseLost, Unavailable
from leaderlib.events import Event, log
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.jobs import history
from leaderlib.recipes.jobs.attempt import Body
from leaderlib.recipes.jobs.history import BadHistory
from leaderlib.recipes.jobs.runner import Runner, Schedule
from leaderlib.recipes.jobs.slots import EARLY


class Server(Runner[Any]):
    raises_failure = False

    def __init__(
        self, campaign: Campaign, driver: Driver, schedule: Schedule, body: Body[Any], *, cancel: bool
    ) -> None:
        super().__init__(campaign.engine, driver, schedule, body, cancel=cancel, stop=campaign)
        self._campaign = campaign
        self._servers_key = sibling("servers", self.key)
        self._began = self._woke = self.wall_clock()
        self._is_new = True
        self._ahead_of_peers = False
        self._reports = Throttle()

    async def run(self) -> None:
        """Until the campaign is stopped. Raises ConfigError only for a refusal at first contact."""
        await self._campaign.conduct(self._serve)

    async def _serve(self) -> None:
        while not self.stop.is_set:
            with self._campaign.leasing(self.name, self._servers_key) as presence:
                await self.engine.acquire(presence, self.driver, Options(shared=True, retry_forever=True))
                try:
                    await self._step()
                    while presence.remaining() and not self.stop.is_set:
                        await self._step()
                finally:
                    await presence.release(self.driver)

    async def _step(self) -> None:
        """Run what is owed, or sleep until there may be something to do."""
        try:
            if self._is_new:
                await self._join()
            await self.look(FOREVER)
            coming = self.slots.after(self.wall_clock())
            if self.is_settled(due := self.due()):
                await self.sleep_until(coming)
            elif delay := self.delay(due):
                await self.sleep(min(delay, 1))
            else:
                await self.run_under_lock(Options(retry_forever=True))
        except (BadHistory, LeaseLost, Unavailable) as error:
            if self.engine.runtime.inherited:
                raise
            if not isinstance(error, LeaseLost):  # the log has that already
                self._report(error)
            period = self.slots.after(moment := self.wall_clock()) - self.slots.current(moment)
            await self.sleep(min(period.total_seconds() / 4, 1))  # a peer gets the next attempt
        self._ahead_of_peers, self._woke = False, self.wall_clock()

    def due(self) -> list[datetime]:
        current = self.slots.current(moment := self.wall_clock())
        if self._ahead_of_peers:
            return self._since_last(current)
        # A slot that this server woke for is not missed just because the next began on its way to the lock.
        meant = self.slots.current(self._woke)
        slots = {meant, current} if abs(moment - self._woke) < min((current - meant) / 2, EARLY) else {current}
        return sorted(slot for slot in slots if self.last or slot > self._began)

    async def _join(self) -> None:
        """Take up a delay that is under way, and find out if slots that look missed are only not yet due for peers."""
        engine, driver = self.engine, self.driver
        found = await history.load(engine, driver, self.key, until=FOREVER, stop=self.stop)
        ended = found.run.ended if found else None
        self.saw(found, age=max((self.wall_clock() - ended).total_seconds(), 0) if ended else 0)
        self._is_new = False
        if len(due := self._since_last(self.slots.current(self.wall_clock()))) < 2:
            return
        if (
            len(await engine.service.ask(driver, engine.service.ids, self._servers_key, until=FOREVER, stop=self.stop))
            < 2
        ):
            return
        await self.sleep(1.5 * (due[1] - due[0]).total_seconds())
        await self.look(FOREVER)
        self._ahead_of_peers = self.last != found

    def _since_last(self, current: datetime) -> list[datetime]:
        """The slots that the last runner would have gone on to, up to `current`, if clocks can explain the gap."""
        if not self.last or current - (last := self.last.run).slot > EARLY:
            return [current]
        slots, slot = [], max(self.slots.after(last.slot), self.slots.current(last.ended or last.slot))
        while slot < current:
            slots.append(slot)
            slot = self.slots.after(slot)
        return [*slots, current]

    def _report(self, error: Exception) -> None:
        if self._reports.allows(str(error), self.now()):
            if isinstance(error, BadHistory):
                log.error("%s; no slot runs until then", error)
                self.engine.reporter.emit(Event("refused", None, None, 0.0, str(error)))
            else:
                log.warning("the job %r could not read or write its history: %s; trying again", self.name, error)
