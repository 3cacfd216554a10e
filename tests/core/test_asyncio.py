import asyncio
import random
import threading
import time

import pytest

import leaderlib
from leaderlib.core.session import deadline
from tests.threads import started_threads
from tests.waiting import until


@pytest.mark.on("etcd")
@pytest.mark.parametrize("name", ["one", "name{}"])
def test_a_thousand_tasks_finish_on_few_threads(connect, name):
    coordinator, inside, most = connect(ttl=20), set(), 0

    async def use(name):
        nonlocal most
        async with coordinator.lock(name):
            assert name not in inside
            inside.add(name)
            await asyncio.sleep(0)
            most = max(most, threads.alive())
            inside.remove(name)

    async def main():
        await asyncio.gather(*(use(name.format(number)) for number in range(1000)))

    with started_threads() as threads:
        asyncio.run(main())
    assert 0 < most < 16


@pytest.mark.on("redis")
def test_a_thousand_cancelled_acquisitions_leave_every_name_free(connect, monkeypatch):
    monkeypatch.setattr(deadline, "LONGEST_INTERVAL", 600)  # so that no renewal clears up after them
    coordinator, other, rng = connect(ttl=600), connect(), random.Random(1)

    async def use(name):
        async with coordinator.lock(name):
            await asyncio.sleep(0)

    async def main():
        for number in range(1000):
            task = asyncio.create_task(use(f"name{number % 100}"))
            await asyncio.sleep(rng.choice([0, 1e-4]))
            for _ in range(rng.randrange(6)):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    until(lambda: not any(other.elector(f"name{number}").leader() for number in range(100)))


def test_a_blocked_loop_does_not_stop_renewal(fake):
    async def main():
        async with fake.connect(ttl=3) as coordinator, coordinator.lock("job") as lease:
            time.sleep(3.2)  # noqa: ASYNC251
            return lease.valid

    assert asyncio.run(main())


def test_a_loss_cancels_the_body_and_leaves_the_task_usable(fake):
    coordinator = fake.connect()

    @coordinator.singleton("job")
    async def job():
        fake.lose("job")
        await asyncio.Event().wait()

    async def both():
        async with coordinator.lock_all(["a", "b"]):
            fake.lose("a")
            fake.lose("b")
            await asyncio.Event().wait()

    async def main():
        for body in job, both:
            with pytest.raises(leaderlib.LeaseLost):
                await body()
        assert asyncio.current_task().cancelling() == 0
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), coordinator.lock("job"):
                await asyncio.Event().wait()

    asyncio.run(main())


def test_a_child_task_waits_for_its_parents_lock_but_the_parent_may_not(fake):
    lock = fake.connect().lock("job")

    async def use():
        async with lock as lease:
            return lease.token

    async def main():
        async with lock as lease:
            child = asyncio.create_task(use())
            await asyncio.sleep(0.01)
            with pytest.raises(leaderlib.Deadlock):
                await use()
        assert await child > lease.token

    asyncio.run(main())


def test_arun_cancels_lost_work_and_campaigns_again(fake):
    elector, cancelled = fake.connect().elector("job"), []

    async def work(lease):
        if cancelled:
            return await elector.aleader()
        fake.lose("job")
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(lease.token)

    assert asyncio.run(elector.arun(work)).token > cancelled[0]


def test_the_twins_work(fake):
    async def main():
        coordinator = fake.connect()
        elector, group = coordinator.elector("job"), coordinator.group("workers")
        changes = elector.aobserve()
        assert await anext(changes) is None
        lease = await elector.aacquire()
        assert (await anext(changes)).token == (await elector.atry_acquire()).token
        assert not await lease.await_for_stop(0.01)
        await elector.aresign()
        assert await lease.await_for_stop()
        async with group.join("me"):
            assert await group.amembers() == await anext(group.aobserve()) != []

        leading = asyncio.Queue()

        async def lead(partition, lease):
            leading.put_nowait(lease)
            await asyncio.Event().wait()

        orders = coordinator.partitions("orders", count=2)
        member = asyncio.create_task(orders.arun(lead))
        leases = [await leading.get(), await leading.get()]
        assert {placement.leader for placement in await orders.aassignment()} == {coordinator.identity}
        member.cancel()
        await asyncio.wait([member])
        assert not any(lease.valid for lease in leases)
        await coordinator.aclose()

    asyncio.run(main())


def test_cancelling_keeps_the_lease_until_a_thread_under_it_has_returned(fake):
    leases, finish = [], threading.Event()

    async def main():
        orders = fake.connect().partitions("orders", count=1)
        member = asyncio.create_task(orders.arun(lambda _, lease: leases.append(lease) or finish.wait()))
        await asyncio.to_thread(until, lambda: leases)
        for _ in range(3):
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0.02)
        valid = leases[0].valid
        finish.set()
        await asyncio.wait([member])
        return valid

    assert asyncio.run(main())


@pytest.mark.on("redis")
def test_releases_in_an_outage_do_not_each_wait_for_it(service, connect):
    async def use(coordinator, number, together):
        async with coordinator.lock(f"name{number}"):
            await together.wait()
            proxy.hold()

    async def main():
        coordinator, together = connect(url, ttl=60, connect_timeout=3), asyncio.Barrier(400)
        async with asyncio.timeout(25):  # one after another, they would take 50 s
            return await asyncio.gather(*(use(coordinator, number, together) for number in range(400)))

    with service.proxied() as (url, proxy):
        assert asyncio.run(main()) == [None] * 400


def test_a_loss_while_leaving_lock_all_is_lease_lost_and_no_cancellation(fake):
    coordinator = fake.connect()

    @coordinator.on_event
    def lose_the_other(event):
        if (event.kind, event.name) == ("released", "b"):
            fake.lose("a")

    async def main():
        async with coordinator.lock_all(["a", "b"]):
            pass

    with pytest.raises(leaderlib.LeaseLost, match="'a'"):
        asyncio.run(main())


def test_losses_while_lock_all_is_entered_raise_lease_lost_and_cancel_nothing(fake):
    coordinator = fake.connect()
    backend = coordinator._engine().service._backend

    def lose(name):
        for lease in fake._leases():
            if lease.name == name:
                lease.lose("the test took it away")

    coordinator.on_event(lambda event: (event.kind, event.name) == ("acquired", "z") and lose("z"))
    backend.release = lambda *arguments, release=backend.release: lose("a") or release(*arguments)

    async def main():
        with pytest.raises(leaderlib.LeaseLost):
            async with coordinator.lock_all(["a", "z"]):
                pass
        assert asyncio.current_task().cancelling() == 0

    asyncio.run(main())
