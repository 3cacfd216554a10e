"""What is built on the contract: electors, scheduled jobs, groups and partitions."""

import asyncio
import itertools
import json
import threading
from collections import Counter

import pytest

import leaderlib
from tests.waiting import in_thread, until, until_queued


def test_an_observer_sees_each_leader_in_turn(connect):
    changes = connect().elector("job").observe()
    assert next(changes) is None
    for name in "first", "second":
        elector = connect(identity=name).elector("job", value=f"{name}:80")
        lease = elector.acquire()
        assert next(changes) == (name, lease.token, f"{name}:80")
        elector.resign()
        assert next(changes) is None


def test_a_higher_priority_takes_over_gracefully_and_an_equal_does_not(connect, patient_queue):
    log = []

    def candidate(name, priority):
        elector = connect().elector("job", priority=priority)
        elector.start(lambda _: log.append(f"+{name}"), lambda lease: log.append(f"-{name} valid={lease.valid}"))
        return elector

    candidate("first", 0)
    until(lambda: log, 60)
    candidate("equal", 0)
    until_queued(connect(), "job")
    preferred = candidate("preferred", 5)
    until(lambda: len(log) >= 3)
    preferred.stop()
    until(lambda: len(log) >= 5)
    assert log == ["+first", "-first valid=True", "+preferred", "-preferred valid=True", "+equal"]


def test_an_eviction_cancels_an_async_body(connect):
    async def main():
        async with connect().lock("job"):
            in_thread(connect().evict, "job")
            await asyncio.Event().wait()

    with pytest.raises(leaderlib.LeaseLost, match="evicted"):
        asyncio.run(main())


def test_a_group_lists_its_members_as_they_come_and_go(connect):
    changes = ([member.value for member in members] for members in connect().group("workers").observe())
    assert next(changes) == []
    with connect().group("workers").join("a"):
        assert next(changes) == ["a"]
        with connect().group("workers").join("b"):
            assert next(changes) == ["a", "b"]
        assert next(changes) == ["a"]


SERVE = """
    import time_machine
    time_machine.travel(time.time() + {skew}).start()
    time.time()  # its clock stands still until it is first read

    @coordinator.scheduled("tick", every=1)
    def tick():
        run = leaderlib.current_run()
        with open({log!r}, "a") as log:
            print(json.dumps([run.slot.timestamp(), run.attempt, os.getpid(), now()]), file=log)
        time.sleep(300 if run.attempt == 1 and os.path.exists({log!r} + ".hang") else 0.01)

    coordinator.elector("tick").leader()
    say("ready")
    input()
    tick.serve()
"""


@pytest.mark.processes
def test_skewed_servers_run_each_slot_once_and_finish_a_killed_runners(spawn, connect, tmp_path):
    log = tmp_path / "runs"
    log.touch()
    servers = [spawn(SERVE.format(skew=skew, log=str(log)), ttl=20, fast_failover=True) for skew in (-3, 0.4, 2.7)]

    def runs():
        return [json.loads(line) for line in log.read_text().splitlines()]

    for server in servers:
        server.hear()
    for server in servers:  # from the slowest clock to the fastest, which must not jump ahead
        count = len(runs())
        server.tell()
        until(lambda count=count: len(runs()) > count + 1, 60)
    until(lambda: runs()[-1][2] == servers[-1].pid)
    steady = runs()
    assert {attempt for _, attempt, *_ in steady} == {1}
    for before, after in itertools.pairwise(steady):
        stalled = after[3] - before[3] > 1.9  # on a loaded machine, which is downtime
        assert after[0] == before[0] + 1 or (stalled and after[0] > before[0]), steady

    log.with_suffix(".hang").touch()
    count = len(runs())
    slot, _, pid, _ = until(lambda: runs()[count:])[0]
    (runner,) = (server for server in servers if server.pid == pid)
    runner.kill()
    assert until(lambda: runs()[count + 1 :])[0][:2] == [slot, 2]


CALL = """
    @coordinator.scheduled("nightly", every="100000h")
    def nightly():
        say(leaderlib.current_run().attempt)
        time.sleep(300)

    nightly()
"""


@pytest.mark.processes
def test_a_waiting_call_finishes_a_killed_runners_slot(spawn, connect):
    runner = spawn(CALL, ttl=20, fast_failover=True)
    assert runner.hear() == 1
    job = connect().scheduled("nightly", every="100000h", retry_delay="1h")(lambda: leaderlib.current_run().attempt)
    calls = [in_thread(job), in_thread(job)]
    until_queued(connect(), "nightly")
    runner.kill()
    assert {call.result(60) for call in calls} == {2, leaderlib.SKIPPED}


LEAD = """
    def lead(partition, lease):
        say(partition.number, lease.token)
        lease.wait_for_stop()

    coordinator.partitions("orders", count=12).run(lead)
"""


@pytest.mark.processes
def test_partitions_stay_balanced_and_move_only_when_they_must(spawn, connect):
    orders = connect().partitions("orders", count=12)
    members, grants = {}, {}

    def join(name):
        members[name] = spawn(LEAD, identity=name, ttl=20, fast_failover=True)

    def settled():
        for name, member in members.items():
            while not member.lines.empty():
                number, token = member.hear()
                grants[number] = max(grants.get(number, (0,)), (token, name))
        planned = [placement.leader for placement in orders.assignment()]
        leading = [grants.get(number, (0, None))[1] for number in range(12)]
        return planned == leading and Counter(planned) == dict.fromkeys(members, 12 // len(members)) and dict(grants)

    for name in "abc":
        join(name)
    three = until(settled, 60)
    join("d")
    four = until(settled, 60)
    assert [four[number][1] for number in three if three[number] != four[number]] == ["d"] * 3

    before = orders.assignment()
    members.pop(before.controller).kill()
    after = until(settled, 60)
    assert {four[number][1] for number in four if four[number] != after[number]} == {before.controller}
    assert orders.assignment().epoch > before.epoch


def test_only_an_in_sync_replica_takes_over(connect):
    lagging, led = threading.Event(), {}

    def member(name):
        def follow(partition):
            while True:
                partition.report(in_sync=not (name == "c" and lagging.is_set()))
                if partition.wait_for_stop(0.05):
                    return

        def lead(partition, lease):
            led[name] = partition
            lease.wait_for_stop()

        orders = connect(identity=name).partitions("orders", count=1, replicas=3, min_in_sync=2, follow=follow)
        orders.start(lead)
        until(lambda: name in orders.assignment().members, 60)
        return orders

    a, b, c = map(member, "abc")
    until(lambda: "a" in led and led["a"].in_sync == ("a", "b", "c"))
    a.stop()
    until(lambda: "b" in led and led["b"].writable)
    lagging.set()
    until(lambda: not led["b"].writable)
    b.stop()
    c.stop()
    c = member("c")
    until(lambda: c.assignment()[0].leader is None)
    assert c.assignment()[0].in_sync == ("b",)
    del led["b"]
    member("b")
    until(lambda: "b" in led)
    assert "c" not in led
