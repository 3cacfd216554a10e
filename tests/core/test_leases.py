"""The core's policy for locks and leases, which no backend changes."""

import asyncio
import contextvars
import json
import logging
import threading
import time
from unittest.mock import Mock

import pytest
import time_machine
from prometheus_client import CollectorRegistry

import leaderlib
from leaderlib.clock import now
from leaderlib.prometheus import Metrics
from tests.backends.probes import outlives
from tests.children import Child
from tests.threads import started_threads
from tests.waiting import in_thread, records, remembered, stopwatch, until, until_queued


def test_a_loss_is_raised_at_the_end_or_noted_on_the_blocks_own_exception(fake):
    coordinator = fake.connect()
    with pytest.raises(leaderlib.LeaseLost), coordinator.lock("job"):
        fake.lose("job")
    with pytest.raises(KeyError) as error, coordinator.lock("job"):  # noqa: PT012
        fake.lose("job")
        raise KeyError
    assert "was lost" in error.value.__notes__[0]


def test_current_lease_is_the_innermost_of_this_thread(fake):
    coordinator = fake.connect()
    with coordinator.lock("outer") as outer:
        with coordinator.lock("inner") as inner:
            assert leaderlib.current_lease() is inner
            assert in_thread(leaderlib.current_lease).result() is None
        assert leaderlib.current_lease() is outer
    assert leaderlib.current_lease() is None


def test_a_lock_may_be_left_on_another_thread_than_it_was_entered_on(fake):
    lock = fake.connect().lock("job")
    in_thread(lock.__enter__).result()
    lock.__exit__(None, None, None)
    assert fake.holder("job") is None


def test_locks_are_not_reentrant(fake):
    coordinator = fake.connect()
    with coordinator.lock("job") as lease:
        with pytest.raises(leaderlib.Deadlock, match="not reentrant"), coordinator.lock("job"):
            pass
        assert lease.valid


def test_a_lost_lease_that_is_still_being_released_is_no_reentry(fake, monkeypatch):
    coordinator = fake.connect()
    backend, releasing, again = coordinator._engine().service._backend, threading.Event(), threading.Event()
    release = backend.release

    def slow_release(claim, deadline):
        releasing.set()
        again.wait(20)
        release(claim, deadline)

    monkeypatch.setattr(backend, "release", slow_release)
    with coordinator.lock("job") as lease:
        lease._managed.abandon()  # as the timer does when the margin after a loss is over
        assert releasing.wait(20)
    threading.Timer(0.2, again.set).start()
    with coordinator.lock("job") as successor:
        assert successor.token > lease.token


def test_lock_all_takes_all_or_none(fake):
    coordinator = fake.connect()
    with fake.held("b"), pytest.raises(leaderlib.Busy), coordinator.lock_all(["c", "b", "a"], timeout=0):
        pass
    assert [fake.holder(name) for name in "abc"] == [None] * 3
    with coordinator.lock_all(["c", "b", "a", "b"]) as leases:
        assert sorted(leases, key=lambda name: leases[name].token) == ["a", "b", "c"]


def test_a_long_wait_with_no_cycle_is_no_deadlock_and_costs_an_empty_handed_waiter_nothing(fake):
    def wait(coordinator, *names):
        with coordinator.lock_all(names):
            pass

    first = fake.connect()
    with first.lock("z"):
        empty_handed = in_thread(wait, fake.connect(), "z")
        until_queued(first, "z")
        chain = [in_thread(wait, fake.connect(), "y", "z")]
        until(lambda: fake.holder("y"))
        chain.append(in_thread(wait, fake.connect(), "x", "y"))
        # A summary from each of the two, and a description of the one that holds a name which is wanted.
        until(lambda: len(records(first, "waits/all")) == 3)
        with pytest.raises(TimeoutError):
            chain[1].result(1.5)
        assert len(records(first, "waits/all")) == 3
    assert [waiter.exception() for waiter in (empty_handed, *chain)] == [None] * 3


def test_threads_of_one_coordinator_can_deadlock_too(fake):
    coordinator, together = fake.connect(), threading.Barrier(2)

    def cross(first, second):
        with coordinator.lock(first):
            together.wait()
            with coordinator.lock(second):
                pass

    outcomes = [each.exception(10) for each in (in_thread(cross, "a", "b"), in_thread(cross, "b", "a"))]
    assert {type(outcome) for outcome in outcomes} == {type(None), leaderlib.Deadlock}


