"""The one member that plans. It is elected like any leader, and its token is the epoch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial

from leaderlib import records
from leaderlib.contract import Record
from leaderlib.core.drivers import FOREVER
from leaderlib.core.hold import Hold
from leaderlib.core.retry import Stopped
from leaderlib.recipes.observer import watching
from leaderlib.recipes.partitions import assignment, reports
from leaderlib.recipes.partitions.assignment import Assignment
from leaderlib.recipes.partitions.layout import Layout
from leaderlib.recipes.partitions.planner import plan


async def control(layout: Layout, hold: Hold, last_seen: Callable[[], Assignment]) -> None:
    """Keep the stored assignment in step with the members, until the lease should stop."""
    engine, driver = hold.engine, hold.engine.loop_driver
    ask = partial(engine.ask, driver, until=FOREVER, stop=hold)
    keys = [layout.key("roster"), layout.key("reports")]
    with watching(engine, driver, keys, hold) as bell, contextlib.suppress(Stopped):
        stored = assignment.parse(await ask(engine.backend.load, hold.key))
        # A Redis that restarted empty has forgotten the plan; this member has not.
        current = stored if stored and layout.fits(stored) and not last_seen().supersedes(stored) else last_seen()
        while not hold.is_set:
            roster, statements = [await ask(engine.backend.read, key) for key in keys]
            members = _name_members(layout, roster, current)
            latest = reports.latest(statements, members).items()
            terms = {(name, number): term for name, report in latest for number, term in report.terms.items()}
            failures = {(name, number): count for name, report in latest for number, count in report.failures.items()}
            placements = tuple(plan(current.partitions, list(members), layout.replicas, terms, failures))
            if (placements, members, hold.stake.token) == (current.partitions, current.members, current.epoch):
                await bell.wait(engine.watches.until_next_look(*roster))
                continue
            current = Assignment(
                placements,
                layout.replicas,
                epoch=hold.stake.token,
                version=current.version + 1,
                controller=engine.identity,
                members=members,
            )
            if not await ask(engine.backend.store, hold.stake, assignment.dump(current)):
                hold.lose("its record is gone from the service")
    hold.ask_to_stop()


def _name_members(layout: Layout, roster: list[Record], current: Assignment) -> dict[str, str]:
    """Each member's name and process. A name stands for a copy of the data, so replicas never share an identity."""
    ordered = [records.parse(each.data) for each in sorted(roster, key=lambda each: each.token) if layout.agrees(each)]
    identities = {fields["process"]: fields["identity"] for fields in ordered}
    members = {name: process for name, process in current.members.items() if identities.pop(process, None)}
    for process, identity in identities.items():
        if identity not in members:
            members[identity] = process
        elif layout.replicas == 1:
            members[f"{identity}#{process[:6]}"] = process
    return members
