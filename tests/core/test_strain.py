"""The core with many waiters, many leases, and a session that is about to lapse."""

import asyncio
import gc
import logging
import signal
import sys
import threading
import time
import tracemalloc
import types
from collections import Counter

import psutil
import pytest

import leaderlib
from tests.children import Child
from tests.waiting import in_thread, records, remembered, until, until_queued


def count_requests(coordinator):
    backend, counts = coordinator._engine().service._backend, Counter()
    for name in "claim", "release", "read", "ids":
        method = getattr(backend, name)
        setattr(backend, name, lambda *args, name=name, method=method: counts.update([name]) or method(*args))
    return counts


def test_a_thousand_holders_that_wait_for_one_name_cost_hardly_any_request_for_detection(fake):
    coordinator, other = fake.connect(ttl=60), fake.connect(ttl=60)
    counts, waiting = count_requests(coordinator), []

    async def settle(number):
        async with coordinator.lock(f"order/{number}"):
            waiting.append(number)
            async with coordinator.lock("ledger"):
                pass

    async def main():
        async with other.lock("ledger"):
            everyone = asyncio.gather(*map(settle, range(1000)))
            await asyncio.to_thread(until, lambda: len(waiting) == 1000 and records(other, "waits/all"))
            assert len(records(other, "waits/all")) <= 2  # the summary, and maybe the one that it replaces
        await everyone

    asyncio.run(main())
    assert 4000 <= counts.total() < 6000  # describing each waiter would add 2,000
    until(lambda: not remembered(coordinator) and not records(other, "waits/all"))


def test_one_cycle_among_a_thousand_waiters_has_the_last_to_join_as_its_victim(fake):
    coordinator, other, victims = fake.connect(ttl=60), fake.connect(ttl=60), []

    async def settle(number):
        async with coordinator.lock(f"order/{number}"), coordinator.lock("ledger"):
            pass

    async def audit(entered, go):
        async with other.lock("ledger"):
            entered.set()
            await go.wait()
            with pytest.raises(leaderlib.Deadlock) as error:
                async with other.lock("order/7"):
                    pass
            victims.append(error.value.cycle)

    async def main():
        entered, go = asyncio.Event(), asyncio.Event()
        auditing = asyncio.create_task(audit(entered, go))
        await entered.wait()
        everyone = asyncio.gather(*map(settle, range(1000)))
        waits = coordinator._engine().waiting.deadlocks._waits
        await asyncio.to_thread(until, lambda: sum(bool(wait.joined) for wait in list(waits)) == 1000)
        go.set()
        await asyncio.gather(auditing, everyone)

    asyncio.run(main())
    assert victims == [("order/7", "ledger")]


def test_leaving_one_of_many_lost_leases_does_not_go_through_them_all(fake, monkeypatch):
    def bytes_to_release(lease):
        tracemalloc.start()
        try:
            lease.release()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(logging.getLogger("leaderlib"), "disabled", True)
    coordinator = fake.connect(ttl=600)
    leases = [coordinator.elector(f"job{number}").acquire() for number in range(5000)]
    with fake.outage(lose_leases=True):
        pass
    assert min(map(bytes_to_release, leases[:20])) < 20_000  # a copy of their table takes five times that
    coordinator.close()


def test_no_lease_is_granted_on_a_session_that_is_about_to_lapse(fake):
    coordinator = fake.connect(ttl=6)
    old = coordinator.elector("old").acquire()
    backend, stuck = coordinator._engine().service._backend, threading.Event()
    renew, doomed = backend.renew, old._managed.session.id
    backend.renew = lambda session, *rest: (session == doomed and stuck.wait()) or renew(session, *rest)
    try:
        until(lambda: old.remaining < 1.5)
        with coordinator.lock("job") as lease:
            assert lease.remaining > 1.9
    finally:
        stuck.set()


@pytest.mark.on("redis")
def test_a_job_that_follows_a_freeze_and_dropped_connections_has_time_to_run(service, spawn):
    with service.proxied() as (url, proxy):
        code = """
            lease = coordinator.elector("before").acquire()
            while lease.remaining < 3.9:  # until just after a renewal
                time.sleep(0.001)
            say(now() + lease.remaining)
            input()
            say(coordinator.singleton("job")(lambda: time.sleep(1) or "done")())
        """
        child = spawn(code, url=url, ttl=6)
        lapses_at = child.hear()
        child.signal(signal.SIGSTOP)
        proxy.delay_one(1)  # the renewal that is overdue
        child.tell()
        time.sleep(max(lapses_at - leaderlib.clock.now() - 0.5, 0))
        child.signal(signal.SIGCONT)
        assert child.hear() == "done"


def test_max_hold_of_lock_all_counts_from_entry(fake):
    def take_both():
        with fake.connect().lock_all(["a", "b"], max_hold=1) as leases:
            return leases["a"].valid

    with fake.held("b"):
        taking = in_thread(take_both)
        until_queued(fake.connect(), "b")
        time.sleep(1.1)
    assert taking.result(20)


