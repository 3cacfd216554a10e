"""The record of a scheduled job's last run: the durable value of its name."""

from __future__ import annotations

from contextvars import ContextVar
from datetime import datetime
from typing import Literal, NamedTuple

from leaderlib import records
from leaderlib.core.drivers import Driver
from leaderlib.core.engine import Engine


class Run(NamedTuple):
    """One attempt at one slot."""

    slot: datetime
    """When it was due. Every attempt has the same one, so it is the idempotency key."""
    attempt: int
    runner: str
    token: int
    outcome: Literal["running", "done", "failed", "interrupted"]
    """`failed` if it raised, and `interrupted` if its runner died or lost its lease."""
    ended: datetime | None = None
    """By the runner's clock."""


running: ContextVar[Run | None] = ContextVar("leaderlib.running", default=None)


def current_run() -> Run | None:
    """The attempt that this thread or task is making, inside a scheduled job."""
    return running.get()


def to_json(run: Run) -> dict[str, object]:
    return run._asdict() | {"slot": run.slot.isoformat(), "ended": run.ended and run.ended.isoformat()}


def parse(value: str | None) -> Run | None:
    fields = records.parse(value)
    if "slot" not in fields:
        return None
    ended = datetime.fromisoformat(fields["ended"]) if fields.get("ended") else None
    slot = datetime.fromisoformat(fields["slot"])
    return Run(slot, fields["attempt"], fields["runner"], fields["token"], fields["outcome"], ended)


async def last_run(engine: Engine, driver: Driver, key: str) -> Run | None:
    engine.check_open()
    run = parse(await engine.ask(driver, engine.backend.load, key))
    while run and run.outcome == "running":
        if any(record.token == run.token for record in await engine.ask(driver, engine.backend.read, key)):
            break
        before, run = run, parse(await engine.ask(driver, engine.backend.load, key))
        if run == before:  # it did not finish between the two reads
            return before._replace(outcome="interrupted")
    return run