def test_a_hanging_or_raising_callback_delays_no_renewal_and_no_other_callback(fake):
    coordinator, never, calls = fake.connect(ttl=3), threading.Event(), []
    coordinator.on_event(lambda event: event.kind == "lost" and never.wait())
    doomed, kept = coordinator.elector("doomed").acquire(), coordinator.elector("kept").acquire()
    for callback in (lambda _: never.wait()), (lambda _: 1 / 0), calls.append:
        doomed.on_lost(callback)
    fake.connect().evict("doomed")
    outlives(kept)
    until(lambda: calls)
    doomed.on_lost(calls.append)
    assert calls == [doomed, doomed]
    never.set()


def test_a_step_of_the_wall_clock_changes_nothing(fake):
    with fake.connect(ttl=3).lock("job") as lease:
        for step in 3600, -3600:
            with time_machine.travel(time.time() + step):
                outlives(lease, 1)


def test_an_unexpected_error_in_the_renewal_loses_the_leases_and_says_why(fake, caplog):
    coordinator = fake.connect(ttl=2)
    lease = coordinator.elector("job").acquire()
    coordinator._engine().service._backend.renew = Mock(side_effect=ZeroDivisionError)
    assert lease.wait_for_stop(10)
    until(lambda: "ZeroDivisionError" in caplog.text)


def test_closing_keeps_the_name_of_a_running_block_until_it_ends(fake):
    coordinator = fake.connect()
    coordinator.elector("idle").acquire()
    waiter = in_thread(coordinator.elector("idle").acquire)
    until_queued(coordinator, "idle")
    with pytest.raises(leaderlib.LeaseLost, match="closed"), coordinator.lock("job") as lease:  # noqa: PT012
        coordinator.close()
        assert (lease.valid, fake.holder("job").token, fake.holder("idle")) == (False, lease.token, None)
    assert fake.holder("job") is None
    assert isinstance(waiter.exception(5), leaderlib.ConfigError)
    with pytest.raises(leaderlib.ConfigError, match="closed"), coordinator.lock("job"):
        pass


def test_closing_ends_every_thread(fake):
    with started_threads() as threads, fake.connect() as coordinator:
        elector = coordinator.elector("job", healthy=lambda: True)
        elector.start()
        until(lambda: elector.is_leader)
    assert threads
    until(lambda: not threads.alive())


def test_an_interrupt_at_any_moment_of_acquiring_leaves_nothing_behind(tmp_path, children):
    child = children(
        Child.python(
            """
            import random, signal
            rng, armed, count = random.Random(1), False, 0

            def interrupt(*_):
                if armed:
                    raise KeyboardInterrupt

            signal.signal(signal.SIGALRM, interrupt)
            other = leaderlib.connect("memory://interrupts")
            other.elector("held").acquire()
            coordinator.elector("warm").acquire().release()
            for name in ["free"] * 3000 + ["held"] * 500:
                lock = coordinator.lock(name, timeout=0.002)
                try:
                    try:
                        armed = True
                        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-5 if name == "free" else 4e-4))
                        with lock:
                            armed = False
                    finally:
                        armed = False
                except KeyboardInterrupt:
                    count += 1
                except leaderlib.Busy:
                    pass
            backend, end, keys = other._engine().service._backend, now() + 10, ["lock/free", "queue/held", "next/held"]
            while (left := [key for key in keys if backend.ids(key, end)]) and now() < end:
                time.sleep(0.05)
            say(count > 100, left)
            """,
            url="memory://interrupts",
            ttl=3,
        )
    )
    assert child.hear() == [True, []]


def test_many_names_and_timeouts_leave_no_memory_behind(fake):
    coordinator = fake.connect()
    engine = coordinator._engine()
    for number in range(5000):
        with coordinator.lock(f"name{number}", max_hold=3600):
            pass
    with fake.held("job"):
        for _ in range(200):
            with pytest.raises(leaderlib.Busy), coordinator.lock("job", timeout=0.001):
                pass
    until(lambda: not remembered(coordinator))
    assert len(engine.runtime.timers._times) < 200
    assert not fake._store.claims


