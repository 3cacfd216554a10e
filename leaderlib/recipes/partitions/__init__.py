"""Spreads the leadership of many partitions over a fleet."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from leaderlib import forks
from leaderlib.checks import check_call, is_async
from leaderlib.contract import Refused
from leaderlib.core.engine import Engine
from leaderlib.core.lease import Lease
from leaderlib.core.runtime import Driver, run
from leaderlib.errors import Unavailable
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.partitions.assignment import Assignment, parse
from leaderlib.recipes.partitions.layout import Layout
from leaderlib.recipes.partitions.partition import Partition
from leaderlib.records import Unreadable

__all__ = ["Assignment", "Follow", "Lead", "Partition", "Partitions"]

Lead = Callable[[Partition, Lease], object]
Follow = Callable[[Partition], object]


class Partitions:
    """One member of the fleet. `lead` and `follow` get a thread for each partition, or a task if they are async."""

    def __init__(
        self,
        engine: Callable[[], Engine],
        name: str,
        count: int,
        replicas: int,
        min_in_sync: int,
        follow: Follow | None,
    ) -> None:
        self.name = name
        self._layout = Layout(name, count, replicas, min_in_sync)
        if follow is not None:
            is_async(follow)
            check_call(follow, "partition")
            if replicas == 1:
                raise ValueError("follow needs replicas of 2 or more: with 1 there are no followers")
        self._engine = engine
        self._follow = follow
        self._campaign: Campaign | None = None

    def run(self, lead: Lead) -> None:
        """Call `lead(partition, lease)` for each partition that this process is given, until `stop`.

        It should return once `lease.should_stop`. If it raises, that is logged, and it is called again under a new
        lease after a back-off; after three failures in a row the partition moves to a member that works. Outages
        and refusals are ridden out, and so is an assignment that cannot be read: nothing is led meanwhile. Raises
        ConfigError if the members disagree, or for a refused login or an unsafe server at first contact.
        """
        from leaderlib.core.runtime.loop import run_on_new_loop

        run_on_new_loop(self._engine().runtime.host, self._begin(lead))

    async def arun(self, lead: Lead) -> None:
        await self._begin(lead)

    def start(self, lead: Lead) -> None:
        """The same in the background. If the service is away now, a ConfigError shows only later, and is logged."""
        forks.check_may_run_in_background()
        engine, layout = self._engine(), self._layout
        with contextlib.suppress(Unavailable, Refused, Unreadable):  # the member rides these out, and checks again
            roster = run(
                engine.service.ask(engine.runtime.blocking, engine.service.read, layout.key("roster"), until=0)
            )
            layout.check(roster, run(self._load(self._engine().runtime.blocking, until=0)))
        steps = self._begin(lead)
        assert self._campaign
        self._campaign.spawn(steps)

    def stop(self) -> None:
        """Leave the fleet, and wait for every `lead` and `follow` to return."""
        if self._campaign:
            run(self._campaign.stop(self._engine().runtime.blocking))

    async def astop(self) -> None:
        if self._campaign:
            await self._campaign.stop(self._engine().runtime.on_loop)

    def assignment(self) -> Assignment:
        """The stored assignment. It needs no membership. Raises ConfigError if it cannot be read."""
        return run(self._load(self._engine().runtime.blocking)) or self._layout.blank()

    async def aassignment(self) -> Assignment:
        return await self._load(self._engine().runtime.on_loop) or self._layout.blank()

    async def _load(self, driver: Driver, until: float | None = None) -> Assignment | None:
        engine = self._engine()
        engine.service.check_open()
        value = await engine.service.ask(driver, engine.service.load, self._layout.key("controller"), until=until)
        return parse(value, self.name)

    def _begin(self, lead: Lead) -> Coroutine[Any, Any, None]:
        from leaderlib.recipes.partitions.participation import participate

        is_async(lead)
        check_call(lead, "partition", "lease")
        if self._layout.replicas > 1 and not self._follow:
            raise ValueError("replicas need follow=, which keeps a copy up to date and reports when it is in sync")
        if self._campaign and self._campaign.running:
            raise RuntimeError(f"the partitions {self.name!r} are already running here: stop them first")
        campaign = self._campaign = Campaign(self._engine())
        return campaign.conduct(lambda: participate(campaign, self._layout, lead, self._follow))
