"""The one member that plans. It is elected like any leader, and its token is the epoch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial

from leaderlib import records
from leaderlib.contract import Record
from leaderlib.core.engine import Engine
from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import FOREVER, Stopped
from leaderlib.recipes.observer import watching
from leaderlib.recipes.partitions import assignment, reports
from leaderlib.recipes.partitions.assignment import Assignment
from leaderlib.recipes.partitions.layout import MEMBER, Layout
from leaderlib.recipes.partitions.planner import plan


async def control(engine: Engine, layout: Layout, lease: ManagedLease, last_seen: Callable[[], Assignment]) -> None:
    """Keep the stored assignment in step with the members, until the lease should stop. Raises Unreadable."""
    driver = engine.runtime.on_loop
    ask = partial(engine.service.ask, driver, until=FOREVER, stop=lease)
    keys = [layout.key("roster"), layout.key("reports")]
    with watching(engine, driver, keys, lease) as wakeup, contextlib.suppress(Stopped):
        stored = assignment.parse(await ask(engine.service.load, lease.key), layout.name)
        # A Redis that restarted empty has forgotten the plan; this member has not.
        current = stored if stored and layout.fits(stored) and not last_seen().supersedes(stored) else last_seen()
        while not lease.is_set:
            roster, statements = [await ask(engine.service.read, key) for key in keys]
            members = _name_members(layout, roster, current)
            latest = reports.latest(statements, members).items()
            terms = {(name, number): term for name, report in latest for number, term in report.terms.items()}
            failures = {(name, number): count for name, report in latest for number, count in report.failures.items()}
            placements = tuple(plan(current.partitions, list(members), layout.replicas, terms, failures))
            if (placements, members, lease.claim.token) == (current.partitions, current.members, current.epoch):
                await wakeup.wait(engine.watches.until_next_look(*roster))
                continue
            current = Assignment(
                placements,
                layout.replicas,
                epoch=lease.claim.token,
                version=current.version + 1,
                controller=engine.identity,
                members=members,
            )
            assignment.parse(await ask(engine.service.load, lease.key), layout.name)  # or it must not be replaced
            if not await ask(engine.service.store, lease.claim, assignment.dump(current)):
                lease.lose("its record is gone from the service")
    lease.ask_to_stop()


def _name_members(layout: Layout, roster: list[Record], current: Assignment) -> dict[str, str]:
    """Each member's name and process. A name stands for a copy of the data, so replicas never share an identity."""
    ordered = [records.parse(each.data, **MEMBER) for each in sorted(roster, key=lambda each: each.token)]
    identities = {fields["process"]: fields["identity"] for fields in ordered if layout.agrees(fields)}
    members = {name: process for name, process in current.members.items() if identities.pop(process, None)}
    for process, identity in identities.items():
        if identity not in members:
            members[identity] = process
        elif layout.replicas == 1:
            members[f"{identity}#{process[:6]}"] = process
    return members
