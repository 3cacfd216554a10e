"""Calls that wait for each other, and the time between attempts."""

import asyncio
import itertools
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
import time_machine

import leaderlib
from leaderlib.clock import now
from tests.waiting import in_thread, records, until, until_queued

MIDNIGHT = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def clock():
    with time_machine.travel(MIDNIGHT) as traveller:
        yield traveller


@pytest.fixture
def fleet(fake):
    """Makes one server's copy of a nightly job. `fleet.runs` has the time, attempt and runner of each run."""

    def make(identity, body=dict, **options):
        @fake.connect(identity=identity).scheduled("job", cron="@daily", **options)
        def job():
            make.runs.append((now(), leaderlib.current_run().attempt, identity))
            return body()

        return job

    def hold_up(ending, **options):
        """Starts a call, and gives a function that lets it go on to `ending`."""
        go, count = threading.Event(), len(make.runs)
        call = in_thread(make("first", lambda: go.wait(60) and ending(), **options))
        until(lambda: len(make.runs) > count)
        return lambda: go.set() or call.exception(20)

    def queue(job, count=1):
        until(lambda: len(records(reader, "queue/job")) == count - 1)
        call = in_thread(job)
        until(lambda: call.done() or len(records(reader, "queue/job")) == count)
        assert not call.done(), call.result()
        return call

    reader = fake.connect()
    make.runs, make.hold_up, make.queue = [], hold_up, queue
    return make


def fail():
    raise OSError("the database is away")


def gaps(runs):
    return [after[0] - before[0] for before, after in itertools.pairwise(runs)]


def test_a_call_is_skipped_only_once_the_slot_is_done(fleet):
    finish = fleet.hold_up(dict)
    waiting = fleet.queue(fleet("second"))
    assert fleet("third", wait=False)() is leaderlib.SKIPPED
    finish()
    assert (waiting.result(20), len(fleet.runs)) == (leaderlib.SKIPPED, 1)


def test_a_call_waits_for_a_plain_lock_of_its_name_and_a_coroutine_does_too(fake):
    @fake.connect().scheduled("job", cron="@daily")
    async def job():
        return "ran"

    with fake.held("job"):
        waiting = in_thread(asyncio.run, job())
        until_queued(fake.connect(), "job")
    assert waiting.result(20) == "ran"


def test_a_waiting_call_is_busy_when_the_next_slot_falls_due(fake):
    job = fake.connect().scheduled("job", every=0.5)(dict)
    with fake.held("job"), pytest.raises(leaderlib.Busy, match="another"):
        job()
    assert datetime.now(UTC) >= MIDNIGHT + timedelta(seconds=0.49)


def test_a_busy_from_inside_the_job_is_not_a_skip(fleet, fake):
    with fake.held("other"), pytest.raises(leaderlib.Busy, match="other"):
        fleet("only", fake.connect().lock("other", timeout=0).__enter__, wait=False)()


def test_waiting_calls_leave_a_doubling_delay_and_the_last_learns_that_the_job_failed(fleet):
    finish = fleet.hold_up(fail)
    waiting = [fleet.queue(fleet(str(count), fail, retry_delay=0.3), count) for count in (1, 2, 3)]
    failed_at = now()
    finish()
    assert sorted(type(call.exception(20)).__name__ for call in waiting) == ["JobFailed", "OSError", "OSError"]
    assert fleet.runs[1][0] - failed_at >= 0.3
    assert gaps(fleet.runs)[1] >= 0.6


def test_a_fresh_call_is_not_delayed_and_ends_the_delay_of_one_that_waits(fleet):
    finish = fleet.hold_up(fail)
    waiting = fleet.queue(fleet("waiting", retry_delay="1h"))
    finish()
    assert in_thread(fleet("fresh", retry_delay="1h")).result(20) == {}
    assert waiting.result(20) is leaderlib.SKIPPED
    assert [run[1:] for run in fleet.runs] == [(1, "first"), (2, "fresh")]


def test_only_the_first_takeover_from_a_dead_runner_is_immediate(fleet, fake):
    with pytest.raises(OSError, match="away"):
        fleet("failing", fail)()
    finish = fleet.hold_up(lambda: fake.lose("job"))
    die = threading.Event()
    fleet.queue(fleet("second", lambda: die.wait(60) and fake.lose("job"), retry_delay="1h", attempts=4))
    finish()
    until(lambda: len(fleet.runs) == 3)
    third = fleet.queue(fleet("third", retry_delay=0.1, attempts=4))
    died_at = now()
    die.set()
    third.result(20)
    assert fleet.runs[3][0] - died_at >= 0.4


@pytest.mark.parametrize("wait", [True, False])
def test_a_death_in_the_last_attempt_is_job_failed(fleet, fake, wait):
    fleet.hold_up(lambda: fake.lose("job"), attempts=1)()
    with pytest.raises(leaderlib.JobFailed, match="interrupted on 'first'"):
        fleet("second", attempts=1, wait=wait)()


def test_three_servers_do_not_spend_the_nights_attempts_at_once(fleet, clock):
    fleet("yesterday")()
    clock.shift(timedelta(days=1))
    for name in "abc":
        in_thread(fleet(name, fail).serve)
    until(lambda: len(fleet.runs) > 1)
    time.sleep(1)
    assert all(gap >= 9 for gap in gaps(fleet.runs[1:]))


def test_a_server_that_starts_later_waits_only_for_the_rest_of_the_delay(fleet, clock):
    with pytest.raises(OSError, match="away"):
        fleet("cron", fail)()
    failed_at = now()
    clock.shift(timedelta(hours=1, seconds=-0.5))
    in_thread(fleet("server", retry_delay="1h").serve)
    until(lambda: len(fleet.runs) == 2)
    assert fleet.runs[1][0] - failed_at >= 0.4


def test_a_server_takes_over_the_last_attempt_from_one_that_is_stopped(fleet, clock):
    fleet("yesterday")()
    clock.shift(timedelta(days=1))
    first = fleet("first", lambda: leaderlib.current_lease().wait_for_stop(60) and fail(), attempts=1)
    in_thread(first.serve)
    until(lambda: len(fleet.runs) == 2)
    fleet.queue(fleet("second", attempts=1, retry_delay="1h").serve)
    first.stop()
    until(lambda: len(fleet.runs) == 3)
    assert fleet.runs[2][1:] == (1, "second")


@pytest.mark.parametrize("attempts", [2, 3, 10, 5000])
@pytest.mark.parametrize("period", [1, 60, 86_400])
def test_delays_double_and_all_attempts_fit_before_the_next_slot(attempts, period):
    from leaderlib.recipes.jobs.history import Entry
    from leaderlib.recipes.jobs.retries import Retries

    retries, delays, left = Retries(attempts, "10s"), [], period
    for attempt in range(1, attempts):
        delays.append(retries.delay(Entry(leaderlib.Run(MIDNIGHT, attempt, "", 1, "failed")), left))
        left -= delays[-1]
    assert min(*delays, left) >= min(10, period / attempts) * 0.999
    if period > 100 * attempts:
        assert delays[:3] == [10, 20, 40][: attempts - 1]
