"""For a while, no thread can be started."""

import contextlib
import threading
from unittest import mock

import pytest

import leaderlib
from tests.waiting import in_thread, until


@contextlib.contextmanager
def no_threads(coordinator):
    refusal = mock.Mock(side_effect=RuntimeError("can't start new thread"))
    with mock.patch.object(coordinator._engine().runtime.host, "start_thread", refusal):
        yield refusal


def test_a_campaign_in_an_outage_goes_on(fake, caplog):
    coordinator = fake.connect()
    elector = coordinator.elector("job")
    with fake.outage():
        elector.start()
        until(lambda: "trying again" in caplog.text)
        with no_threads(coordinator) as refusal:
            until(lambda: refusal.call_count >= 3)
    until(lambda: elector.is_leader)


def test_a_hook_waits_for_a_thread_and_does_not_borrow_the_renewals(fake):
    coordinator, threads = fake.connect(ttl=3), []
    coordinator.elector("job").acquire()
    coordinator.on_event(lambda _: threads.append(threading.current_thread().name))
    with fake.outage(), no_threads(coordinator) as refusal:
        until(lambda: refusal.call_count >= 3)
        assert not threads
    assert until(lambda: set(threads)) == {"leaderlib-report"}


def test_a_campaign_that_could_not_start_may_be_stopped_and_started_again(fake):
    coordinator = fake.connect()
    elector = coordinator.elector("job")
    with no_threads(coordinator), pytest.raises(RuntimeError):
        elector.start()
    in_thread(elector.stop).result(20)
    elector.start()
    assert isinstance(elector.acquire(20), leaderlib.Lease)