def test_the_stored_records_keep_their_format(fake):
    coordinator = fake.connect(identity="me", namespace="my app")
    coordinator.elector("orders/42", value="v", priority=2).acquire()
    with time_machine.travel(86_400, tick=False):
        coordinator.scheduled("job", every=60)(dict)()
    store = coordinator._engine().service._backend.service
    ((id, (_, record)),) = store.claims["my%20app/lock/orders%2F42"].items()
    assert record.data == f'{{"id":"{id}","v":1,"identity":"me","value":"v","priority":2}}'
    assert json.loads(store.values["my%20app/lock/job"]) | {"token": 0} == {
        "v": 1,
        "slot": "1970-01-02T00:00:00+00:00",
        "attempt": 1,
        "runner": "me",
        "token": 0,
        "outcome": "done",
        "ended": "1970-01-02T00:00:00+00:00",
        "shutdown": False,
        "deaths": 0,
    }


def test_events_become_metrics_with_bounded_labels(fake, caplog):
    coordinator, registry = fake.connect(ttl=3), CollectorRegistry()
    coordinator.on_event(Metrics(names=["orders/*", "leader"], registry=registry))
    for number in range(20):
        with coordinator.lock(f"orders/{number}"), coordinator.lock(f"user-{number}"):
            pass
    with fake.held("leader"):
        coordinator.singleton("leader")(print)()
    coordinator.elector("leader").acquire()
    value = registry.get_sample_value
    assert value("leaderlib_held", {"name": "leader"}) == 1
    with fake.outage():
        until(lambda: value("leaderlib_events_total", {"name": "leader", "kind": "lost"}) == 1)
    until(lambda: value("leaderlib_held", {"name": "leader"}) == 0)
    assert value("leaderlib_renewal_failures_total") >= 1
    assert value("leaderlib_events_total", {"name": "leader", "kind": "skipped"}) == 1
    assert value("leaderlib_hold_seconds_count", {"name": "orders/*"}) == 20
    names = {sample.labels.get("name") for metric in registry.collect() for sample in metric.samples}
    assert names == {"orders/*", "leader", "other", None}
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert [("simulated outage; trying" in text.replace(")", "")) for text in warnings].count(True) == 1


def test_the_fake_service_is_away_and_back_with_no_waiting(fake):
    coordinator = fake.connect()
    lease = coordinator.elector("job").acquire()
    with stopwatch() as elapsed:
        with fake.outage(lose_leases=True):
            assert not lease.valid
            with pytest.raises(leaderlib.Unavailable), coordinator.lock("other"):
                pass
        with coordinator.lock("job", timeout=0):
            assert elapsed() < coordinator._engine().service.call_timeout


def test_a_thread_cannot_wait_for_a_name_that_it_leads_or_that_a_task_on_its_loop_holds(fake):
    coordinator = fake.connect()

    def wait():
        with pytest.raises(leaderlib.Deadlock), coordinator.lock("job"):
            pass

    async def main():
        async with coordinator.lock("job"):
            contextvars.Context().run(wait)

        with coordinator.lock("job"):  # the `async` is forgotten
            contextvars.Context().run(wait)

    asyncio.run(main())
    coordinator.elector("job").acquire()
    wait()


def test_lock_all_begins_again_after_an_outage_has_cost_it_the_first_names(fake):
    def take_both():
        with fake.connect(ttl=5).lock_all(["a", "b"]) as leases:
            return [lease.valid for lease in leases.values()]

    with fake.held("b"):
        taking = in_thread(take_both)
        until_queued(fake.connect(), "b")
        with fake.outage(lose_leases=True):
            pass
    assert taking.result(20) == [True, True]


def test_a_waiters_claim_that_lands_late_does_not_block_those_ahead_of_it(fake):
    holder, ahead, late = fake.connect(), fake.connect(ttl=5), fake.connect(ttl=5)
    backend, delayed = late._engine().service._backend, []
    claim = backend.claim

    def lose_the_first(*arguments):
        if not delayed:
            delayed.append(arguments[0])
            raise leaderlib.Unavailable
        return claim(*arguments)

    backend.claim, late._engine().service.connect_timeout = lose_the_first, 5
    with holder.lock("job") as lease:
        first = in_thread(ahead.elector("job").acquire)
        until_queued(holder, "job")
        in_thread(late.elector("job").acquire)
        until_queued(holder, "job", 2)
        with fake._store.lock:
            lease.release()
            assert claim(delayed[0], None, now() + 1).id == delayed[0].id
    assert first.result(10).valid


def test_a_session_that_opens_too_slowly_is_unavailable(fake):
    coordinator = fake.connect(ttl=0.1)
    backend = coordinator._engine().service._backend
    backend.open = lambda deadline, open=backend.open: time.sleep(0.1) or open(deadline)
    with pytest.raises(leaderlib.Unavailable, match="longer"), coordinator.lock("job"):
        pass
