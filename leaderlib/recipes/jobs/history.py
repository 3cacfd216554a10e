"""The record of a scheduled job's last run: the durable value of its name."""

from __future__ import annotations

import json
from contextvars import ContextVar
from datetime import datetime
from typing import Any, Literal, NamedTuple

from leaderlib import records
from leaderlib.core.engine import Engine
from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import Driver, Flag
from leaderlib.core.waiting import Options
from leaderlib.errors import ConfigError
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


class BadHistory(ConfigError):
    """The stored value cannot say which slots are done. Nothing runs, and only a reset overwrites it."""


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
    try:
        return _parse(json.loads(value)) if value else None
    except (ValueError, RecursionError) as error:
        raise BadHistory(
            f"the history of the job {name!r} cannot be read ({error}): if a later release of leaderlib wrote it, "
            f"upgrade this one; if not, call job.reset() or run `leaderlib reset`"
        ) from None


def _parse(fields: Any) -> Entry | None:
    if not isinstance(fields, dict) or fields.get("v") != records.FORMAT:
        raise ValueError(f"it is not in version {records.FORMAT} of the format")
    if not fields.keys() & Run._fields:
        return None
    fields.setdefault("shutdown", False)
    fields.setdefault("deaths", 0)
    for kind, names in (str, ["runner", "outcome"]), (int, ["attempt", "token", "deaths"]), (bool, ["shutdown"]):
        for name in names:
            if type(fields.get(name)) is not kind or (kind is int and fields[name] < 0):
                raise ValueError(f"it has no valid {name}")
    slot, ended = _moment(fields.get("slot")), _moment(fields["ended"]) if fields.get("ended") else None
    run = Run(slot, fields["attempt"], fields["runner"], fields["token"], fields["outcome"], ended)
    return Entry(run, fields["shutdown"], fields["deaths"])


def _moment(text: object) -> datetime:
    moment = datetime.fromisoformat(str(text))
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


async def reset(engine: Engine, driver: Driver, name: str, timeout: float) -> None:
    """Forget a job's history. Raises Busy if it is still running after `timeout`."""
    await under_lock(engine, driver, name, Options(timeout), lambda lease: store(engine, driver, lease, records.dump()))
