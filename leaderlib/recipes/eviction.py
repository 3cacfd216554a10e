"""Making a holder let go, without ever leaving two valid leases."""

from __future__ import annotations

from leaderlib.clock import now
from leaderlib.core import requests
from leaderlib.core.drivers import Driver
from leaderlib.core.engine import Engine
from leaderlib.core.session import Session, Stake
from leaderlib.errors import Busy
from leaderlib.records import Holder, holder_of, name_of


async def evict(engine: Engine, driver: Driver, key: str, timeout: float) -> Holder | None:
    """Ask the present holder to go and wait until it has. Returns it, or None if the name was free."""
    end = now() + timeout
    found = await engine.ask(driver, engine.backend.read, key)
    if not found:
        return None
    target, holder = found[0], holder_of(found[0])

    def request(session: Session) -> Stake:
        return session.stake(requests.KEY, requests.new_id("evict", target.id), engine.body, shared=True)

    stake = await engine.share(driver, request)
    try:
        while any(record.id == target.id for record in await engine.ask(driver, engine.backend.read, key)):
            if now() >= end:
                raise Busy(f"{holder.identity!r} still holds {name_of(key)!r} after {timeout:g} s", holder)
            if stake.owner.ended:
                stake = await engine.share(driver, request)
            await driver.sleep(0.1)
    finally:
        stake.owner.abandon(stake)
    return holder
