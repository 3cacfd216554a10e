"""Membership: who is alive."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from typing import Self

from leaderlib import forks, records
from leaderlib.contract import Record
from leaderlib.core.drivers import FOREVER, THREAD, Driver, Flag, run
from leaderlib.core.engine import Engine
from leaderlib.core.hold import Hold
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.observer import Observer
from leaderlib.records import Holder, holder_of


def _holders(found: list[Record]) -> list[Holder]:
    return sorted(map(holder_of, records.alive(found)), key=lambda member: member.token)


async def enrol(hold: Hold, driver: Driver, body: str, tireless_until: Flag | None) -> None:
    """Grant `hold` as a shared claim. The caller abandons it on any exception."""
    while True:
        hold.stake = await hold.engine.share(
            driver,
            lambda session: session.stake(hold.key, session.new_id(), body, shared=True, hold=hold),
            until=FOREVER if tireless_until else None,
            stop=tireless_until,
        )
        if hold.grant(None):
            return
        hold.stake.owner.abandon(hold.stake)


class Membership:
    """A member from entering to leaving, with `with` or `async with`. One that was cut off rejoins by itself."""

    def __init__(
        self,
        engine: Callable[[], Engine],
        name: str,
        key: str,
        fields: Mapping[str, object],
        tireless_until: Flag | None = None,
    ) -> None:
        """With `tireless_until`, joining rides out an outage, and raises Stopped once that flag is set."""
        self._engine = engine
        self._name = name
        self._key = key
        self._fields = fields
        self._tireless_until = tireless_until
        self._campaign: Campaign | None = None
        self._hold: Hold | None = None

    @property
    def valid(self) -> bool:
        """Whether it is a member at this instant."""
        return self._hold is not None and self._hold.remaining() > 0

    def __enter__(self) -> Self:
        run(self._join(THREAD))
        return self

    def __exit__(self, *_: object) -> None:
        run(self._leave(THREAD))

    async def __aenter__(self) -> Self:
        await self._join(self._engine().loop_driver)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._leave(self._engine().loop_driver)

    async def _join(self, driver: Driver) -> None:
        if self._campaign and self._campaign.running:
            raise RuntimeError("this membership is in use: call join again for another")
        forks.check_may_run_in_background()
        engine = self._engine()
        campaign, hold = Campaign(engine), Hold(engine, self._name, self._key)
        body = records.dump(identity=engine.identity, **self._fields)
        try:
            await enrol(hold, driver, body, self._tireless_until)
            self._campaign, self._hold = campaign, hold
            engine.spawn(campaign.conduct(partial(self._stay, campaign, hold, body)))
        except BaseException:
            campaign.set()
            hold.abandon()
            raise

    async def _stay(self, campaign: Campaign, hold: Hold, body: str) -> None:
        driver = campaign.engine.loop_driver
        try:
            await driver.sleep(FOREVER, hold, campaign)
        finally:
            await hold.release(driver)
        while not campaign.is_set:
            with campaign.hold(self._name, self._key) as hold:
                await enrol(hold, driver, body, campaign)
                self._hold = hold
                await hold.wait_for_stop(driver, FOREVER)
                await hold.release(driver)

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
        return run(self._members(THREAD))

    async def amembers(self) -> list[Holder]:
        return await self._members(self._engine().loop_driver)

    def observe(self) -> Iterator[list[Holder]]:
        """The current members, and then each new list. Changes that come close together may arrive as one."""
        return Observer(self._engine(), self._key, _holders).follow()

    def aobserve(self) -> AsyncIterator[list[Holder]]:
        return Observer(self._engine(), self._key, _holders).afollow()

    async def _members(self, driver: Driver) -> list[Holder]:
        engine = self._engine()
        engine.check_open()
        return _holders(await engine.ask(driver, engine.backend.read, self._key))
