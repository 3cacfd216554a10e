"""A user's test stops the clock. Every wait still ends, and every lease is still renewed."""

import json
import sys

import pytest

from tests.children import Child
from tests.servers.base import free_port

FREEZE = """
import datetime, json, os, sys

def stop_the_clock():
    moment = datetime.datetime(2030, 1, 1, 23, 59, 59, tzinfo=datetime.UTC)
    if sys.argv[1] == "freezegun":
        import freezegun
        return freezegun.freeze_time(moment).start()
    import time_machine
    return time_machine.travel(moment, tick=False).start()

if sys.argv[2] == "clock first":
    clock = stop_the_clock()
import asyncio, threading, time
import leaderlib, leaderlib.testing
if sys.argv[2] == "import first":
    clock = stop_the_clock()

def connect(**changes):
    return leaderlib.connect(**json.loads(os.environ["OPTIONS"]) | changes)

def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return
    raise AssertionError(f"no {kind.__name__}")

def enter(lock):
    with lock:
        pass

async def aenter(lock):
    async with lock:
        pass

def check(function):
    print(function.__name__, flush=True)
    asyncio.run(function()) if asyncio.iscoroutinefunction(function) else function()
"""

RECIPES = """
coordinator, rival = connect(), connect()
lease = rival.elector("held").acquire()

@check
def a_daily_job_is_called():
    job = coordinator.scheduled("daily", cron="0 0 * * *")(lambda: leaderlib.current_run().slot.day)
    assert (job(), job()) == (2, leaderlib.SKIPPED)

@check
async def a_daily_coroutine_is_called_long_before_midnight():
    @coordinator.scheduled("early", cron="25 0 0 * * *")
    async def job():
        return "ran"
    assert await job() == "ran"

@check
def timeouts_pass():
    raises(leaderlib.Busy, enter, coordinator.lock("held", timeout=0.1))
    raises(leaderlib.Busy, enter, coordinator.lock_all(["free", "held"], timeout=0.1))
    raises(leaderlib.Busy, lambda: coordinator.elector("held").acquire(timeout=0.1))
    raises(leaderlib.Busy, coordinator.singleton("held", wait=True, timeout=0.1)(print))
    assert not lease.wait_for_stop(0.1)

@check
def timeouts_pass_on_a_loop():
    raises(leaderlib.Busy, asyncio.run, aenter(coordinator.lock("held", timeout=0.1)))
    raises(leaderlib.Busy, asyncio.run, coordinator.elector("held").aacquire(timeout=0.1))
    assert not asyncio.run(lease.await_for_stop(0.1))

@check
def max_hold_cancels_a_task():
    async def overstay():
        async with coordinator.lock("brief", max_hold=0.2):
            await asyncio.Event().wait()
    raises(leaderlib.LeaseLost, asyncio.run, overstay())

@check
def retries_end():
    absent = connect(url=os.environ["ABSENT"], connect_timeout=0.2)
    raises(leaderlib.Unavailable, enter, absent.lock("x", timeout=0.2))
    raises(leaderlib.Unavailable, asyncio.run, aenter(absent.lock("x", timeout=0.2)))

@check
def a_background_elector_rides_out_an_outage():
    elected = threading.Event()
    with leaderlib.testing.FakeService() as service:
        with service.outage():
            service.connect().elector("x").start(on_elected=lambda lease: elected.set())
            time.sleep(0.1)
        elected.wait()

@check
def a_served_job_follows_the_clock_and_retries():
    done = threading.Event()

    @coordinator.scheduled("served", cron="0 * * * *", retry_delay=0.1)
    async def job():
        assert leaderlib.current_run().attempt == 2
        done.set()

    threading.Thread(target=job.serve, daemon=True).start()
    while not done.wait(1):
        if not job.last_run():
            (getattr(clock, "shift", None) or clock.tick)(datetime.timedelta(hours=1))
    job.stop()

@check
def a_partition_that_failed_is_led_again():
    calls, led = [], threading.Event()

    def lead(partition, lease):
        calls.append(partition)
        assert len(calls) > 1
        led.set()
        lease.wait_for_stop()

    partitions = coordinator.partitions("orders", count=1)
    partitions.start(lead)
    led.wait()
    partitions.stop()

@check
def a_fence_and_closing_return():
    import sqlite3
    leaderlib.fencing.fence_sql(sqlite3.connect(":memory:"), "ledger", lease.token)
    rival.close()
    asyncio.run(coordinator.aclose())
"""

BACKEND = """
holder, rival = connect(), connect()
with holder.lock("job") as first:
    raises(leaderlib.Busy, asyncio.run, aenter(rival.lock("job", timeout=0.1)))
    raises(leaderlib.Busy, enter, rival.lock("job", timeout=holder.granted_ttl + 0.5))
with rival.lock("job") as second:
    assert second.token > first.token
print("cut me off", flush=True)
input()
raises(leaderlib.Unavailable, enter, connect(connect_timeout=0.3).lock("job", timeout=0.3))
os._exit(0)
"""


def start(code, tool, order, *, absent="", **options):
    return Child([sys.executable, "-c", FREEZE + code, tool, order], OPTIONS=json.dumps(options), ABSENT=absent)


@pytest.mark.parametrize(
    ("tool", "order"), [("freezegun", "import first"), ("freezegun", "clock first"), ("time-machine", "clock first")]
)
def test_every_recipe_waits_by_a_clock_that_goes_on(children, tool, order):
    absent = f"etcd://127.0.0.1:{free_port()}"
    program = children(start(RECIPES + "print('done')", tool, order, url="memory://", absent=absent))
    while (check := program.line(20)) != "done":  # less than a call that is 26 s early would wait
        print(check)
    assert program.wait() == 0, program.errors


@pytest.mark.on("consul", "etcd", "kubernetes", "postgresql", "redis", "zookeeper")
def test_a_backend_renews_and_times_out_with_the_clock_stopped(service, namespace, children):
    with service.proxied() as (url, proxy):
        program = children(start(BACKEND, "freezegun", "clock first", url=url, namespace=namespace, ttl=service.ttl))
        program.line()
        proxy.hold()
        program.tell()
        assert program.wait() == 0, program.errors
