"""A web service whose workers elect one of themselves to do the background work.

LEADERLIB_URL=sqlite:///locks.db uvicorn fastapi_leader:app --workers 3
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from fastapi import FastAPI

import leaderlib

coordinator = leaderlib.connect(fast_failover=True)
elector = coordinator.elector("dispatcher")


async def dispatch(lease: leaderlib.Lease) -> None:
    print(f"{coordinator.identity} leads with token {lease.token}", flush=True)
    while not await lease.await_for_stop(1):
        pass  # do one round of work here, and pass lease.token to what it writes to


async def campaign(stopping: asyncio.Event) -> None:
    """`arun` ends when the work raises or returns. Without this loop, that worker would never lead again."""
    while not stopping.is_set():
        try:
            await elector.arun(dispatch)
        except Exception:
            logging.exception("the dispatcher failed; campaigning again")
        await asyncio.sleep(1)  # another worker leads meanwhile


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    stopping = asyncio.Event()
    async with coordinator, asyncio.TaskGroup() as tasks:
        task = tasks.create_task(campaign(stopping))
        yield
        stopping.set()
        await elector.astop()  # lets the work drain
        task.cancel()


app = FastAPI(lifespan=lifespan)


@app.get("/leader")
async def leader() -> dict[str, object]:
    holder = await elector.aleader()
    return {"leader": holder and holder.identity, "me": coordinator.identity}
