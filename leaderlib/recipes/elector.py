"""Long-lived leadership of one name."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from functools import partial
from typing import Any, TypeVar

from leaderlib import forks, records
from leaderlib.checks import check_int, finished, is_async
from leaderlib.clock import now
from leaderlib.contract import Record
from leaderlib.core.acquisition import Terms, acquire
from leaderlib.core.block import Block, entered
from leaderlib.core.drivers import FOREVER, THREAD, Driver, Flag, run
from leaderlib.core.engine import Engine
from leaderlib.core.hold import Hold
from leaderlib.core.lease import Lease, patience
from leaderlib.core.queue import MAX_PRIORITY
from leaderlib.core.retry import Stopped
from leaderlib.durations import Duration
from leaderlib.errors import Busy, LeaseLost
from leaderlib.events import call_quietly, log
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.health import Health
from leaderlib.recipes.observer import Observer
from leaderlib.records import Holder, holder_of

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
        self._term_over = Flag()

    def __repr__(self) -> str:
        return f"<Elector {self.name!r}{' leading' if self.is_leader else ''}>"

    @property
    def is_leader(self) -> bool:
        """Whether this elector's lease is valid at this instant."""
        return self._lease is not None and self._lease.valid

    # Leading once

    def try_acquire(self) -> Lease | None:
        """The lease, or None while another leads or this one is not healthy. Raises Unavailable in an outage."""
        return run(self._try_acquire(THREAD))

    async def atry_acquire(self) -> Lease | None:
        return await self._try_acquire(self._engine().loop_driver)

    def acquire(self, timeout: Duration | None = None) -> Lease:
        """Wait for the lease, and raise Busy after `timeout`. A leader gets the lease that it has."""
        return run(self._acquire(THREAD, patience(timeout)))

    async def aacquire(self, timeout: Duration | None = None) -> Lease:
        return await self._acquire(self._engine().loop_driver, patience(timeout))

    def resign(self) -> None:
        """Step down. Under `run` or `start` the work first gets a TTL to stop, and the campaign goes on."""
        run(self._resign(THREAD))

    async def aresign(self) -> None:
        await self._resign(self._engine().loop_driver)

    async def _try_acquire(self, driver: Driver) -> Lease | None:
        try:
            return await self._acquire(driver, 0)
        except Busy:
            return None

    async def _acquire(self, driver: Driver, timeout: float) -> Lease:
        if lease := self._lease:
            if not lease.should_stop or (lease.valid and lease._hold.in_block):
                return lease
            if not lease._hold.in_block:  # asking again says that the work under that lease is over
                await lease._hold.release(driver)
        engine, end = self._engine(), now() + timeout
        while True:
            if not await self._health.wait(engine, driver, end):
                raise Busy(f"this elector for {self.name!r} is not healthy", await self._leader(driver))
            hold = Hold(engine, self.name, self._key, in_block=False)
            try:
                return await self._win(driver, Lease(hold), max(end - now(), 0))
            except BaseException as error:
                hold.abandon()
                if not isinstance(error, Stopped):
                    raise

    async def _win(self, driver: Driver, lease: Lease, timeout: float) -> Lease:
        hold = lease._hold
        body = records.dump(identity=hold.engine.identity, value=self._value, priority=self._priority)
        self._health.monitor(hold)
        await acquire(hold, driver, Terms(timeout, None, body, self._priority, tireless=hold.in_block))
        if hold.asked:
            raise Stopped
        self._lease = lease
        log.info("elected leader of %r (token %d)", self.name, lease.token)
        return lease

    async def _resign(self, driver: Driver) -> None:
        if not (lease := self._lease) or lease._hold.engine.inherited:
            return
        hold, term_over = lease._hold, self._term_over
        hold.ask_to_stop()
        if not hold.in_block or lease in entered():
            if hold.remaining() and not hold.in_block:
                self._log_resignation(hold)
            await hold.release(driver)
        elif self._campaign and not self._campaign.is_caller(driver):
            await driver.sleep(hold.stake.owner.deadline.ttl, term_over)
            hold.lose("its work did not stop within a TTL of resign()")  # nothing, if it has been released

    def _log_resignation(self, hold: Hold) -> None:
        log.info("resigned as leader of %r (token %d)", self.name, hold.stake.token)

    # Watching

    def leader(self) -> Holder | None:
        """Who leads now. It needs no candidacy."""
        return run(self._leader(THREAD))

    async def aleader(self) -> Holder | None:
        return await self._leader(self._engine().loop_driver)

    def observe(self) -> Iterator[Holder | None]:
        """The current leader, or None, and then each change. It may skip a leader, but never goes back to one."""
        return self._observer().follow()

    def aobserve(self) -> AsyncIterator[Holder | None]:
        return self._observer().afollow()

    async def _leader(self, driver: Driver) -> Holder | None:
        engine = self._engine()
        engine.check_open()
        return next(map(holder_of, records.alive(await engine.ask(driver, engine.backend.read, self._key))), None)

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

        return Observer(self._engine(), self._key, newest)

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

        return run(self._begin(THREAD, lead))

    async def arun(self, work: Callable[[Lease], Awaitable[T]]) -> T | None:
        """Like `run`. A lost lease cancels `work`, and the campaign goes on."""

        async def lead(lease: Lease) -> T:
            if not isinstance(steps := work(lease), Awaitable):
                raise TypeError("arun takes a coroutine function: for a plain one, use run or start")
            return await steps

        return await self._begin(self._engine().loop_driver, lead, cancel=True)

    def start(self, on_elected: Callback | None = None, on_lost: Callback | None = None) -> None:
        """Campaign in the background. The callbacks strictly alternate, on threads of their own.

        At a step-down the lease stays valid until `on_lost` returns, so that it can drain. A ConfigError at first
        contact ends the campaign, and is logged.
        """
        if any(callback and is_async(callback) for callback in (on_elected, on_lost)):
            raise TypeError("start takes plain functions: for a coroutine function, run arun in a task")
        forks.check_may_run_in_background()
        engine = self._engine()
        driver = engine.loop_driver

        async def lead(lease: Lease) -> None:
            began = not on_elected or await driver.call_user(call_quietly, on_elected, lease)
            if began:
                await lease._hold.wait_for_stop(driver, FOREVER)
            lease._hold.ask_to_stop()
            if on_lost:
                await driver.call_user(call_quietly, on_lost, lease)
            if not began and self._campaign:  # let another lead, rather than fail in a tight loop
                await lease._hold.release(driver)
                await driver.sleep(1, self._campaign)

        engine.spawn(self._begin(driver, lead))

    def stop(self) -> None:
        """End `start` or `run`, wait for the work to drain, and resign."""
        run(self._stop(THREAD))

    async def astop(self) -> None:
        await self._stop(self._engine().loop_driver)

    async def _stop(self, driver: Driver) -> None:
        if self._campaign and self._campaign.running:
            await self._campaign.stop(driver)
        else:
            await self._resign(driver)

    def _begin(
        self, driver: Driver, lead: Callable[[Lease], Awaitable[T]], *, cancel: bool = False
    ) -> Coroutine[Any, Any, T | None]:
        if self.is_leader or (self._campaign and self._campaign.running):
            raise RuntimeError(f"this elector for {self.name!r} is already leading or campaigning: stop it first")
        campaign = self._campaign = Campaign(self._engine())
        return campaign.conduct(partial(self._keep_leading, campaign, driver, lead, cancel))

    async def _keep_leading(
        self, campaign: Campaign, driver: Driver, lead: Callable[[Lease], Awaitable[T]], cancel: bool
    ) -> T | None:
        while await self._health.wait(campaign.engine, driver, FOREVER, campaign):
            with campaign.hold(self.name, self._key) as hold:
                block = Block(hold)
                self._term_over = Flag()
                try:
                    await self._win(driver, block.lease, FOREVER)
                except Stopped:
                    continue
                try:
                    result = await block.around(driver, partial(lead, block.lease), cancel=cancel)
                except LeaseLost:
                    if not hold.lost or hold.engine.inherited:
                        raise
                    continue
                finally:
                    self._term_over.set()
                    if not hold.lost:
                        self._log_resignation(hold)
                if not hold.asked:
                    return result
        return None
