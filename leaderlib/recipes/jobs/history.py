"""The record of a scheduled job's last run: the durable value of its name."""

from __future__ import annotations

import contextlib
import re
from contextvars import ContextVar
from datetime import datetime
from typing import Literal, NamedTuple

from leaderlib import records
from leaderlib.core.engine import Engine
from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import Driver, Flag
from leaderlib.core.waiting import Options
from leaderlib.recipes.lock import under_lock


class Run(NamedTuple):
    """One attempt at one slot."""

    slot: datetime
    """When it was due. Every attempt has the same one, so it is the idempotency key."""
    attempt: int
    runner: str
    token: int
    outcome: Literal["running", "done", "failed", "interrupted"]
    """`failed` if it raised, and `interrupted` if its runner died, lost its lease or was shut down."""
    ended: datetime | None = None
    """By the runner's clock."""


class Entry(NamedTuple):
    """A run as it is stored, with what decides the next attempt."""

    run: Run
    shutdown: bool = False
    """Its runner was asked to shut down, so the attempt does not count."""
    deaths: int = 0
    """How many attempts at this slot have ended with the death of their runner, or the loss of its lease."""

    def abandoned(self) -> Entry:
        """What a running entry becomes once its lease is known to be gone."""
        return self._replace(run=self.run._replace(outcome="interrupted"), deaths=self.deaths + (not self.shutdown))


class BadHistory(records.Unreadable):
    """The stored value cannot say which slots are done. Nothing runs, and only a reset overwrites it."""


class LaterHistory(BadHistory):
    """A later release keeps the history. Not even a reset overwrites it."""


_OUTCOME = re.compile("running|done|failed|interrupted")


running: ContextVar[Run | None] = ContextVar("leaderlib.running", default=None)


def current_run() -> Run | None:
    """The attempt that this thread or task is making, inside a scheduled job."""
    return running.get()


def to_json(run: Run) -> dict[str, object]:
    return run._asdict() | {"slot": run.slot.isoformat(), "ended": run.ended and run.ended.isoformat()}


def dump(entry: Entry) -> str:
    return records.dump(**to_json(entry.run), shutdown=entry.shutdown, deaths=entry.deaths)


def parse(value: str | None, name: str) -> Entry | None:
    """Raises BadHistory."""
    problem = f"the history of the job {name!r} cannot be read"
    try:
        return None if value is None else _parse(value)
    except records.LaterFormat as error:
        raise LaterHistory(f"{problem} ({error}): upgrade this one, or give the job a new name") from None
    except (records.Unreadable, ValueError) as error:
        raise BadHistory(f"{problem} ({error}): call job.reset() or run `leaderlib reset`") from None


def _parse(value: str) -> Entry | None:
    with contextlib.suppress(records.Unreadable):
        records.read(value, **dict.fromkeys(Run._fields))
        return None  # it has no field of a run, as after a reset
    run = records.read(value, slot=str, attempt=int, runner=str, token=int, outcome=_OUTCOME)
    more = records.read(value, ended=(str, None), shutdown=(bool, None), deaths=(int, None))
    if min(run["attempt"], run["token"], more.get("deaths", 0)) < 0:
        raise ValueError("it has a negative count")
    run.update(slot=_moment(run["slot"]), ended=_moment(more["ended"]) if "ended" in more else None)
    return Entry(Run(**run), more.get("shutdown", False), more.get("deaths", 0))


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None or not 1900 < moment.year < 9900:  # beyond those, the next slot may not be a datetime
        raise ValueError(f"{text} is no time that leaderlib records")
    return moment


async def load(
    engine: Engine, driver: Driver, key: str, *, until: float | None = None, stop: Flag | None = None
) -> Entry | None:
    """The entry as it is stored. Raises BadHistory."""
    return parse(
        await engine.service.ask(driver, engine.service.load, key, until=until, stop=stop), records.name_of(key)
    )


async def latest(engine: Engine, driver: Driver, key: str, *, stop: Flag | None = None) -> Entry | None:
    """Like `load`, but an entry is running only while its lease stands."""
    engine.service.check_open()
    entry = await load(engine, driver, key, stop=stop)
    while entry and entry.run.outcome == "running":
        holders = records.alive(await engine.service.ask(driver, engine.service.read, key, stop=stop))
        if any(record.token == entry.run.token for record in holders):
            break
        before, entry = entry, await load(engine, driver, key, stop=stop)
        if entry == before:  # it did not finish between the two reads
            return before.abandoned()
    return entry


async def last_run(engine: Engine, driver: Driver, key: str) -> Run | None:
    entry = await latest(engine, driver, key)
    return entry.run if entry else None


async def store(
    engine: Engine, driver: Driver, lease: ManagedLease, value: str, *, patience: float | None = None
) -> None:
    """Raises LeaseLost if the service no longer has the claim. By default it tries for as long as the lease lasts."""
    if patience is None:
        patience = max(lease.remaining(), engine.service.connect_timeout)
    until = engine.runtime.now() + (patience if engine.service.connect_timeout else 0)
    if not await engine.service.ask(driver, engine.service.store, lease.claim, value, until=until):
        lease.lose("its record is gone from the service")
        raise lease.error()


async def exists(engine: Engine, driver: Driver, key: str) -> bool:
    """Whether there is anything for a reset to forget. Raises LaterHistory."""
    try:
        return bool(await load(engine, driver, key))
    except LaterHistory:
        raise
    except BadHistory:
        return True


async def reset(engine: Engine, driver: Driver, name: str, timeout: float) -> None:
    """Forget a job's history. Raises Busy if it is still running after `timeout`, or LaterHistory."""

    async def forget(lease: ManagedLease) -> None:
        await exists(engine, driver, lease.key)  # under the lock, so that no later release writes in between
        await store(engine, driver, lease, records.dump())

    await under_lock(engine, driver, name, Options(timeout), forget)
