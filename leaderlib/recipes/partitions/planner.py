"""Who should lead and follow each partition. A pure function of the last plan, the live members and their reports."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Placement(NamedTuple):
    """One partition. Members go by their identity."""

    leader: str | None = None
    """None while it is offline."""
    replicas: tuple[str, ...] = ()
    """In the order of succession. While a new replica catches up, the one that it replaces stays at the end."""
    in_sync: tuple[str, ...] = ()
    term: int = 0
    """Rises with each change of leader of a replicated partition."""


Reports = Mapping[tuple[str, int], int]
"""For a member and a partition: the term in which it says that it is in sync, or 0 if it says that it is not."""

FailureCounts = Mapping[tuple[str, int], int]
"""For a member and a partition: how many calls of its `lead` have raised in a row, if any have."""

FAILURES_TO_MOVE = 3


def plan(
    previous: Sequence[Placement],
    members: Sequence[str],
    replicas: int,
    reports: Reports,
    failures: FailureCounts | None = None,
) -> list[Placement]:
    if not members:
        return list(previous)
    if replicas == 1:  # there is no state to lose, so any member will do
        owners = _choose_owners(dict(enumerate(previous)), members, failures or {}, replicated=False)
        return [Placement(owner, (owner,), (owner,)) for owner in owners]
    live = set(members)
    planned = [_succeed(number, placement, live, reports) for number, placement in enumerate(previous)]
    movable = {number: each for number, each in enumerate(planned) if each.leader or not each.in_sync}
    owners = _choose_owners(movable, members, failures or {}, replicated=True)
    targets = _spread(list(movable.values()), owners, members, replicas)
    for number, target in zip(movable, targets, strict=True):
        planned[number] = _approach(planned[number], target, failed_over=planned[number].term != previous[number].term)
    return planned


def _succeed(number: int, placement: Placement, live: set[str], reports: Reports) -> Placement:
    """Bring the in-sync list up to date, and replace a dead leader from it."""
    leader, replicas, in_sync, term = placement
    known = [member for member in in_sync if member == leader or reports.get((member, number)) != 0]
    if leader in live:  # only a live leader can have been caught up with
        known += [member for member in replicas if reports.get((member, number)) == term]
    alive = tuple(member for member in replicas if member in known and member in live)
    if not alive:
        # Those who were last in sync are remembered: only one of them may bring the partition back.
        return Placement(None, replicas, tuple(known) or in_sync, term)
    if leader in live:
        return Placement(leader, replicas, alive, term)
    return Placement(alive[0], replicas, alive, term + 1)


def _choose_owners(
    placements: Mapping[int, Placement], members: Sequence[str], failures: FailureCounts, *, replicated: bool
) -> list[str]:
    """Who should lead each partition: an even share for each healthy member, and a new try for what keeps failing.

    A failing partition is left out of the balance, so that its moves displace no other. A failing member keeps what
    it leads well, up to its share, and the balance gives it no more.
    """
    given_up = {pair for pair, count in failures.items() if count >= FAILURES_TO_MOVE}
    failing_members, failing_partitions = {member for member, _ in given_up}, {number for _, number in given_up}
    # Where everything fails, the cause is common to the fleet and no move would help. Then nobody counts as working.
    working = set(members) - {member for member, _ in failures}
    working.update(each.leader for n, each in placements.items() if each.leader and (each.leader, n) not in failures)

    owners = {number: placement.replicas[0] for number, placement in placements.items() if placement.replicas}
    if healthy := [member for member in members if member not in failing_members]:
        room = Counter(dict.fromkeys(failing_members, math.ceil(len(placements) / len(working.union(healthy)))))
        shared = []
        for number in sorted(placements.keys() - failing_partitions):
            if number in owners and room[owners[number]]:
                room[owners[number]] -= 1
            else:
                shared.append(number)
        wishes = [placements[number].in_sync if replicated else () for number in shared]
        owners.update(zip(shared, _balance([owners.get(number) for number in shared], healthy, wishes), strict=True))

    load = Counter(owners.values())
    for number, (leader, _, in_sync, _) in placements.items():
        if number in failing_partitions or owners.get(number) not in members:
            able = in_sync if replicated and in_sync else members
            staying = [leader] if leader and leader in members else []
            choices = [
                [member for member in staying if (member, number) not in given_up],
                [member for member in able if member in working and (member, number) not in given_up],
                staying,
                able,
            ]
            if number in owners:
                load[owners[number]] -= 1
            owners[number] = min(next(filter(None, choices)), key=load.__getitem__)
            load[owners[number]] += 1
    return [owners[number] for number in placements]


def _balance(owners: Sequence[str | None], members: Sequence[str], wishes: Sequence[Sequence[str]]) -> list[str]:
    """Counts that differ by at most one, with the fewest moves. What must move goes to a wish that has room."""
    have = Counter(owners)
    share, extra = divmod(len(owners), len(members))
    by_load = sorted(members, key=lambda member: -have[member])
    room = {member: share + (rank < extra) for rank, member in enumerate(by_load)}
    result: dict[int, str] = {}
    for choices in [[owner] for owner in owners], wishes, None:
        for index in range(len(owners)):
            if index not in result:
                options = choices[index] if choices else [max(members, key=room.__getitem__)]
                if chosen := next((member for member in options if member and room.get(member)), None):
                    result[index] = chosen
                    room[chosen] -= 1
    return [result[index] for index in range(len(owners))]


def _spread(
    placements: Sequence[Placement], owners: Sequence[str], members: Sequence[str], replicas: int
) -> list[list[str]]:
    """The replica lists to aim for, each with the member that should lead in front."""
    live, size = set(members), min(replicas, len(members))
    targets = []
    for owner, placement in zip(owners, placements, strict=True):
        followers = [member for member in placement.replicas if member in live and member != owner]
        targets.append([owner, *followers[: size - 1]])
    load = Counter(member for target in targets for member in target)
    for index, target in enumerate(targets):
        # Starting each search elsewhere spreads one member's successors over all the others.
        order = [*members[index % len(members) :], *members[: index % len(members)]]
        while len(target) < size:
            target.append(min((member for member in order if member not in target), key=load.__getitem__))
            load[target[-1]] += 1
    uneven = True
    while uneven and len(members) > size:
        uneven = False
        for target in targets:
            lightest = min((member for member in members if member not in target), key=load.__getitem__)
            heaviest = max(target[1:], key=load.__getitem__)
            if load[heaviest] > load[lightest] + 1:
                target.remove(heaviest)
                target.append(lightest)
                load[heaviest] -= 1
                load[lightest] += 1
                uneven = True
    return targets


def _approach(placement: Placement, target: list[str], *, failed_over: bool) -> Placement:
    """Move towards `target` without giving up an in-sync copy before its replacement has caught up."""
    leader, _, in_sync, term = placement
    if leader is None:  # it has never had data
        return Placement(target[0], tuple(target), (target[0],), 1)
    if target[0] in in_sync and leader != target[0] and not failed_over:
        leader, term = target[0], term + 1
    caught_up = all(member in in_sync for member in target)
    replicas = (
        *target,
        *(member for member in in_sync if member not in target and (member == leader or not caught_up)),
    )
    return Placement(leader, replicas, tuple(member for member in replicas if member in in_sync), term)
