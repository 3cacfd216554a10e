import logging
import signal
import threading
import time

import pytest

import leaderlib
from tests.children import Child
from tests.waiting import in_thread, until, until_queued


def test_one_elector_leads_at_a_time(fake, caplog):
    caplog.set_level(logging.INFO, "leaderlib")
    coordinator = fake.connect()
    one, other = coordinator.elector("job"), coordinator.elector("job")
    lease = one.try_acquire()
    assert (one.acquire(), other.try_acquire(), one.is_leader, other.is_leader) == (lease, None, True, False)
    with pytest.raises(leaderlib.Busy):
        other.acquire(timeout=0.01)
    one.resign()
    assert (one.is_leader, lease.should_stop) == (False, True)
    assert other.try_acquire().token > lease.token
    logged = [each.message.split()[0] for each in caplog.records if each.thread == threading.get_ident()]
    assert logged == ["elected", "resigned", "elected"]


def test_run_campaigns_again_after_a_loss_or_a_step_down_and_returns_the_works_own_result(fake):
    elector, tokens = fake.connect().elector("job"), []

    def work(lease):
        tokens.append(lease.token)
        if len(tokens) == 1:
            fake.lose("job")
            lease.check()
        if len(tokens) == 2:
            elector.resign()
        return len(tokens)

    assert elector.run(work) == 3
    assert tokens == sorted(set(tokens))
    assert fake.holder("job") is None


def test_an_exception_in_the_work_resigns_and_goes_on_to_the_caller(fake):
    with pytest.raises(ZeroDivisionError):
        fake.connect().elector("job").run(lambda _: 1 / 0)
    assert fake.holder("job") is None


def test_run_rides_out_an_outage_and_stop_waits_for_the_work(fake, caplog):
    elector, working, drained = fake.connect().elector("job"), threading.Event(), []

    def work(lease):
        working.set()
        drained.append(lease.wait_for_stop() and lease.valid)

    with fake.outage():
        running = in_thread(elector.run, work)
        until(lambda: "trying again" in caplog.text)
    assert working.wait(20)
    elector.stop()
    assert (drained, fake.holder("job"), running.result()) == ([True], None, None)


def test_resign_lets_a_waiting_peer_lead(fake, patient_queue):
    one, other = fake.connect().elector("job"), fake.connect().elector("job")
    one.start()
    until(lambda: one.is_leader)
    other.start()
    until(lambda: "leaderlib/next/job" in fake._store.claims)
    one.resign()
    assert not one.is_leader
    until(lambda: other.is_leader)
    until_queued(fake.connect(), "job")


def test_callbacks_alternate_even_when_they_raise_or_stop_the_elector(fake):
    elector, calls = fake.connect().elector("job"), []

    def on_elected(lease):
        calls.append("elected")
        if len(calls) == 1:
            raise RuntimeError
        if len(calls) == 3:
            fake.lose("job")
        if len(calls) == 5:
            elector.stop()

    elector.start(on_elected, lambda _: calls.append("lost"))
    until(lambda: not elector._campaign.running)
    assert calls == ["elected", "lost"] * 3


def test_an_unhealthy_elector_steps_down_and_stays_out(fake):
    healthy = threading.Event()
    elector = fake.connect(ttl=3).elector("job", healthy=healthy.is_set)
    assert elector.try_acquire() is None
    healthy.set()
    lease = elector.acquire()
    healthy.clear()
    until(lambda: not lease.valid and not fake.holder("job"))
    elector.start()
    for _ in range(2):
        healthy.set()
        until(lambda: elector.is_leader)
        healthy.clear()
        until(lambda: not fake.holder("job"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("loop", ["elector('job').run(work)", "partitions('job', count=1).run(lambda _, x: work(x))"])
def test_a_signal_drains_the_work_then_releases_then_ends_the_process(number, loop, tmp_path, children, connect_to):
    url = f"sqlite:///{tmp_path}/locks.db"
    code = f"""
        def work(lease):
            say("working")
            lease.wait_for_stop()
            time.sleep(2.1)  # longer than a lease lasts unrenewed
            say(lease.valid)

        coordinator.{loop}
    """
    child = children(Child.python(code, url=url, ttl=3))
    child.hear()
    child.signal(number)
    assert (child.hear(), child.wait()) == (True, -number)
    assert connect_to(url, namespace="leaderlib").elector("job").leader() is None


def test_acquiring_again_after_being_asked_to_stop_yields_to_the_higher_priority(fake, patient_queue):
    low = fake.connect(ttl=5).elector("job")
    lease = low.acquire()
    preferred = in_thread(fake.connect().elector("job", priority=1).acquire)
    assert lease.wait_for_stop(10)
    assert (lease.valid, low.try_acquire(), preferred.result().valid) == (True, None, True)


def test_a_predicate_that_hangs_holds_up_neither_stop_nor_a_timeout(fake):
    calls, never = [], threading.Event()
    elector = fake.connect(ttl=600).elector("job", healthy=lambda: calls.append(1) or never.wait())
    try:
        elector.start()
        until(lambda: calls)
        in_thread(elector.stop).result(20)
        assert isinstance(in_thread(elector.acquire, 0.1).exception(20), leaderlib.Busy)
        assert calls == [1]
    finally:
        never.set()


def test_a_leader_whose_predicate_hangs_for_a_ttl_steps_down_and_says_why(fake, caplog):
    hang, never = threading.Event(), threading.Event()
    lease = fake.connect(ttl=3).elector("job", healthy=lambda: not hang.is_set() or never.wait()).acquire()
    hang.set()
    assert lease.wait_for_stop(20)
    until(lambda: "has not returned" in caplog.text)
    never.set()


def test_acquire_under_start_gets_the_campaigns_lease_and_stop_ends_both(fake):
    elector, elected = fake.connect().elector("job"), []
    elector.start(elected.append)
    lease = elector.acquire()
    assert [lease] == until(lambda: elected)
    elector.stop()
    assert (lease.valid, fake.holder("job"), fake._store.claims) == (False, None, {})


@pytest.mark.parametrize("started", [False, True])
def test_stop_ends_an_acquire_that_is_waiting(fake, started):
    coordinator = fake.connect()
    elector, waiting = coordinator.elector("job"), threading.Event()
    with fake.held("job"):
        if started:
            elector.start()
        acquiring = in_thread(lambda: waiting.set() or elector.acquire())
        waiting.wait()
        until_queued(coordinator, "job")
        time.sleep(0.2 * started)  # nothing shows that it is waiting for the campaign
        elector.stop()
        assert "stopped" in str(acquiring.exception(20))
    until(lambda: not fake._store.claims)
    assert elector.acquire().valid


def test_resigning_while_another_leads_returns_at_once(fake, patient_queue):
    elector = fake.connect(ttl=600).elector("job")
    elector.start()
    elector.acquire()
    successor = in_thread(fake.connect().elector("job").acquire)
    until(lambda: "leaderlib/next/job" in fake._store.claims)
    elector.resign()
    successor.result(20)
    until_queued(fake.connect(), "job")
    in_thread(elector.resign).result(20)
