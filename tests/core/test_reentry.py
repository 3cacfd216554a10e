"""Deadlock is for a wait that could never end. One that merely looks like it waits."""

import asyncio
import contextlib
import threading

import pytest

import leaderlib
from tests.waiting import in_thread, until, until_queued


def test_a_new_thread_is_not_taken_for_the_ended_one_whose_id_it_has(fake):
    coordinator, leases = fake.connect(), {}

    def lead_or_wait():
        if not (lease := leases.get(threading.get_ident())):
            leases[threading.get_ident()] = coordinator.elector(f"job{len(leases)}").acquire()
            return False
        in_thread(lambda: (until_queued(coordinator, lease.name), lease.release()))
        with coordinator.lock(lease.name):
            return True

    assert until(lambda: in_thread(lead_or_wait).result(20))


def test_a_name_may_be_asked_for_just_after_a_break_out_of_a_generator_that_held_it(fake):
    coordinator = fake.connect()

    async def rows():
        async with coordinator.lock("job") as lease:
            try:
                yield lease
            finally:
                await asyncio.sleep(0.05)

    async def pages():
        async for row in rows():
            yield row

    async def main():
        for generator in rows, pages:
            async for first in generator():  # noqa: B007
                break
            async with coordinator.lock("job") as second:
                assert second.token > first.token

    asyncio.run(main())


def test_asking_again_inside_a_context_manager_that_is_a_generator_is_a_deadlock(fake):
    coordinator = fake.connect()

    @contextlib.asynccontextmanager
    async def locked():
        async with coordinator.lock("job"):
            yield

    async def main():
        async with locked():
            with pytest.raises(leaderlib.Deadlock):
                async with locked():
                    pass

    asyncio.run(main())


def test_a_task_that_is_created_under_a_plain_with_waits_for_it(fake):
    coordinator = fake.connect()

    async def use():
        async with coordinator.lock("job") as lease:
            return lease.token

    async def main():
        with coordinator.lock("job") as lease:
            child = asyncio.create_task(use())
            await asyncio.to_thread(until_queued, coordinator, "job")
        assert await child > lease.token

    asyncio.run(main())
    with coordinator.lock("job"), pytest.raises(leaderlib.Deadlock):
        asyncio.run(use())
