import asyncio
from datetime import UTC, datetime, timedelta

import pytest
import time_machine

import leaderlib
from tests.waiting import in_thread, until

MIDNIGHT = datetime(2030, 1, 1, 15, tzinfo=UTC)  # in Seoul
DAY = timedelta(days=1)


@pytest.fixture
def clock():
    with time_machine.travel(MIDNIGHT) as traveller:
        yield traveller


@pytest.fixture
def nightly(fake, clock):
    """A job that runs `job.body`, and logs the day and attempt of each run in `job.runs`."""

    @fake.connect(identity="me").scheduled("job", cron="0 0 * * *", timezone="Asia/Seoul", retry_delay=0.1)
    def job():
        run = leaderlib.current_run()
        job.runs.append(((run.slot - MIDNIGHT).days, run.attempt))
        return job.body()

    job.runs, job.body = [], lambda: "result"
    return job


def test_a_slot_runs_once_and_only_the_latest_after_downtime(nightly, clock):
    assert nightly.last_run() is None
    assert (nightly(), nightly()) == ("result", leaderlib.SKIPPED)
    clock.shift(5 * DAY)
    nightly()
    assert nightly.runs == [(0, 1), (5, 1)]
    last = nightly.last_run()
    assert (last.slot.isoformat(), last.runner, last.outcome) == ("2030-01-07T00:00:00+09:00", "me", "done")


def test_an_early_call_waits_for_the_coming_slot(nightly, clock):
    clock.move_to(MIDNIGHT - timedelta(seconds=0.3))
    nightly.body = lambda: datetime.now(UTC)
    assert nightly() >= MIDNIGHT
    assert nightly.runs == [(0, 1)]


def test_a_job_that_always_fails_stops_at_its_attempts(nightly):
    nightly.body = lambda: 1 / 0
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            nightly()
    with pytest.raises(leaderlib.JobFailed, match="attempt 3 failed on 'me'"):
        nightly()
    assert (nightly.runs, nightly.last_run().outcome) == ([(0, 1), (0, 2), (0, 3)], "failed")


def test_a_zombie_cannot_finish_its_slot_which_is_retried_before_a_newer_one(nightly, clock, fake):
    nightly.body = lambda: fake.lose("job")
    with pytest.raises(leaderlib.LeaseLost):
        nightly()
    assert nightly.last_run().outcome == "interrupted"
    nightly.body = dict
    clock.shift(DAY)
    nightly()
    assert nightly.runs == [(0, 1), (0, 2), (1, 1)]


def test_the_store_refuses_a_runner_that_has_not_heard_of_its_loss(nightly, fake):
    nightly.body = fake._store.claims.clear
    with pytest.raises(leaderlib.LeaseLost):
        nightly()
    assert nightly.last_run().outcome == "interrupted"


def test_a_slot_from_a_clock_far_ahead_is_an_error_with_a_cure(nightly, clock):
    clock.shift(999 * DAY)
    nightly()
    clock.move_to(MIDNIGHT)
    with pytest.raises(leaderlib.ConfigError, match="reset"):
        nightly()
    nightly.reset()
    assert nightly() == "result"


def test_serve_starts_at_the_next_slot_and_retries_a_failure(nightly, clock):
    clock.shift(DAY / 2)
    nightly.body = lambda: 1 / (len(nightly.runs) - 1)
    serving = in_thread(nightly.serve)
    with pytest.raises(TimeoutError):
        serving.result(1)
    clock.shift(DAY)
    until(lambda: (last := nightly.last_run()) and last.outcome == "done")
    nightly.stop()
    assert (serving.result(), nightly.runs) == (None, [(1, 1), (1, 2)])


def test_a_coroutine_can_be_called_and_served(fake):
    slots = []

    @fake.connect().scheduled("job", every=0.1)
    async def job():
        slots.append(leaderlib.current_run().slot)
        if len(slots) == 3:
            await job.astop()

    asyncio.run(job())
    job.serve()
    assert len(slots) == len(set(slots)) == 3


def test_a_slot_that_keeps_failing_does_not_cost_the_next_its_run(nightly, clock):
    nightly.body = lambda: 1 / nightly.runs[-1][0]
    with pytest.raises(ZeroDivisionError):
        nightly()
    clock.shift(DAY)
    assert nightly() == 1
    assert nightly.runs == [(0, 1), (0, 2), (0, 3), (1, 1)]


def test_one_clocks_jump_of_an_hour_is_logged_and_ends_no_server(nightly, clock, caplog):
    nightly()
    clock.shift(-3600)
    serving = in_thread(nightly.serve)
    until(lambda: "in the future" in caplog.text)
    clock.move_to(MIDNIGHT + DAY)
    until(lambda: len(nightly.runs) == 2)
    nightly.stop()
    assert serving.result() is None
