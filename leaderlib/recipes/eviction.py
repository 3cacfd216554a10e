"""Making a holder let go, without ever leaving two valid leases."""

from __future__ import annotations

from functools import partial

from leaderlib.core.engine import Engine
from leaderlib.core.runtime import Driver
from leaderlib.core.session import revocation
from leaderlib.errors import Busy
from leaderlib.holder import Holder
from leaderlib.records import holder_of, name_of


async def evict(engine: Engine, driver: Driver, key: str, timeout: float) -> Holder | None:
    """Ask the present holder to go and wait until it has. Returns it, or None if the name was free."""
    now, sessions = engine.runtime.now, engine.sessions
    end, read = now() + timeout, partial(engine.service.ask, driver, engine.service.read, key)
    if not (found := await read()):
        return None
    target, holder = found[0], holder_of(found[0])
    revoke = partial(sessions.share, driver, revocation.KEY, engine.body, revocation.id_prefix("evict", target.id))
    claim = await revoke()
    try:
        while any(record.id == target.id for record in await read()):
            if now() >= end:
                raise Busy(f"{holder.identity!r} still holds {name_of(key)!r} after {timeout:g} s", holder)
            if not sessions.stands(claim):
                sessions.abandon(claim)
                claim = await revoke()
            await driver.sleep(0.1)
    finally:
        sessions.abandon(claim)
    return holder
