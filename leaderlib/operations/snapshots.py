"""Everything that a namespace holds, for people."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from leaderlib.coordinator import Coordinator
from leaderlib.core.runtime import run
from leaderlib.holder import Holder
from leaderlib.recipes.jobs import history
from leaderlib.recipes.jobs.history import Run
from leaderlib.recipes.partitions import Assignment, assignment
from leaderlib.records import Unreadable, alive, encode, holder_of, name_of

T = TypeVar("T")


class PartitionsSnapshot(NamedTuple):
    """One set of partitions."""

    controller: Holder | None
    members: list[Holder]
    assignment: Assignment | None
    """None if it cannot be read."""


class Snapshot(NamedTuple):
    """Each mapping is by name, and each list of holders has the oldest first."""

    holders: dict[str, list[Holder]]
    """Of locks, singletons, elections and running jobs."""
    jobs: dict[str, Run | None]
    """Each job's last run, or None if its history cannot be read."""
    groups: dict[str, list[Holder]]
    partitions: dict[str, PartitionsSnapshot]
    problems: list[str]
    """For each thing that cannot be read, the cause and the cure."""


def snapshot(coordinator: Coordinator, name: str | None = None) -> Snapshot:
    """Read everything in the namespace, or all that is called `name`. Raises Unavailable or ConfigError.

    It takes a few requests for each name, so it is slow and shows no single moment. Decide nothing by it.
    """
    engine = coordinator._engine()
    service, driver = engine.service, engine.runtime.blocking
    service.check_open()

    def ask(request: Callable[..., T], argument: str) -> T:
        return run(service.ask(driver, request, argument))

    def keys(kind: str) -> list[str]:
        return sorted(ask(service.keys, kind)) if name is None else [f"{kind}/{encode(name)}"]

    def holders(key: str) -> list[Holder]:
        return sorted(map(holder_of, alive(ask(service.read, key))), key=lambda holder: holder.token)

    found = Snapshot({}, {}, {}, {}, [])
    for key in keys("lock"):
        if held := holders(key):
            found.holders[name_of(key)] = held
        try:
            if last := run(history.last_run(engine, driver, key)):
                found.jobs[name_of(key)] = last
        except Unreadable as error:  # one name must not hide the others
            found.jobs[name_of(key)] = None
            found.problems.append(str(error))
    for key in keys("members"):
        if members := holders(key):
            found.groups[name_of(key)] = members
    for key in keys("controller"):
        try:
            if (stored := assignment.parse(ask(service.load, key), name_of(key))) is None:
                continue
        except Unreadable as error:
            stored = None
            found.problems.append(str(error))
        controller, roster = next(iter(holders(key)), None), holders(f"roster/{key.partition('/')[2]}")
        found.partitions[name_of(key)] = PartitionsSnapshot(controller, roster, stored)
    return found
