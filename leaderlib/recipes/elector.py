"""Long-lived leadership of one name."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import TypeVar

from leaderlib import forks, records
from leaderlib.checks import check_int, finished, is_async
from leaderlib.contract import Record
from leaderlib.core.engine import Engine
from leaderlib.core.lease import Block, Lease, ManagedLease, patience
from leaderlib.core.lease.block import entered
from leaderlib.core.runtime import FOREVER, Driver, Flag, Stopped, run
from leaderlib.core.waiting import Options
from leaderlib.core.waiting.tickets import MAX_PRIORITY
from leaderlib.durations import Duration
from leaderlib.errors import Busy, Deadlock, LeaseLost
from leaderlib.events import call_quietly, log
from leaderlib.holder import Holder
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.health import Health
from leaderlib.recipes.observer import Observer
from leaderlib.records import holder_of

T = TypeVar("T")
Callback = Callable[[Lease], object]


class Elector:
    """One candidate for one name. Each blocking method has an asyncio twin with an `a` in front."""

    def __init__(
        self,
        engine: Callable[[], Engine],
        name: str,
        key: str,
        value: str = "",
        priority: int = 0,
        healthy: Callable[[], object] | None = None,
    ) -> None:
        check_int(priority, "priority")
        if abs(priority) > MAX_PRIORITY:
            raise ValueError(f"priority must be from {-MAX_PRIORITY:,} to {MAX_PRIORITY:,}, not {priority:,}")
        if healthy is not None and (not callable(healthy) or is_async(healthy)):
            raise TypeError("healthy must be a plain function that takes no arguments")
        self.name = name
        self._key = key
        self._engine = engine
        self._value = records.check_text(value, "value", records.MAX_VALUE_BYTES)
        self._priority = priority
        self._health = Health(name, healthy)
        self._lease: Lease | None = None
        self._campaign: Campaign | None = None
        self._elected = Flag()
        self._term_over = Flag()
        self._stopped = Flag()
        """Each of these flags is replaced when it is next needed, so it tells of one occasion."""

    def __repr__(self) -> str:
        return f"<Elector {self.name!r}{' leading' if self.is_leader else ''}>"

    @property
    def is_leader(self) -> bool:
        """Whether this elector's lease is valid at this instant."""
        return self._lease is not None and self._lease.valid

    # Leading once

    def try_acquire(self) -> Lease | None:
        """The lease, or None while another leads or this one is not healthy. Raises Unavailable in an outage."""
        return run(self._try_acquire(self._engine().runtime.blocking))

    async def atry_acquire(self) -> Lease | None:
        return await self._try_acquire(self._engine().runtime.on_loop)

    def acquire(self, timeout: Duration | None = None) -> Lease:
        """Wait for the lease, and raise Busy after `timeout`. A leader gets the lease that it has.

        Under `run` or `start` it waits for the campaign to win. A `stop` meanwhile ends the wait with Busy.
        """
        return run(self._acquire(self._engine().runtime.blocking, patience(timeout)))

    async def aacquire(self, timeout: Duration | None = None) -> Lease:
        return await self._acquire(self._engine().runtime.on_loop, patience(timeout))

    def resign(self) -> None:
        """Step down. Under `run` or `start` the work first gets a TTL to stop, and the campaign goes on."""
        run(self._resign(self._engine().runtime.blocking))

    async def aresign(self) -> None:
        await self._resign(self._engine().runtime.on_loop)

    async def _try_acquire(self, driver: Driver) -> Lease | None:
        try:
            return await self._acquire(driver, 0)
        except Busy:
            return None

    async def _acquire(self, driver: Driver, timeout: float) -> Lease:
        engine, stopped = self._engine(), self._stopped
        end = engine.runtime.now() + timeout
        if self._campaign and self._campaign.running:
            return await self._await_campaign(self._campaign, driver, end)
        if last := self._lease:
            if not last.should_stop:
                return last
            await last._managed.release(driver)  # asking again says that the work under that lease is over
        while await self._health.wait(engine, driver, end, stopped):
            lease = engine.new_lease(self.name, self._key, scoped=False)
            try:
                stopped.listen(lease.ask_to_stop)
                return await self._win(engine, driver, Lease(lease), max(end - engine.runtime.now(), 0))
            except BaseException as error:
                lease.abandon()
                if not isinstance(error, Stopped):
                    raise
            finally:
                stopped.unlisten(lease.ask_to_stop)
        if stopped.is_set:
            raise Busy(f"this elector for {self.name!r} was stopped while it waited")
        raise Busy(f"this elector for {self.name!r} is not healthy", await self._leader(driver))

    async def _await_campaign(self, campaign: Campaign, driver: Driver, end: float) -> Lease:
        """An elector is one candidate, so it must not compete with its own campaign."""
        engine, leader, asked = campaign.engine, None, False
        while True:
            elected, lease = self._elected, self._lease
            if lease and lease.valid:
                return lease
            if campaign.is_set:
                raise Busy(f"this elector for {self.name!r} was stopped while it waited")
            if campaign.waits_for_caller(driver) and end == FOREVER:
                raise Deadlock(f"the campaign for {self.name!r} cannot win while this caller waits for it", [self.name])
            if await driver.sleep(end - engine.runtime.now(), elected, campaign):
                continue
            if asked:
                raise Busy(f"this elector's campaign for {self.name!r} has not won yet", leader)
            asked, leader = True, await self._leader(driver)
            if not leader or leader.identity == engine.identity:  # it may be about to
                end = engine.runtime.now() + engine.service.call_timeout

    async def _win(self, engine: Engine, driver: Driver, public: Lease, timeout: float) -> Lease:
        lease = public._managed
        body = records.dump(identity=engine.identity, value=self._value, priority=self._priority)
        self._health.monitor(engine, lease)
        await engine.acquire(lease, driver, Options(timeout, None, body, self._priority, retry_forever=lease.scoped))
        self._lease = public
        if lease.status.asked_to_stop:  # after the line above, so that a `stop` is seen here or finds the lease
            raise Stopped
        elected, self._elected = self._elected, Flag()
        elected.set()
        self._log("elected", lease)
        return public

    async def _resign(self, driver: Driver) -> None:
        if not self._lease or (lease := self._lease._managed).runtime.inherited:
            return
        term_over = self._term_over
        lease.ask_to_stop()
        if not lease.scoped or any(block.lease is lease for block in entered()):
            if lease.remaining() and not lease.scoped:
                self._log("resigned as", lease)
            await lease.release(driver)
        elif self._campaign and not lease.status.released_at and not self._campaign.waits_for_caller(driver):
            await driver.sleep(lease.session.deadline.ttl, term_over)
            lease.lose("its work did not stop within a TTL of resign()")  # nothing, if it has been released

    def _log(self, what: str, lease: ManagedLease) -> None:
        """A `stop` in a signal handler waits for the campaign, and may have interrupted a log handler."""
        message = f"{what} leader of {self.name!r} (token {lease.claim.token})"
        if not lease.scoped:
            log.info("%s", message)
        elif log.isEnabledFor(logging.INFO):
            self._engine().reporter.log_later(logging.INFO, message)

    # Watching

    def leader(self) -> Holder | None:
        """Who leads now. It needs no candidacy."""
        return run(self._leader(self._engine().runtime.blocking))

    async def aleader(self) -> Holder | None:
        return await self._leader(self._engine().runtime.on_loop)

    def observe(self) -> Iterator[Holder | None]:
        """The current leader, or None, and then each change. It may skip a leader, but never goes back to one."""
        return self._observer().follow()

    def aobserve(self) -> AsyncIterator[Holder | None]:
        return self._observer().afollow()

    async def _leader(self, driver: Driver) -> Holder | None:
        engine = self._engine()
        engine.service.check_open()
        return next(
            map(holder_of, records.alive(await engine.service.ask(driver, engine.service.read, self._key))), None
        )

    def _observer(self) -> Observer[Holder | None]:
        current: Holder | None = None
        highest = 0

        def newest(found: list[Record]) -> Holder | None:
            nonlocal current, highest
            if not records.alive(found):
                current = None
            elif found[0].token >= highest:
                current, highest = holder_of(found[0]), found[0].token
            return current

        return Observer(self._engine, self._key, newest)

    # Leading whenever possible

    def run(self, work: Callable[[Lease], T]) -> T | None:
        """Call `work(lease)` whenever elected, riding out outages; it should return once `lease.should_stop`.

        Returns its result if it ends of its own accord, or None after `stop`. Its exception resigns and goes on to
        the caller. Raises ConfigError for a refused login or an unsafe server, but only at first contact.
        """
        if is_async(work):
            raise TypeError("run takes a plain function: for a coroutine function, use arun")

        async def lead(lease: Lease) -> T:
            return finished(work(lease))

        campaign = self._begin()
        return run(campaign.conduct(partial(self._keep_leading, campaign, campaign.engine.runtime.blocking, lead)))

    async def arun(self, work: Callable[[Lease], Awaitable[T]]) -> T | None:
        """Like `run`. A lost lease cancels `work`, and the campaign goes on."""

        async def lead(lease: Lease) -> T:
            if not isinstance(steps := work(lease), Awaitable):
                raise TypeError("arun takes a coroutine function: for a plain one, use run or start")
            return await steps

        campaign = self._begin()
        driver = campaign.engine.runtime.on_loop
        return await campaign.conduct(partial(self._keep_leading, campaign, driver, lead, cancel=True))

    def start(self, on_elected: Callback | None = None, on_lost: Callback | None = None) -> None:
        """Campaign in the background. The callbacks strictly alternate, on threads of their own.

        At a step-down the lease stays valid until `on_lost` returns, so that it can drain. A ConfigError at first
        contact ends the campaign, and is logged.
        """
        if any(callback and is_async(callback) for callback in (on_elected, on_lost)):
            raise TypeError("start takes plain functions: for a coroutine function, run arun in a task")
        forks.check_may_run_in_background()
        engine = self._engine()
        driver = engine.runtime.on_loop

        async def lead(lease: Lease) -> None:
            began = not on_elected or await driver.call_user(call_quietly, on_elected, lease)
            if began:
                await lease._managed.wait_for_stop(driver, FOREVER)
            lease._managed.ask_to_stop()
            if on_lost:
                await driver.call_user(call_quietly, on_lost, lease)
            if not began and self._campaign:  # let another lead, rather than fail in a tight loop
                await lease._managed.release(driver)
                await driver.sleep(1, self._campaign)

        campaign = self._begin()
        campaign.spawn(campaign.conduct(partial(self._keep_leading, campaign, driver, lead)))

    def stop(self) -> None:
        """End `start`, `run` or a waiting `acquire`, wait for the work to drain, and resign."""
        run(self._stop(self._engine().runtime.blocking))

    async def astop(self) -> None:
        await self._stop(self._engine().runtime.on_loop)

    async def _stop(self, driver: Driver) -> None:
        stopped, self._stopped = self._stopped, Flag()
        stopped.set()
        if self._campaign and self._campaign.running:
            await self._campaign.stop(driver)
        if self._lease and not self._lease._managed.scoped:
            await self._resign(driver)

    def _begin(self) -> Campaign:
        if self.is_leader or (self._campaign and self._campaign.running):
            raise RuntimeError(f"this elector for {self.name!r} is already leading or campaigning: stop it first")
        self._campaign = Campaign(self._engine())
        return self._campaign

    async def _keep_leading(
        self, campaign: Campaign, driver: Driver, lead: Callable[[Lease], Awaitable[T]], *, cancel: bool = False
    ) -> T | None:
        while await self._health.wait(campaign.engine, driver, FOREVER, campaign):
            with campaign.leasing(self.name, self._key) as lease:
                block = Block(lease)
                self._term_over = Flag()
                try:
                    await self._win(campaign.engine, driver, block.public, FOREVER)
                except Stopped:
                    continue
                try:
                    result = await block.around(driver, partial(lead, block.public), cancel=cancel)
                except LeaseLost:
                    if not lease.status.loss or lease.runtime.inherited:
                        raise
                    continue
                finally:
                    self._term_over.set()
                    if not lease.status.loss:
                        self._log("resigned as", lease)
                if not lease.status.asked_to_stop:
                    return result
        return None
