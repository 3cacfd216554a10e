"""Partitions whose `lead` raises, and a service that refuses."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaderlib import ConfigError, Unavailable, contract
from leaderlib.recipes.partitions.planner import Placement, plan
from tests.waiting import until


class Fleet:
    """Members whose `lead` raises while `is_broken(member, number)`."""

    def __init__(self, fake, names, is_broken, **layout):
        self.is_broken = is_broken
        self.leading = {}
        self.calls = Counter()
        members = [fake.connect(identity=name).partitions("orders", **layout) for name in names]
        self.assignment = members[0].assignment
        for name, member in zip(names, members, strict=True):
            member.start(lambda partition, lease, name=name: self.lead(name, partition.number, lease))
        until(lambda: len(self.assignment().members) == len(names))

    def lead(self, name, number, lease):
        self.calls[name, number] += 1
        self.leading[number] = name
        try:
            while not self.is_broken(name, number):
                if lease.wait_for_stop(0.05):
                    return
            raise OSError("password=hunter2")
        finally:
            del self.leading[number]

    def shares(self):
        return Counter(self.leading.copy().values())


def follow(partition):
    partition.report(in_sync=True)


def reports(fake):
    claims = fake.connect()._engine().service._backend.read("reports/orders", float("inf"))
    return [json.loads(each.data) for each in claims]


@pytest.mark.parametrize("replication", [{}, {"replicas": 3, "follow": follow}], ids=["plain", "replicated"])
def test_a_member_whose_lead_always_raises_loses_its_partitions_until_it_is_well(fake, replication):
    fleet = Fleet(fake, "abc", lambda member, _: member == "a", count=6, **replication)
    until(lambda: fleet.shares() == {"b": 3, "c": 3})
    fleet.is_broken = lambda *_: False
    until(lambda: fleet.shares() == {"a": 2, "b": 2, "c": 2}, 60)


def test_a_fleet_that_fails_everywhere_keeps_trying_in_place_and_says_why(fake):
    fleet = Fleet(fake, "abc", lambda *_: False, count=6)
    until(lambda: fleet.shares() == {"a": 2, "b": 2, "c": 2})
    settled, calls = fleet.assignment(), fleet.calls.copy()
    fleet.is_broken = lambda *_: True
    until(lambda: all((fleet.calls - calls)[each.leader, number] >= 3 for number, each in enumerate(settled)), 60)
    assert fleet.assignment().version == settled.version
    assert {(each["identity"], each["error"]) for each in reports(fake)} == {(name, "OSError") for name in "abc"}
    assert "hunter2" not in str(reports(fake))
    fleet.is_broken = lambda *_: False
    until(lambda: fleet.shares() == {"a": 2, "b": 2, "c": 2}, 60)


def test_a_partition_that_fails_on_every_member_is_tried_on_each_and_disturbs_no_other(fake):
    fleet = Fleet(fake, "abc", lambda *_: False, count=6)
    until(lambda: fleet.shares() == {"a": 2, "b": 2, "c": 2})
    calls = fleet.calls.copy()
    fleet.is_broken = lambda _, number: number == 0
    until(lambda: len(fleet.calls - calls) >= 3)
    assert set(fleet.calls - calls) == {(name, 0) for name in "abc"}
    fleet.is_broken = lambda *_: False
    until(lambda: len(fleet.leading) == 6, 60)


@given(st.integers(1, 12), st.integers(1, 3), st.integers(1, 5), st.data())
def test_whatever_fails_the_plan_settles_and_only_in_sync_replicas_lead(count, replicas, size, data):
    members = list("abcde")[:size]
    broken = data.draw(st.sets(st.tuples(st.sampled_from(members), st.integers(0, count - 1))))
    broken |= {(member, n) for member in data.draw(st.sets(st.sampled_from(members))) for n in range(count)}
    placements, failures = [Placement()] * count, {}
    for _ in range(40):
        in_sync = {(member, n): each.term for n, each in enumerate(placements) for member in each.replicas}
        before, placements = placements, plan(placements, members, replicas, in_sync, failures)
        for n, (old, new) in enumerate(zip(before, placements, strict=True)):
            assert replicas == 1 or not old.leader or new.leader in old.replicas
            if (new.leader, n) in broken:
                failures[new.leader, n] = min(failures.get((new.leader, n), 0) + 1, 3)
    assert placements == before
    sound = {member for member in members if all(member != other for other, _ in broken)}
    for n, each in enumerate(placements):
        assert (each.leader, n) not in broken or not sound & set(members if replicas == 1 else each.in_sync)


def test_a_partition_that_fails_everywhere_does_not_keep_a_new_member_from_its_share():
    alone = plan([Placement()] * 12, ["a"], 1, {})
    assert Counter(each.leader for each in plan(alone, ["a", "b"], 1, {}, {("a", 0): 3})) == {"a": 6, "b": 6}


def fail_next(monkeypatch, coordinator, method, errors):
    backend = coordinator._engine().service._backend
    real = getattr(backend, method)

    def request(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    monkeypatch.setattr(backend, method, request)


@pytest.mark.parametrize("method", ["store", "load", "read", "claim"])
@pytest.mark.parametrize("error", [ConfigError("401"), KeyError("role"), Unavailable("no answer")], ids=repr)
def test_no_answer_of_the_service_ends_a_member_or_deposes_its_controller(fake, monkeypatch, method, error):
    coordinator = fake.connect(identity="a")
    fleet = coordinator.partitions("orders", count=2)
    fleet.start(lambda *_: None)
    epoch = until(lambda: fleet.assignment().epoch)
    other = fake.connect(identity="b").partitions("orders", count=2)
    fail_next(monkeypatch, coordinator, method, errors := [error] * 3)
    other.start(lambda *_: None)
    until(lambda: len(other.assignment().members) == 2)
    until(lambda: any('"b"' in lease.claim.data for lease in fake._leases() if lease.key.startswith("partition/")))
    other.stop()
    until(lambda: not errors and [each.leader for each in other.assignment()] == ["a", "a"])
    assert other.assignment().epoch == epoch


def test_start_rides_out_a_passing_refusal_at_first_contact_but_not_a_refused_login(fake, monkeypatch):
    led, (patient, refused) = [], (fake.connect(), fake.connect())
    fail_next(monkeypatch, patient, "read", [contract.Refused("404")] * 3)
    patient.partitions("orders", count=1).start(lambda *_: led.append(True))
    until(lambda: led)
    fail_next(monkeypatch, refused, "read", [ConfigError("wrong password")])
    with pytest.raises(ConfigError, match="wrong password"):
        refused.partitions("orders", count=1).start(lambda *_: None)
