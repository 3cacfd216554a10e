import asyncio
import json
import threading
from datetime import UTC, datetime, timedelta

import pytest
import time_machine

import leaderlib
from tests.waiting import in_thread, records, until

MIDNIGHT = datetime(2030, 1, 1, 15, tzinfo=UTC)  # in Seoul
DAY = timedelta(days=1)


@pytest.fixture
def clock():
    with time_machine.travel(MIDNIGHT) as traveller:
        yield traveller


@pytest.fixture
def nightly(fake, clock):
    """A job that runs `job.body`, and logs the day and attempt of each run in `job.runs`."""

    @fake.connect(identity="me").scheduled("job", cron="0 0 * * *", timezone="Asia/Seoul")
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


def test_serve_starts_at_the_next_slot(nightly, clock):
    clock.shift(DAY / 2)
    serving = in_thread(nightly.serve)
    with pytest.raises(TimeoutError):
        serving.result(1)
    clock.shift(DAY)
    until(lambda: nightly.runs)
    nightly.stop()
    assert (serving.result(), nightly.runs) == (None, [(1, 1)])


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


def test_an_early_call_ends_even_if_the_wall_clock_stands_still(nightly):
    with time_machine.travel(MIDNIGHT - timedelta(seconds=0.1), tick=False):
        assert in_thread(nightly).result(20) == "result"


@pytest.mark.parametrize("served", [False, True])
def test_slots_that_a_run_outlasted_are_logged(nightly, clock, caplog, served):
    nightly()
    clock.shift(DAY)
    nightly.body = lambda: len(nightly.runs) == 2 and clock.shift(3.5 * DAY)
    in_thread(nightly.serve if served else lambda: (nightly(), nightly()))
    until(lambda: len(nightly.runs) == 3)
    assert nightly.runs == [(0, 1), (1, 1), (4, 1)]
    (message,) = (message for message in caplog.messages if "missed" in message)
    assert "from 2030-01-04 00:00:00+09:00 to 2030-01-05 00:00:00+09:00: its run for 2030-01-03" in message


def test_slots_that_nobody_ran_are_logged(nightly, clock, caplog):
    nightly()
    clock.shift(2 * DAY)
    nightly()
    assert "missed the slot 2030-01-03 00:00:00+09:00: nobody ran it" in caplog.text


def stored(**changes):
    """As 0.1.0 writes it."""
    fields = {"slot": "2030-01-02T00:00:00+09:00", "attempt": 1, "runner": "old", "token": 7, "outcome": "done"}
    return json.dumps({"v": 1, **fields, "ended": None, **changes})


@pytest.fixture
def values(fake):
    return fake._store.values


KEY = "leaderlib/lock/job"


@pytest.mark.parametrize(("outcome", "runs"), [("done", []), ("failed", [(0, 2)]), ("running", [(0, 2)])])
def test_what_the_first_release_stored_opens(nightly, values, outcome, runs):
    values[KEY] = stored(outcome=outcome, field_of_a_later_release=1)
    assert nightly.last_run()[:4] == (MIDNIGHT, 1, "old", 7)
    nightly()
    assert nightly.runs == runs


def test_what_is_stored_keeps_the_first_releases_fields(nightly, values):
    nightly()
    fields = json.loads(values[KEY])
    assert fields == json.loads(
        stored(runner="me", token=fields["token"], ended=fields["ended"], shutdown=False, deaths=0)
    )


BAD_HISTORIES = {
    "an hour ahead": stored(slot="2030-01-02T01:00:00+09:00"),
    "years ahead and unfinished": stored(slot="2040-01-01T00:00:00+00:00", outcome="running"),
    "no version": stored(v=True, slot="2020-01-01T00:00:00+00:00"),
    "an unknown outcome": stored(outcome="paused"),
    "empty": "",
    "not JSON": "<html>",
    "not an object": "[]",
    "no attempt": stored(attempt=None, outcome="failed"),
    "no time": stored(slot="yesterday"),
    "no zone": stored(slot="2030-01-01T00:00:00"),
    "the year 1": stored(slot="0001-01-01T00:00:00+09:00", outcome="failed"),
}


@pytest.mark.parametrize("kind", BAD_HISTORIES)
def test_a_bad_history_runs_nothing_and_ends_no_server(fake, clock, values, caplog, kind):
    coordinator, runs, events = fake.connect(), [], []
    coordinator.on_event(events.append)
    job = coordinator.scheduled("job", every=0.2)(lambda: runs.append(1))
    values[KEY] = BAD_HISTORIES[kind]
    serving = in_thread(job.serve)
    until(lambda: "leaderlib reset" in caplog.text or serving.done() or runs)
    assert not serving.done(), serving.exception()
    with pytest.raises(leaderlib.ConfigError, match="reset"):
        job()
    assert (runs, values[KEY]) == ([], BAD_HISTORIES[kind])
    job.reset()
    until(lambda: runs)
    job.stop()
    assert serving.result() is None
    assert [event.kind for event in events].count("refused") == 1


@pytest.mark.parametrize("error", [leaderlib.ConfigError("the disk is full"), KeyError("role")], ids=repr)
@pytest.mark.parametrize("request_name", ["load", "claim", "store", "release"])
def test_no_answer_from_the_service_ends_serve(fake, request_name, error):
    coordinator, runs, refused = fake.connect(), [], []
    job = coordinator.scheduled("job", every=0.05)(lambda: runs.append(1))
    backend, refusing = coordinator._engine().service._backend, threading.Event()
    request = getattr(backend, request_name)

    def answer(*arguments):
        if not refusing.is_set():
            return request(*arguments)
        refused.append(1)
        raise error

    setattr(backend, request_name, answer)
    serving = in_thread(job.serve)
    until(lambda: runs)
    refusing.set()
    until(lambda: len(refused) >= 3 or serving.done())
    refusing.clear()
    runs.clear()
    until(lambda: runs or serving.done())
    job.stop()
    assert serving.result() is None


def test_a_server_is_listed_again_after_an_outage(fake):
    coordinator = fake.connect()
    in_thread(coordinator.scheduled("job", every=0.05)(dict).serve)
    before = until(lambda: records(coordinator, "servers/job"))
    with fake.outage(lose_leases=True):
        pass
    until(lambda: records(coordinator, "servers/job") not in ([], before))
