"""Being a member for as long as the stored data can be read, and staying out for as long as it cannot."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from leaderlib.core.reporter import Throttle
from leaderlib.core.runtime import FOREVER
from leaderlib.events import Event, log
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.observer import watching
from leaderlib.recipes.partitions import assignment
from leaderlib.recipes.partitions.layout import Layout
from leaderlib.recipes.partitions.member import Member
from leaderlib.records import Unreadable


async def participate(
    campaign: Campaign, layout: Layout, lead: Callable[..., object], follow: Callable[..., object] | None
) -> None:
    """Until the campaign is stopped.

    A member that meets unreadable data drains and leaves. Its last assignment is outdated, and its leases, the
    controller's too, would keep out the members that can read the new one.
    """
    while not campaign.is_set:
        membership = Campaign(campaign.engine)
        campaign.listen(membership.set)
        try:
            await Member(membership, layout, lead, follow).operate()
            return
        except Unreadable as error:
            problem = str(error)
        finally:
            campaign.unlisten(membership.set)
        await _stay_out(campaign, layout, problem)


async def _stay_out(campaign: Campaign, layout: Layout, problem: str) -> None:
    engine, reports = campaign.engine, Throttle()
    driver, roster, controller = engine.runtime.on_loop, layout.key("roster"), layout.key("controller")
    ask = partial(engine.service.ask, driver, until=FOREVER, stop=campaign)
    with watching(engine, driver, [roster, controller], campaign) as wakeup:
        while not campaign.is_set:
            if reports.allows(problem, engine.runtime.now()):
                log.error("%s; this member leads no partition until then", problem)
                engine.reporter.emit(Event("refused", None, None, 0.0, problem))
            await wakeup.wait(engine.watches.reread_interval())
            try:
                stored = assignment.parse(await ask(engine.service.load, controller), layout.name)
                layout.check(await ask(engine.service.read, roster), stored)
                return
            except Unreadable as error:
                problem = str(error)
