import asyncio
import threading

import pytest

import leaderlib
from leaderlib.recipes.partitions import assignment
from leaderlib.recipes.partitions.planner import Placement
from tests.waiting import until


def idle(partition, lease):
    lease.wait_for_stop()


def test_members_that_disagree_get_an_error_with_both_values(fake):
    first = fake.connect().partitions("orders", count=12)
    first.start(idle)
    until(lambda: first.assignment().epoch)
    other = fake.connect().partitions("orders", count=8)
    for begin in other.run, other.start:
        with pytest.raises(leaderlib.ConfigError, match=r"count=8.*count=12"):
            begin(idle)
    first.stop()
    other.start(idle)
    until(lambda: len(other.assignment()) == 8)


@pytest.mark.parametrize("error", [ValueError, SystemExit, StopIteration, asyncio.CancelledError])
def test_a_lead_that_raises_is_logged_and_tried_again_under_a_new_lease(fake, caplog, error):
    tokens = []

    def lead(partition, lease):
        tokens.append(lease.token)
        if len(tokens) < 3:
            raise error

    fake.connect().partitions("orders", count=1).start(lead)
    until(lambda: len(set(tokens)) == 3)
    assert caplog.text.count("leading partition 0 of 'orders' failed") == 2


def test_a_move_waits_for_the_old_leader_to_drain_while_the_rest_go_on(fake):
    drained, leases = threading.Event(), {}

    def member(name):
        def lead(partition, lease):
            leases[name, partition.number] = lease
            lease.wait_for_stop()
            drained.wait()

        fake.connect(identity=name).partitions("orders", count=2).start(lead)

    member("a")
    until(lambda: len(leases) == 2)
    member("b")
    assert leases["a", 1].wait_for_stop(10)
    until(lambda: "leaderlib/next-partition/1.orders" in fake._store.claims)
    assert (leases["a", 1].valid, leases["a", 0].should_stop, len(leases)) == (True, False, 2)
    drained.set()
    until(lambda: ("b", 1) in leases)


def test_an_older_epoch_is_ignored_and_a_new_controller_moves_nothing(fake):
    leases = []
    orders = fake.connect(identity="a").partitions("orders", count=1)
    orders.start(lambda partition, lease: leases.append(lease))
    until(lambda: leases)
    epoch, key = orders.assignment().epoch, "leaderlib/controller/orders"
    stale = assignment.Assignment([Placement("b", ("b",), ("b",))], 1, epoch=epoch - 1, version=99, members={"b": "b"})
    fake._store.values[key] = assignment.dump(stale)
    fake._store.wake(key)
    fake.lose("orders/controller")
    until(lambda: orders.assignment().epoch > epoch)
    assert [lease.should_stop for lease in leases] == [False]


def test_an_idle_fleet_writes_nothing(fake):
    members = [fake.connect(ttl=2).partitions("orders", count=6) for _ in range(3)]
    for member in members:
        member.start(idle)
    until(lambda: len({placement.leader for placement in members[0].assignment()}) == 3)

    def quiet():
        before = fake._store.last_token, members[0].assignment().version
        threading.Event().wait(1.5)
        return (fake._store.last_token, members[0].assignment().version) == before

    until(quiet)


def test_the_stored_assignment_keeps_its_format():
    stored = (
        '{"v":1,"epoch":7,"version":2,"controller":"a","replicas":2,"members":{"a":"01"},'
        '"names":["a","b"],"partitions":[[0,[0,1],[0],3],[null,[1,0],[1],1]]}'
    )
    parsed = assignment.parse(stored, "orders")
    assert list(parsed) == [("a", ("a", "b"), ("a",), 3), (None, ("b", "a"), ("b",), 1)]
    assert assignment.dump(parsed) == stored
