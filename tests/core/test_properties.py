"""Seeded property tests of the pure parts: the deadline, the encoding of names, the slots and the planner."""

import itertools
import re
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaderlib.core.session.deadline import Deadline
from leaderlib.recipes.jobs.slots import Slots
from leaderlib.recipes.partitions import assignment
from leaderlib.recipes.partitions.layout import MAX_COPIES
from leaderlib.recipes.partitions.planner import Placement, plan
from leaderlib.records import encode, name_of

fractions = st.floats(0, 1)
ttls = st.floats(0.1, 3600)


@given(ttls, st.booleans(), st.lists(st.tuples(fractions, fractions, st.booleans())))
def test_a_lease_ends_and_is_killed_before_the_service_may_free_it(ttl, lagging, renewals):
    deadline = Deadline(ttl, 0, lagging=lagging)
    clock = heard = reported = 0.0  # the service's expiry counts from `heard`, at the earliest
    lapsed = False
    for pause, round_trip, confirmed in renewals:
        sent = clock + pause * ttl / 2
        clock = sent + round_trip * ttl / 2
        lapsed |= not deadline.remaining(clock)
        if confirmed:
            heard, reported = reported if lagging else sent, sent
            deadline.renewed(sent, clock)
        if left := deadline.remaining(clock):
            assert not lapsed
            assert clock + left + deadline.time_to_kill < heard + ttl


def test_a_lapse_that_was_seen_is_final_even_if_a_renewal_raced_with_it():
    deadline = Deadline(15, 0)
    assert deadline.remaining(10) == 0
    deadline.renewed(sent=9, now=9.9)
    assert deadline.remaining(10) == 0


@given(ttls, st.booleans(), fractions)
def test_an_outage_of_a_third_of_the_ttl_costs_no_lease(ttl, lagging, phase):
    deadline = Deadline(ttl, 0, lagging=lagging)
    for _ in range(2):
        last = deadline.renew_at
        deadline.renewed(last, last)
    healed_at = last + phase * deadline.interval + ttl / 3
    assert healed_at + deadline.attempt_timeout + deadline.longest_backoff <= deadline.valid_until + 1e-9


@given(st.text(min_size=1, max_size=200) | st.text("./%2EFa~", min_size=1))
def test_every_name_has_a_safe_segment_of_its_own(name):
    assert re.fullmatch(r"[A-Za-z0-9%_-][A-Za-z0-9%._-]*", encode(name))
    assert name_of(f"lock/{encode(name)}") == name


CHANGES = [datetime(2026, 3, 8, 7, tzinfo=UTC), datetime(2026, 11, 1, 6, tzinfo=UTC)]  # of the clocks in New York


@given(
    st.sampled_from(["30 1 * * *", "30 2 * * *", "0 * * * *", "*/20 1-2 * * *", "0 1,2,3 * * *", "*/30 * * * * *"]),
    st.sampled_from(CHANGES),
    st.integers(-30, 30),
    st.sampled_from([0, 0.5, -0.5]),
)
def test_cron_slots_tile_time_across_daylight_saving(cron, change, steps, nudge):
    slots = Slots(cron, None, "America/New_York")
    moment = change + timedelta(minutes=10 * steps, seconds=nudge)
    current, coming = slots.current(moment), slots.after(moment)
    assert current <= moment < coming == slots.after(current)
    assert slots.current(coming) == coming


@pytest.mark.parametrize("cron", ["30 1 * * *", "30 2 * * *"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_daily_slot_in_a_skipped_or_repeated_hour_comes_once_that_day(cron, change):
    slots = Slots(cron, None, " america/new york")
    seen = {slots.current(change + timedelta(minutes=minutes)) for minutes in range(-600, 900, 5)}
    assert [slot.astimezone(slots.zone).date() for slot in seen].count(change.date()) == 1


@given(st.floats(-29.9, 3000))
def test_a_call_that_is_a_little_early_means_the_coming_slot(offset):
    midnight = datetime(2026, 5, 1, tzinfo=UTC)
    for slots in Slots("@Daily", None, "utc"), Slots(None, "1h", "UTC"):
        assert slots.meant(midnight + timedelta(seconds=offset)) == midnight
        assert slots.meant(midnight - timedelta(seconds=31)) < midnight


fleets = st.lists(st.sets(st.sampled_from("abcdefg"), min_size=1).map(sorted), min_size=1, max_size=8)


def assert_balanced(placements, members):
    counts = Counter(placement.leader for placement in placements)
    assert set(counts) <= set(members)
    assert max(counts.values()) - min(counts[member] for member in members) <= 1


@given(st.integers(1, 40), fleets)
def test_a_plan_is_balanced_and_makes_the_fewest_moves(count, fleet):
    before = [Placement()] * count
    for members in fleet:
        after = plan(before, members, 1, {})
        assert_balanced(after, members)
        assert plan(after, members[::-1], 1, {}) == after
        had, (share, extra) = Counter(placement.leader for placement in before), divmod(count, len(members))
        could_stay = sum(min(had[m], share) for m in members) + min(extra, sum(had[m] > share for m in members))
        assert sum(old.leader == new.leader for old, new in zip(before, after, strict=True)) == could_stay
        before = after


@given(st.integers(1, 20), st.integers(2, 4), fleets, st.randoms())
def test_only_in_sync_replicas_lead_and_the_plan_settles(count, replicas, fleet, rng):
    def step(before, members, reports):
        after = plan(before, members, replicas, reports)
        for number, (old, new) in enumerate(zip(before, after, strict=True)):
            reported = {m for m in old.replicas if old.leader in members and reports.get((m, number)) == old.term}
            assert new.in_sync
            assert set(new.in_sync) <= set(new.replicas)
            assert new.leader is None or new.leader in set(new.in_sync) & set(members)
            assert not old.in_sync or set(new.in_sync) <= {*old.in_sync, *reported}
            assert (new.term > old.term) == (new.leader not in {None, old.leader})
            if old.leader and old.leader not in members:
                heirs = (m for m in old.replicas if m in old.in_sync and m in members and reports.get((m, number)) != 0)
                assert new.leader == next(heirs, None)
        stored = assignment.dump(assignment.Assignment(after, replicas))
        assert assignment.parse(stored, "orders").partitions == tuple(after)
        return after

    def reports_of(placements, term_of):
        return {(m, number): term_of(each) for number, each in enumerate(placements) for m in each.replicas}

    placements = [Placement()] * count
    for members in fleet:
        placements = step(placements, members, reports_of(placements, lambda each: rng.choice([0, 1, each.term])))
    everyone = list("abcdefg")
    for _ in range(8):
        previous, placements = placements, step(placements, everyone, reports_of(placements, lambda each: each.term))
    assert placements == previous
    assert_balanced(placements, everyone)
    assert {(len(each.replicas), len(each.in_sync)) for each in placements} == {(replicas, replicas)}


@pytest.mark.parametrize("replicas", [1, 2, 5])
def test_the_largest_assignment_fits_in_a_value(replicas):
    members = [f"worker-{number}.internal.example:8080" for number in range(200)]
    ring = itertools.cycle(members)
    lists = (tuple(itertools.islice(ring, replicas)) for _ in range(MAX_COPIES // replicas))
    placements = [Placement(each[0], each, each, 9999) for each in lists]
    stored = assignment.dump(assignment.Assignment(placements, replicas, members=dict.fromkeys(members, "f" * 16)))
    assert len(stored) < 200 * 1024
