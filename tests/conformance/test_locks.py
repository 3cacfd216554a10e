"""Locks, as one process sees them."""

import asyncio
import itertools
import random
import threading
import time
from functools import partial

import pytest

import leaderlib
from leaderlib.clock import now
from leaderlib.contract import Claim
from tests.threads import started_threads
from tests.waiting import in_thread, records, remembered, until, until_queued


@pytest.fixture
def connect(connect):
    """A busy machine can cost a short lease its renewal, so only the tests that wait for one ask for a short TTL."""
    return partial(connect, ttl=20)


def test_a_held_name_is_busy_and_a_released_one_is_free_at_once(connect):
    one, other = connect(identity="same"), connect(identity="same")
    with one.lock("job") as first:
        for timeout in 0, 0.2:
            with (
                pytest.raises(leaderlib.Busy, match="'job' is held by 'same'") as busy,
                other.lock("job", timeout=timeout),
            ):
                pass
            assert busy.value.holder == ("same", first.token, "")
    assert not first.valid
    with other.lock("job", timeout=0) as second:
        assert second.token > first.token
        first.release()
        assert one.elector("job").leader().token == second.token


def test_different_names_never_collide(connect):
    names = ["a", "a/", "a/b", "A", ".", "..", "%2F", "/", "정산", " a", "a\0b\n", "{x}*?[", "'; --", "한" * 341 + "x"]
    one, other = connect(), connect()
    with one.lock_all(names, timeout=0) as leases:
        assert {name: other.elector(name).leader().token for name in names} == {n: x.token for n, x in leases.items()}


def test_the_largest_value_arrives_whole(connect):
    value = "\0" * (16 * 1024 - 3) + "한"
    connect().elector("job", value=value).acquire()
    assert connect().elector("job").leader().value == value


def test_threads_that_share_a_lock_object_exclude_each_other(connect):
    locks = [connect().lock("job"), connect().lock("job")]
    inside, tokens = threading.Lock(), []

    def work(lock):
        for _ in range(10):
            with lock as lease:
                assert inside.acquire(blocking=False)
                tokens.append(lease.token)
                time.sleep(0.001)
                inside.release()

    for worker in [in_thread(work, lock) for lock in locks * 3]:
        worker.result()
    assert len(tokens) == 60
    assert tokens == sorted(set(tokens))


def test_a_busy_holder_keeps_its_lease_for_five_ttls(connect, service):
    with connect(ttl=service.ttl).lock("job") as lease:
        assert not lease.wait_for_stop(4.5 * service.ttl)
        end = now() + service.ttl / 2
        while now() < end:  # never lets go of the interpreter by itself
            pass
        assert connect().elector("job").leader().token == lease.token


def test_waiters_are_served_in_the_order_of_their_arrival(connect, patient_queue):
    first, served = connect(), []

    def wait(number):
        with connect().lock("job"):
            served.append(number)

    with first.lock("job"):
        waiters = []
        for number in range(4):
            waiters.append(in_thread(wait, number))
            until_queued(first, "job", number + 1)
        until(lambda: records(first, "next/job"))
    for waiter in waiters:
        waiter.result()
    assert served == [0, 1, 2, 3]


def test_a_process_that_keeps_coming_back_starves_nobody(connect):
    greedy, done, grants = connect(), threading.Event(), []

    def hog():
        while not done.is_set():
            with greedy.lock("job") as lease:
                grants.append(lease.token)

    hogging, modest = in_thread(hog), connect()
    try:
        for _ in range(3):
            seen = len(grants)
            until(lambda seen=seen: len(grants) > seen + 5)
            with modest.lock("job", timeout=20) as lease:
                assert lease.token > grants[-1]
    finally:
        done.set()
    hogging.result()


def test_a_waiter_is_woken_by_the_release_and_not_by_its_timer(connect):
    holder, waiter = connect(ttl=60), connect(ttl=60)
    waiter._engine().watches.reread_interval = lambda: 3600
    with holder.lock("job"):
        waiting = in_thread(waiter.elector("job").acquire)
        until(lambda: records(holder, "next/job"))
    assert waiting.result(20).valid


