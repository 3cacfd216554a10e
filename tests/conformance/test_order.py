"""Waiters are served in order of arrival, wherever they are."""

import asyncio
import itertools
import threading
import time

import pytest

from tests.waiting import in_thread, records, until, until_queued, waiting_here


def test_threads_keep_their_order_against_other_processes(connect, patient_queue):
    here, there, served = connect(ttl=20), connect(ttl=20), []

    def wait(coordinator, number):
        with coordinator.lock("job"):
            served.append(number)

    arrivals = [(here, 1), (here, 1), (there, 2), (here, 3), (there, 4), (there, 4)]
    with here.lock("job"):
        waiters = []
        for number, (coordinator, tickets) in enumerate(arrivals):
            before = waiting_here(coordinator)
            waiters.append(in_thread(wait, coordinator, number))
            until(lambda each=coordinator, before=before: waiting_here(each) > before)
            until_queued(here, "job", tickets)
    for waiter in waiters:
        waiter.result(60)
    assert served == list(range(len(arrivals)))


def test_tasks_that_arrive_together_share_one_ticket_and_keep_their_order(connect):
    holder, coordinator, served = connect(ttl=20), connect(ttl=20), []

    async def wait(number):
        async with coordinator.lock("job"):
            served.append(number)

    async def main():
        lease = await holder.elector("job").aacquire()
        everyone = asyncio.gather(*map(wait, range(30)))
        await asyncio.to_thread(until, lambda: records(holder, "next/job"))
        assert len(records(holder, "queue/job")) == 1
        await lease.arelease()
        await everyone

    asyncio.run(main())
    assert served == list(range(30))


@pytest.mark.network
def test_a_far_waiter_is_served_in_its_turn(service, connect):
    done, grants = threading.Event(), itertools.count()

    def keep_coming(near):
        while not done.is_set():
            with near.lock("job"):
                next(grants)
                time.sleep(0.1)

    with service.proxied() as (url, proxy):
        far, observer = connect(url, ttl=30, connect_timeout=30, identity="far"), connect(ttl=20)
        with far.lock("warm"):
            proxy.delay = 0.15
        others = [in_thread(keep_coming, connect(ttl=20)) for _ in range(3)]
        try:
            until(lambda: records(observer, "queue/job"))
            waiting = in_thread(far.elector("job").acquire)
            until(lambda: waiting_here(far) or waiting.done(), 60)
            ticketed_at = next(grants)
            waiting.result(90)
            # Three are ahead of it. On a busy machine it may be passed over once, and then takes its number again.
            assert next(grants) - ticketed_at < 50
        finally:
            done.set()
            proxy.delay = 0
            far.close()
        for other in others:
            other.result(60)
