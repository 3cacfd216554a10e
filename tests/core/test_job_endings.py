"""How a job ends decides its slot: done, failed, or given back by a shutdown."""

import asyncio
import signal
import sys
import threading

import click
import pytest

import leaderlib
from tests.waiting import in_thread, until

YEARS = "100000h"


@click.command()
def command():
    pass


@pytest.mark.parametrize("body", [lambda: command.main([]), sys.exit], ids=["click", "sys.exit"])
def test_an_exit_with_status_0_is_done(fake, body):
    job = fake.connect().scheduled("job", every=YEARS)(lambda: body())
    with pytest.raises(SystemExit):
        job()
    assert job.last_run().outcome == "done"
    assert job() is leaderlib.SKIPPED


@pytest.mark.parametrize("code", [1, "a message"])
def test_any_other_exit_is_a_failure(fake, code):
    job = fake.connect().scheduled("job", every=YEARS)(lambda: sys.exit(code))
    with pytest.raises(SystemExit):
        job()
    assert job.last_run().outcome == "failed"


@pytest.mark.parametrize("style", ["function", "function on a loop", "coroutine"])
def test_no_exit_of_the_job_ends_serve(fake, caplog, style):
    runs = []

    def function():
        runs.append(leaderlib.current_run())
        sys.exit(3 if len(runs) == 1 else 0)

    async def coroutine():
        function()

    job = fake.connect().scheduled("job", every=0.1)(coroutine if style == "coroutine" else function)
    serving = in_thread(job.serve if style == "function" else lambda: asyncio.run(job.aserve()))
    until(lambda: len(runs) >= 4 or serving.done())
    job.stop()
    assert serving.exception() is None
    assert [run.attempt for run in runs[:4]] == [1, 2, 1, 1]
    assert caplog.text.count("failed in") == caplog.text.count("it exited with 3") == 1


def test_a_cancellation_that_the_job_only_came_across_is_a_failure_and_does_not_end_serve(fake):
    attempts = []

    @fake.connect().scheduled("job", every=0.1)
    async def job():
        attempts.append(leaderlib.current_run().attempt)
        if len(attempts) == 1:
            (future := asyncio.Future()).cancel()
            await future
        await job.astop()

    job.serve()
    assert attempts == [1, 2]


def exit_and_forget(number, frame):
    del number, frame
    sys.exit(0)


def uninstall_and_exit(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    sys.exit(0)


@pytest.mark.parametrize("handler", [exit_and_forget, uninstall_and_exit, signal.default_int_handler])
@pytest.mark.parametrize("served", [False, True])
def test_a_signal_handlers_exit_is_not_done_and_uses_no_attempt(fake, handler, served):
    attempts = []

    @fake.connect().scheduled("job", every=YEARS, attempts=1)
    def job(interrupt=True):
        attempts.append(leaderlib.current_run().attempt)
        if interrupt:
            try:
                signal.raise_signal(signal.SIGUSR1)
            except KeyboardInterrupt:
                sys.exit(0)

    for call in job, job.serve if served else job:
        before = signal.signal(signal.SIGUSR1, handler)
        try:
            with pytest.raises(SystemExit):
                call()
        finally:
            signal.signal(signal.SIGUSR1, before)
        assert job.last_run().outcome == "interrupted"
    job(interrupt=False)
    assert attempts == [1, 1, 1]


def test_a_cancelled_task_uses_no_attempt(fake):
    @fake.connect().scheduled("job", every=YEARS, attempts=1)
    async def job(cancel):
        if cancel:
            asyncio.current_task().cancel()
            await asyncio.sleep(60)
        return leaderlib.current_run().attempt

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(job(cancel=True))
    assert asyncio.run(job(cancel=False)) == 1


def test_a_function_that_outlives_its_cancelled_server_and_returns_is_done(fake):
    started, cancelled = threading.Event(), threading.Event()
    job = fake.connect().scheduled("job", every=0.1)(lambda: started.set() or cancelled.wait(60))

    async def main():
        serving = asyncio.create_task(job.aserve())
        await asyncio.to_thread(started.wait, 60)
        serving.cancel()
        cancelled.set()
        await asyncio.wait([serving])

    asyncio.run(main())
    assert job.last_run().outcome == "done"


RESTARTED = """
    import threading, time_machine
    time_machine.travel({moment}).start()

    @coordinator.scheduled("job", every="24h", attempts=2)
    def job():
        say(leaderlib.current_run().attempt)
        {body}

    {serve}
"""


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("ending", ["the job gives up", "the job is killed", "the main thread ends"])
def test_runners_that_are_restarted_in_turn_use_no_attempt(spawn, connect, ending):
    body = "leaderlib.current_lease().wait_for_stop(); 1 / 0" if ending == "the job gives up" else "time.sleep(300)"
    background = "threading.Thread(target=job.serve, daemon=True).start(); input()"
    serve = background if ending == "the main thread ends" else "job.serve()"
    midnight = 86_400 * 20_000
    assert spawn(RESTARTED.format(moment=midnight - 3600, body="", serve="job()")).wait() == 0
    reader = connect()._engine().service._backend
    for _ in range(3):
        server = spawn(RESTARTED.format(moment=midnight + 60, body=body, serve=serve), ttl=20, fast_failover=True)
        assert server.hear() == 1
        server.tell() if serve == background else server.signal(signal.SIGTERM)
        if ending == "the job is killed":
            until(lambda: '"shutdown":true' in reader.load("lock/job", leaderlib.clock.now() + 10))
            server.kill()
        server.wait()


def test_a_time_limit_that_exits_from_a_signal_handler_uses_an_attempt(fake):
    @fake.connect().scheduled("job", every="10000h", attempts=1)
    def job():
        signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(-241))  # as Celery's pool does
    try:
        with pytest.raises(SystemExit):
            job()
    finally:
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(leaderlib.JobFailed):
        job()


def test_a_singleton_that_may_skip_cannot_be_a_jobs_function(fake):
    coordinator = fake.connect()
    scheduled = coordinator.scheduled("job", every="10000h")
    with pytest.raises(TypeError, match="wait=True"):
        scheduled(coordinator.singleton("sync")(lambda: 1))
    assert scheduled(coordinator.singleton("sync", wait=True)(lambda: 1))() == 1
