"""Real processes and real signals."""

import os
import signal

import psutil
import pytest

from leaderlib.coordinator import DEFAULT_TTL
from tests.children import is_dead
from tests.waiting import in_thread, records, stopwatch, until, until_queued

pytestmark = pytest.mark.processes

LONG_TTL = 20
"""For tests that must end well before a TTL could have done the job."""

HOLD = """
    lease = coordinator.elector("job").acquire()
    say(lease.token)
    input()
"""


def successor_of(coordinator, count=1):
    """A future of the lease that a blocked waiter gets."""
    future = in_thread(coordinator.elector("job").acquire)
    until_queued(coordinator, "job", count)
    return future


def test_eight_forked_workers_lose_no_update(spawn, tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("")
    parent = spawn(f"""
        import multiprocessing, pathlib
        counter = pathlib.Path({str(counter)!r})

        def work():
            for _ in range(50):
                with coordinator.lock("counter") as lease:
                    counter.write_text(f"{{counter.read_text()}} {{lease.token}}")

        with coordinator.lock("before the fork") as lease:
            workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(8)]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
            say([worker.exitcode for worker in workers], coordinator.elector(lease.name).leader().token == lease.token)
    """, ttl=LONG_TTL)  # fmt: skip
    assert parent.hear(200) == [[0] * 8, True], parent.errors
    tokens = [int(token) for token in counter.read_text().split()]
    assert len(tokens) == 400
    assert tokens == sorted(set(tokens))


def test_a_waiter_takes_over_from_a_killed_holder_within_the_bound(spawn, connect, service):
    holder = spawn(HOLD)
    token = holder.hear()
    waiting = successor_of(connect())
    holder.kill()
    with stopwatch() as elapsed:
        assert waiting.result(90).token > token
        assert elapsed() < service.failover


def test_a_program_that_ends_without_close_frees_its_name_quietly(spawn, connect):
    holder = spawn(HOLD, ttl=DEFAULT_TTL)  # a longer one gets a warning on PostgreSQL
    token = holder.hear()
    waiting = successor_of(connect(ttl=DEFAULT_TTL))
    holder.tell()
    assert waiting.result(DEFAULT_TTL / 2).token > token
    assert (holder.wait(), holder.errors) == (0, "")


def test_frozen_holder_cannot_release_its_successor(spawn, connect):
    holder = spawn("""
        import signal
        lease = coordinator.elector("job").acquire()
        say(lease.token)
        input()
        os.kill(os.getpid(), signal.SIGSTOP)
        say(lease.valid)
        lease.release()
        say("released")
    """, fast_failover=True)  # fmt: skip
    token, coordinator = holder.hear(), connect(ttl=LONG_TTL)
    waiting = successor_of(coordinator)
    holder.tell()
    lease = waiting.result(90)
    holder.signal(signal.SIGCONT)
    assert (holder.hear(), holder.hear()) == (False, "released")
    assert holder.wait() == 0
    assert coordinator.elector("job").leader().token == lease.token > token


def test_waiters_that_froze_or_died_do_not_block_the_queue(spawn, connect):
    coordinator = connect(ttl=LONG_TTL)
    with coordinator.lock("job"):
        for count, number in enumerate([signal.SIGSTOP, signal.SIGKILL], 1):
            waiter = spawn(HOLD, ttl=LONG_TTL)
            until_queued(coordinator, "job", count)
            until(lambda: records(coordinator, "next/job"))
            waiter.signal(number)
        waiting = successor_of(connect(ttl=LONG_TTL), 3)
    assert waiting.result(LONG_TTL / 2).valid


def test_a_dead_waiters_reservation_does_not_make_a_free_name_busy(spawn, connect):
    coordinator = connect(ttl=LONG_TTL)
    with coordinator.lock("job"):
        waiter = spawn(HOLD, ttl=LONG_TTL)
        until(lambda: records(coordinator, "next/job"), 60)
        waiter.kill()
    with coordinator.lock("job", timeout=0) as lease:
        assert lease.valid


def test_the_guard_frees_the_name_only_when_the_forked_child_is_gone_too(spawn, connect, service):
    holder = spawn("""
        lease = coordinator.elector("job").acquire()
        if not os.fork():
            os.setsid()
            say(os.getpid(), lease.valid)
        input()
    """, ttl=LONG_TTL, fast_failover=True)  # fmt: skip
    child, valid_in_child = holder.hear()
    assert not valid_in_child
    (guard,) = (process for process in holder.descendants() if "leaderlib.guard" in process.cmdline())
    assert service.url not in " ".join(guard.cmdline())
    waiting = successor_of(connect(ttl=LONG_TTL))
    until(lambda: guard.status() == psutil.STATUS_SLEEPING and not guard.cpu_percent(0.2))
    assert guard.memory_info().rss < 50e6
    os.killpg(holder.pid, signal.SIGKILL)
    with pytest.raises(TimeoutError):
        waiting.result(1)
    os.kill(child, signal.SIGKILL)
    assert waiting.result(LONG_TTL / 2).valid
    until(lambda: is_dead(guard))


def test_a_killed_wrappers_whole_tree_is_dead_before_its_successor_starts(cli, connect):
    wrapper = cli("run", "job", "--", "sh", "-c", "setsid sh -c 'sleep 300 & echo $!'; echo $$; exec sleep 300", ttl=20)
    tree = [psutil.Process(wrapper.hear()) for _ in range(2)]
    coordinator = connect()
    waiting = in_thread(lambda: coordinator.elector("job").acquire() and [is_dead(process) for process in tree])
    until_queued(coordinator, "job")
    wrapper.kill()
    assert waiting.result(10) == [True, True]


def test_the_demo_ends_with_the_zombie_refused(cli):
    demo = cli("demo")
    assert demo.wait(200) == 0, demo.errors
    output = "\n".join(iter(demo.lines.get, None))
    assert "fence_sql refused it" in output
    assert "\x1b" not in output


def test_the_doctor_finds_the_service_fit(cli):
    doctor = cli("doctor")
    output = "\n".join(iter(doctor.lines.get, None))
    assert doctor.wait() == 0, output
    assert "a change wakes its watchers" in output or "pgbouncer" in os.environ["PYTEST_CURRENT_TEST"]


@pytest.mark.on("redis", "redlock", "postgresql", "consul")
def test_callers_that_are_each_killed_within_a_ttl_still_free_a_dead_holders_name(spawn, connect, service):
    ttl = max(service.ttl, 4)
    holder = spawn(HOLD, ttl=ttl)
    token = holder.hear()
    holder.kill()
    observer = connect().elector("job")
    until(lambda: not observer.leader(), 90)

    def call_briefly():
        caller = spawn(f"""
            import signal
            signal.setitimer(signal.ITIMER_REAL, {ttl / 2})
            say(coordinator.elector("job").try_acquire().token)
        """)
        return caller.wait() == 0 and caller.hear()

    assert until(call_briefly, 120) > token
