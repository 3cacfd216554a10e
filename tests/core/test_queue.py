"""The queue when waiters stall, and when there are very many."""

import asyncio
import math
import threading

import pytest

from leaderlib.core.waiting import local_queue, tickets
from leaderlib.core.waiting.acquisition import Acquisition, Position, State
from tests.waiting import in_thread, records, stopwatch, until, until_queued, waiting_here


@pytest.fixture
def loop():
    """An event loop that runs only when the test says so."""
    with asyncio.Runner() as runner:
        yield runner.get_loop()


def take(coordinator):
    with coordinator.lock("job"):
        pass


def queue_a_task(loop, coordinator):
    async def wait():
        async with coordinator.lock("job"):
            pass

    before = waiting_here(coordinator)
    loop.create_task(wait())
    until(lambda: loop.run_until_complete(asyncio.sleep(0.01)) or waiting_here(coordinator) > before)


def test_a_frozen_process_is_passed_over_once_however_many_tickets_it_has(fake, loop):
    frozen, alive, waiters = fake.connect(ttl=600), fake.connect(ttl=600), []
    with fake.held("job"):
        for count in range(1, 9):
            queue_a_task(loop, frozen)
            waiters.append(in_thread(take, alive))
            until_queued(alive, "job", 2 * count)
    with stopwatch() as elapsed:
        for waiter in waiters:
            waiter.result(60)
        assert elapsed() < 4  # a waiter that gets no hint looks again after 5 s


def test_a_task_on_a_loop_that_has_stopped_does_not_block_the_threads_behind_it(fake, loop):
    coordinator = fake.connect(ttl=3)
    with fake.held("job"):
        queue_a_task(loop, coordinator)
        waiter = in_thread(take, coordinator)
        until(lambda: waiting_here(coordinator) == 2)
    waiter.result(30)


def test_one_process_has_a_bounded_number_of_tickets(fake, monkeypatch, patient_queue):
    monkeypatch.setattr(local_queue, "MOST_TICKETS", 3)
    pair, waiters = [fake.connect(), fake.connect()], []
    with fake.held("job"):
        for count in range(1, 7):
            for coordinator in pair:
                waiters.append(in_thread(take, coordinator))
                until(lambda each=coordinator, count=count: waiting_here(each) == count)
        assert len(records(pair[0], "queue/job")) == 6
    for waiter in waiters:
        waiter.result(30)


def test_a_waiter_whose_session_has_ended_asks_again_for_a_lower_priority_to_yield(fake):
    low, high = fake.connect(ttl=3), fake.connect(ttl=3)
    backend, deaf = low._engine().service._backend, threading.Event()
    backend.ids = lambda key, deadline, ids=backend.ids: [] if deaf.is_set() else ids(key, deadline)
    deaf.set()
    lease = low.elector("job").acquire()
    high.elector("job", priority=1).start()
    until(lambda: records(high, "requests/all"))
    with fake._store.lock:
        fake._store.end(high._engine().sessions.current.id)
    deaf.clear()
    assert lease.wait_for_stop(20)
    assert lease.valid


def last_of_five():
    """An acquisition behind four other processes, and all five tickets."""
    queue = [tickets.id_prefix(0, number, f"{number:010}", 0) for number in range(1, 6)]
    waiter = Acquisition(math.inf, None, eager=False, expects_queue=False)
    waiter.promoted(Position(), now=0)
    waiter.queue_read(queue[:-1], now=0, ticket_is_live=False)
    waiter.ticket_taken(queue[-1], now=0)
    return waiter, queue


def test_a_waiter_that_has_passed_over_a_dead_head_looks_at_the_next_one_soon():
    waiter, queue = last_of_five()
    assert (waiter.state, waiter.look_at) == (State.FOLLOWING, math.inf)
    waiter.head_skipped()
    waiter.queue_read(queue[1:], now=10, ticket_is_live=True)
    assert (waiter.state, waiter.look_at) == (State.FOLLOWING, 10 + tickets.GRACE)


def test_a_regular_look_checks_the_holder_even_if_the_queue_has_moved_unannounced():
    waiter, queue = last_of_five()
    waiter.woke(now=5, hinted=False)
    waiter.queue_read([*queue[:3], queue[-1]], now=5, ticket_is_live=True)
    assert waiter.state is State.READING_HOLDER