def test_an_interrupt_at_any_moment_of_leaving_lock_all_frees_every_name(children):
    code = """
        import random, signal
        rng, names, count = random.Random(1), [f"name{number}" for number in range(20)], 0

        def interrupt(_, frame):
            entering_exit = frame.f_code.co_name == "__exit__" and frame.f_lasti <= 2  # which nothing can guard
            if armed and frame.f_code.co_name != "<module>" and not entering_exit:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(1000):
            armed = False
            try:
                with coordinator.lock_all(names, timeout=10):
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2e-4))
            except KeyboardInterrupt:
                count += 1
            armed = False
        with leaderlib.connect("memory://leaving").lock_all(names, timeout=10):
            say(count > 100)
    """
    assert children(Child.python(code, url="memory://leaving", ttl=60)).hear()


@pytest.mark.on("sqlite", "redis", "zookeeper")
def test_a_lock_or_a_stop_in_a_signal_handler_works_or_raises(spawn):
    code = """
        import collections, faulthandler, random, signal
        faulthandler.dump_traceback_later(30, exit=True)
        rng, outcomes, elector = random.Random(1), collections.Counter(), coordinator.elector("leader")

        def handler(*_):
            global handled
            try:
                if rng.random() < 0.2:
                    elector.stop()
                else:
                    with coordinator.lock(rng.choice(["busy", "other"])):
                        pass
                outcomes["worked"] += 1
            except (RuntimeError, leaderlib.Deadlock):
                outcomes["raised"] += 1
            handled = True

        signal.signal(signal.SIGALRM, handler)
        for _ in range(300):
            handled = False
            elector.stop()
            elector.start()
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-3))
            while not handled:
                with coordinator.lock("busy"):
                    pass
        say(outcomes["worked"] > 0, outcomes["raised"] > 0)
    """
    assert spawn(code, ttl=20).hear() == [True, True]


@pytest.mark.on("redis", "postgresql", "zookeeper")
@pytest.mark.parametrize("kind", ["Exception", "TimeoutError"])
def test_a_time_limit_that_a_signal_handler_raises_in_a_request_reaches_the_caller(service, spawn, kind):
    code = f"""
        import signal
        class TimeLimit({kind}): pass
        def expire(*_): raise TimeLimit
        signal.signal(signal.SIGUSR1, expire)
        with coordinator.lock("warm"):
            pass
        say("ready")
        input()
        try:
            with coordinator.lock("job"):
                say("ran")
        except TimeLimit:
            say("stopped")
    """
    with service.proxied() as (url, proxy):
        child = spawn(code, url=url, ttl=60, connect_timeout=60)
        child.hear()
        request = proxy.delay_one(1)
        child.tell()
        assert request.caught.wait(30)
        child.signal(signal.SIGUSR1)
        assert child.hear(10) == "stopped"


@pytest.mark.on("redis")
def test_a_coordinator_that_is_dropped_unclosed_leaks_nothing(service, spawn, connect):
    code = """
        import gc, threading
        def wait():
            try:
                with leaderlib.connect(**json.loads(os.environ["OPTIONS"])).lock("job", timeout=0.3):
                    pass
            except leaderlib.Busy:
                pass
        say("ready")
        input()
        wait()
        gc.collect()
        say("dropped")
        input()
    """
    with connect(ttl=20).lock("job"):
        child = spawn(code, ttl=20)
        child.hear()
        process = psutil.Process(child.pid)
        before = process.num_threads(), process.num_fds()
        child.tell()
        child.hear()
        until(lambda: (process.num_threads(), process.num_fds()) == before)


def test_a_dropped_coordinator_keeps_its_leases_and_observers(fake):
    lease = leaderlib.connect(fake.url, ttl=3).elector("job").acquire()
    changes = leaderlib.connect(fake.url).elector("job").observe()
    assert next(changes).token == lease.token
    gc.collect()
    assert not lease.wait_for_stop(2.5)
    lease.release()
    assert next(changes) is None
    until(lambda: not fake._store.expiries)


def test_a_coroutine_function_is_refused_as_a_callback(fake, caplog):
    async def callback(_):
        pass

    coordinator = fake.connect()
    lease = coordinator.elector("job").acquire()
    for register in coordinator.on_event, lease.on_lost:
        with pytest.raises(TypeError, match="plain function"):
            register(callback)
    lease.on_lost(lambda lease: callback(lease))
    fake.lose("job")
    until(lambda: "nothing awaits" in caplog.text)


def test_a_lock_may_be_taken_while_another_thread_is_importing_asyncio(fake, monkeypatch):
    coordinator = fake.connect()
    monkeypatch.setitem(sys.modules, "asyncio", types.ModuleType("asyncio"))
    with coordinator.lock("job") as lease:
        assert lease.valid
