"""`leaderlib.operations`. The tests of the command line cover it too."""

import time

import pytest

import leaderlib
from leaderlib import operations
from leaderlib.clock import now
from leaderlib.contract import NotYet, SessionGone
from tests.waiting import in_thread, until, until_queued


def test_a_supervised_lease_keeps_its_name_after_a_loss_until_the_work_returns(fake):
    def work(lease):
        invalid_at, kill_at = lease.deadlines()
        assert now() < invalid_at < kill_at
        lease.lose("its container vanished")
        assert lease.deadlines()[0] <= now()
        time.sleep(1.2)  # an ordinary lease's name is freed a third of the TTL after its loss
        assert fake.holder("x").token == lease.token

    with pytest.raises(leaderlib.LeaseLost, match="vanished"):
        operations.Supervision(fake.connect(ttl=3), "x").run(work)
    assert fake.holder("x") is None


def test_only_work_that_has_not_begun_is_called_again_after_a_loss(fake):
    calls = []

    def work(lease):
        calls.append(lease.token)
        if len(calls) == 1:
            lease.lose("of an outage")
        lease.check_start()
        lease.lose("of another")
        lease.check()

    with pytest.raises(leaderlib.LeaseLost, match="another"):
        operations.Supervision(fake.connect(), "x").run(work, through_outages=True)
    assert len(set(calls)) == 2


def test_stop_ends_a_wait_and_starts_no_work(fake):
    coordinator, calls = fake.connect(), []
    supervision = operations.Supervision(coordinator, "x")
    with fake.held("x"):
        waiting = in_thread(supervision.run, calls.append)
        until_queued(coordinator, "x")
        supervision.stop()
        assert isinstance(waiting.exception(20), operations.Stopped)
    with pytest.raises(operations.Stopped):
        supervision.run(calls.append)
    assert calls == []


def test_work_that_fails_after_a_stop_uses_no_attempt(fake):
    coordinator, attempts = fake.connect(), []
    for _ in range(2):
        supervision = operations.Supervision(coordinator, "x", every="100000h", attempts=1)

        def work(lease, supervision=supervision):
            attempts.append(leaderlib.current_run().attempt)
            supervision.stop()
            assert lease.should_stop
            raise operations.WorkFailed("it was terminated")

        with pytest.raises(operations.WorkFailed):
            supervision.run(work)
    assert attempts == [1, 1]


def test_mistakes_are_refused_before_any_wait(fake):
    async def work(lease): ...

    supervision = operations.Supervision(fake.connect(), "x")
    with pytest.raises(ValueError, match="no schedule"):
        supervision.serve(print)
    for wrong in work, lambda: None:
        with fake.held("x"), pytest.raises(TypeError):
            supervision.run(wrong)


def test_a_reset_says_whether_there_was_a_history(fake):
    coordinator = fake.connect()
    coordinator.scheduled("x", every="100000h")(dict)()
    assert operations.snapshot(coordinator).jobs["x"].outcome == "done"
    assert [operations.reset_job(coordinator, "x") for _ in range(2)] == [True, False]
    assert operations.snapshot(coordinator) == ({}, {}, {}, {}, [])


def diagnosed(fake, *answers):
    """The findings, when the first claims get these answers."""
    coordinator, answers = fake.connect(), list(answers)
    backend = coordinator._engine().service._backend
    claim = backend.claim

    def answer(*arguments):
        if answers:
            raise answers.pop(0)
        return claim(*arguments)

    backend.claim = answer
    return {finding.check: finding for finding in operations.diagnose(coordinator)}


def test_a_diagnosis_waits_out_a_short_recovery_and_reports_a_long_one(fake, caplog):
    assert [each for each in diagnosed(fake, NotYet("it has restarted", 0.05)).values() if each.cure] == []
    until(lambda: "it has restarted" in caplog.text)
    assert diagnosed(fake, NotYet("it was flushed", 300))["claim"].result == "not tried, since it was flushed"


def test_a_diagnosis_fails_if_the_service_ends_its_session(fake):
    with pytest.raises(leaderlib.Unavailable, match="ended a new session"):
        diagnosed(fake, SessionGone())