def test_an_uncontended_lock_makes_two_calls_and_starts_no_thread(connect):
    coordinator, calls = connect(), []
    with coordinator.lock("warm"):
        pass
    backend = coordinator._engine().service._backend

    def counted(name, method):
        return lambda *arguments: calls.append((threading.get_ident(), name)) or method(*arguments)

    for name in "open", "claim", "release", "read", "ids", "load", "watch":
        setattr(backend, name, counted(name, getattr(backend, name)))
    with started_threads() as threads, coordinator.lock("job"):
        pass
    assert threads == []
    assert [name for thread, name in calls if thread == threading.get_ident()] == ["claim", "release"]


def test_a_deleted_record_is_noticed_and_its_release_spares_the_successor(connect, service):
    one, operator = connect(ttl=service.ttl), connect()
    lost = threading.Event()
    with pytest.raises(leaderlib.LeaseLost, match="record is gone"), one.lock("job") as lease:  # noqa: PT012
        lease.on_lost(lambda _: lost.set())
        session = operator._engine().sessions.open(now() + 10)
        operator._engine().service._backend.release(
            Claim(session.id, "lock/job", *records(one, "lock/job")), now() + 10
        )
        successor = operator.elector("job").acquire()
        assert lost.wait(20)
    assert one.elector("job").leader().token == successor.token


def test_max_hold_ends_one_lease_and_frees_its_name_only_after_the_margin(connect, service):
    one, other = connect(ttl=service.ttl), connect()
    with one.lock("kept") as kept:
        asked_at = now()
        with pytest.raises(leaderlib.LeaseLost, match="max_hold"), one.lock("job", max_hold=0.2) as hung:  # noqa: PT012, SIM117
            with other.lock("job"):
                assert not hung.valid
                assert now() >= asked_at + 0.2 + one.granted_ttl / 3
        assert kept.valid


def test_an_evicted_holder_is_invalid_before_the_name_is_free(connect, service):
    lease = connect(identity="stuck", ttl=service.ttl).elector("job").acquire()
    operator = connect()
    waiting = in_thread(lambda: (connect().elector("job").acquire(), lease.valid))
    assert operator.evict("job") == ("stuck", lease.token, "")
    successor, overlapped = waiting.result()
    assert successor.valid
    assert not overlapped
    assert operator.evict("nobody") is None


def test_waiters_that_time_out_or_are_cancelled_leave_nothing_behind(connect):
    one, other, rng = connect(ttl=10), connect(ttl=10), random.Random(1)
    names = [f"name{number}" for number in range(4)]

    async def use(coordinator, name):
        async with coordinator.lock(name, timeout=rng.choice([0.01, None])):
            await asyncio.sleep(0.002)

    async def main():
        for _ in range(8):
            tasks = [asyncio.create_task(use(*each)) for each in itertools.product([one, other] * 2, names)]
            for task in tasks:
                asyncio.get_running_loop().call_later(rng.random() ** 3 * 0.05, task.cancel)
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
            assert {type(each) for each in outcomes} <= {type(None), asyncio.CancelledError, leaderlib.Busy}

    asyncio.run(main())
    keys = [f"{kind}/{name}" for kind in ("lock", "next", "queue") for name in names]
    until(lambda: not any(records(one, key) for key in keys))
    until(lambda: not remembered(one) and not remembered(other))


def test_a_cycle_has_exactly_one_victim(connect):
    names, together = ["a", "b", "c"], threading.Barrier(3)

    def cross(coordinator, first, second):
        with coordinator.lock(first):
            together.wait()
            with coordinator.lock(second):
                pass

    workers = [in_thread(cross, connect(), name, names[index - 1]) for index, name in enumerate(names)]
    (victim,) = filter(None, (worker.exception(30) for worker in workers))
    assert isinstance(victim, leaderlib.Deadlock)
    assert sorted(victim.cycle) == names


def test_many_electors_wait_on_few_threads(connect):
    leader, standby = connect(), connect()
    names = [f"name{number}" for number in range(40)]
    electors = [standby.elector(name) for name in names]
    with leader.lock_all(names), started_threads() as threads:
        for elector in electors:
            elector.start()
        for name in names:
            until_queued(leader, name)
        assert threads.alive() < 30
    until(lambda: all(elector.is_leader for elector in electors), 60)
