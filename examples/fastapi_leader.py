"""A web service whose workers elect one of themselves to do the background work.

LEADERLIB_URL=sqlite:///locks.db uvicorn fastapi_leader:app --workers 3
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI

import leaderlib

coordinator = leaderlib.connect(fast_failover=True)
elector = coordinator.elector("dispatcher")


async def dispatch(lease: leaderlib.Lease) -> None:
    print(f"{coordinator.identity} leads with token {lease.token}", flush=True)
    while not await lease.await_for_stop(1):
        pass  # do one round of work here, and pass lease.token to what it writes to


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with coordinator, asyncio.TaskGroup() as tasks:
        campaign = tasks.create_task(elector.arun(dispatch))
        yield
        await elector.astop()
        campaign.cancel()  # in case it had not begun


app = FastAPI(lifespan=lifespan)


@app.get("/leader")
async def leader() -> dict[str, object]:
    holder = await elector.aleader()
    return {"leader": holder and holder.identity, "me": coordinator.identity}
