"""Membership: who is alive."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from typing import Self

from leaderlib import forks, records
from leaderlib.contract import Record
from leaderlib.core.engine import Engine
from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import FOREVER, Driver, Flag, run
from leaderlib.core.waiting import Options
from leaderlib.holder import Holder
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.observer import Observer
from leaderlib.records import holder_of


def _holders(found: list[Record]) -> list[Holder]:
    return sorted(map(holder_of, records.alive(found)), key=lambda member: member.token)


class Membership:
    """A member from entering to leaving, with `with` or `async with`. One that was cut off rejoins by itself."""

    def __init__(
        self,
        engine: Callable[[], Engine],
        name: str,
        key: str,
        fields: Mapping[str, object],
        retry_until: Flag | None = None,
    ) -> None:
        """With `retry_until`, joining rides out an outage, and raises Stopped once that flag is set."""
        self._engine = engine
        self._name = name
        self._key = key
        self._fields = fields
        self._retry_until = retry_until
        self._campaign: Campaign | None = None
        self._lease: ManagedLease | None = None

    @property
    def valid(self) -> bool:
        """Whether it is a member at this instant."""
        return self._lease is not None and self._lease.remaining() > 0

    def __enter__(self) -> Self:
        run(self._join(self._engine().runtime.blocking))
        return self

    def __exit__(self, *_: object) -> None:
        run(self._leave(self._engine().runtime.blocking))

    async def __aenter__(self) -> Self:
        await self._join(self._engine().runtime.on_loop)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._leave(self._engine().runtime.on_loop)

    async def _join(self, driver: Driver) -> None:
        if self._campaign and self._campaign.running:
            raise RuntimeError("this membership is in use: call join again for another")
        forks.check_may_run_in_background()
        engine = self._engine()
        campaign, lease = Campaign(engine), engine.new_lease(self._name, self._key)
        body = records.dump(identity=engine.identity, **self._fields)
        options, stop = Options(body=body, shared=True, retry_forever=True), self._retry_until or Flag()
        try:
            stop.listen(lease.ask_to_stop)
            await engine.acquire(lease, driver, options._replace(retry_forever=bool(self._retry_until)))
            self._campaign, self._lease = campaign, lease
            campaign.spawn(campaign.conduct(partial(self._stay, campaign, lease, options)))
        except BaseException:
            campaign.set()
            lease.abandon()
            raise
        finally:
            stop.unlisten(lease.ask_to_stop)

    async def _stay(self, campaign: Campaign, lease: ManagedLease, options: Options) -> None:
        driver = campaign.engine.runtime.on_loop
        try:
            await driver.sleep(FOREVER, lease, campaign)
        finally:
            await lease.release(driver)
        while not campaign.is_set:
            with campaign.leasing(self._name, self._key) as lease:
                await campaign.engine.acquire(lease, driver, options)
                self._lease = lease
                await lease.wait_for_stop(driver, FOREVER)
                await lease.release(driver)

    async def _leave(self, driver: Driver) -> None:
        if self._campaign:
            await self._campaign.stop(driver)


class Group:
    """The live members under one name. Reading it needs no membership."""

    def __init__(self, engine: Callable[[], Engine], name: str) -> None:
        self.name = name
        self._key = "members/" + records.encode(name)
        self._engine = engine

    def join(self, value: str = "") -> Membership:
        """A context manager. Entering it raises Unavailable in an outage."""
        records.check_text(value, "value", records.MAX_VALUE_BYTES)
        return Membership(self._engine, self.name, self._key, {"value": value})

    def members(self) -> list[Holder]:
        """In the order in which they joined."""
        return run(self._members(self._engine().runtime.blocking))

    async def amembers(self) -> list[Holder]:
        return await self._members(self._engine().runtime.on_loop)

    def observe(self) -> Iterator[list[Holder]]:
        """The current members, and then each new list. Changes that come close together may arrive as one."""
        return Observer(self._engine, self._key, _holders).follow()

    def aobserve(self) -> AsyncIterator[list[Holder]]:
        return Observer(self._engine, self._key, _holders).afollow()

    async def _members(self, driver: Driver) -> list[Holder]:
        engine = self._engine()
        engine.service.check_open()
        return _holders(await engine.service.ask(driver, engine.service.read, self._key))
