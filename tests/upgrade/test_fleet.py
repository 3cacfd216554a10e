"""An earlier release and this one, side by side on every service."""

import json
import subprocess
from collections import Counter
from functools import partial

import pytest

from leaderlib.clock import now
from tests.children import Child
from tests.servers.embedded import SQLite
from tests.servers.postgresql import PostgreSQL
from tests.upgrade.fleet import LONG_TTL, side_by_side
from tests.waiting import stopwatch, until, until_queued

pytestmark = pytest.mark.processes


def rising(tokens):
    return tokens == sorted(set(tokens))


def test_they_exclude_each_other_and_hand_over_with_rising_tokens(fleet, connect, tmp_path):
    old, new = fleet("old", "new")
    observer, tokens = connect(), [old.take("orders/42")]
    for holder, waiter in (old, new), (new, old):
        assert waiter.refused_by("orders/42") == [holder.name, tokens[-1], ""]
        waiter.hold("orders/42")
        until_queued(observer, "orders%2F42")
        assert (holder.token("orders/42"), waiter.token("orders/42")) == (tokens[-1], None)
        holder.release("orders/42")
        tokens.append(waiter.until_holding("orders/42"))
    assert rising(tokens)

    counter = tmp_path / "counter"
    counter.write_text("[]")
    by_old, by_new = side_by_side(partial(old.count, counter, 20), partial(new.count, counter, 20))
    assert min(len(by_old), len(by_new)) >= 20
    assert [token for _, token in json.loads(counter.read_text())] == sorted(set(by_old + by_new))
    assert not set(by_old) & set(by_new)


def test_each_outwaits_the_others_killed_holder_and_never_its_live_one(fleet, connect, service):
    old, new, *victims = fleet("old", "new", "old-victim", "new-victim", ttl=service.ttl)
    rivals = {old: new, new: old, victims[0]: new, victims[1]: old}
    observer, tokens = connect(), {}
    for holder, rival in rivals.items():
        tokens[holder] = holder.take(holder.name)
        rival.hold(holder.name)
        until_queued(observer, holder.name)
    contended_at = now()

    def succeed(victim):
        valid_until = now() + victim.remaining(victim.name)
        victim.kill()
        with stopwatch() as elapsed:
            assert rivals[victim].until_holding(victim.name) > tokens[victim]
            assert elapsed() < service.failover
        assert now() > valid_until

    side_by_side(*(partial(succeed, victim) for victim in victims))

    def both_keep_their_own():
        assert [old.token("old"), new.token("new")] == [tokens[old], tokens[new]]
        assert [new.token("old"), old.token("new")] == [None, None]
        return now() > contended_at + service.ttl + 1

    until(both_keep_their_own)


def test_they_evict_each_other_and_yield_to_each_others_priority(fleet, connect):
    old, new = fleet("old", "new", ttl=10)
    observer, pairs, tokens = connect(), [(old, new), (new, old)], {}
    for holder, rival in pairs:
        elected, stuck = f"{holder.name}-elected", f"{holder.name}-stuck"
        holder.campaign(elected)
        tokens[elected] = holder.until_holding(elected)
        assert rival.leader(elected) == [holder.name, tokens[elected], f"{holder.name}:80"]
        tokens[stuck] = holder.take(stuck)
        rival.hold(stuck)
        until_queued(observer, stuck)
    for holder, rival in pairs:
        rival.campaign(f"{holder.name}-elected", priority=1)
    evicted = side_by_side(partial(new.evict, "old-stuck"), partial(old.evict, "new-stuck"))
    assert evicted == [["old", tokens["old-stuck"], ""], ["new", tokens["new-stuck"], ""]]
    for holder, rival in pairs:
        for name in f"{holder.name}-stuck", f"{holder.name}-elected":
            assert rival.until_holding(name) > tokens[name]
            assert holder.token(name) is None


def test_their_commands_exclude_each_other_and_take_over(installations, service, namespace, children, connect):
    def run(side, *options):
        arguments = ["run", "job", "--ttl", LONG_TTL, "--namespace", namespace, *options]
        command = ["sh", "-c", "echo $LEADERLIB_FENCING_TOKEN; read _"]
        leaderlib = installations[side].command("-m", "leaderlib")
        return children(Child([*leaderlib, *arguments, "--", *command], LEADERLIB_URL=service.url))

    observer, holder = connect(), run("old")
    tokens = [holder.hear()]
    for side in "new", "old":
        hasty, standby = run(side), run(side, "--wait")
        assert hasty.wait() == 75, hasty.errors
        until_queued(observer, "job")
        assert standby.lines.empty()
        holder.kill()
        tokens.append(standby.hear(LONG_TTL / 2))  # the guard frees it, and not the TTL
        holder = standby
    assert rising(tokens)
    holder.tell()
    assert holder.wait() == 0


@pytest.mark.on("sqlite")
def test_each_command_is_of_its_own_release(installations, service):
    for each in installations.values():
        printed = subprocess.check_output(each.command("-m", "leaderlib", "--version"), text=True)
        assert printed.split() == ["leaderlib", each.version]


def test_they_share_a_group_partitions_and_a_schedule(fleet, tmp_path):
    old, new = fleet("old", "new")
    log, tokens = tmp_path / "runs", {number: [] for number in range(4)}
    log.touch()

    def runs():
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]]

    def settled(members):
        """Who leads each partition and under which token, once that is as planned by the first of the members."""
        leading = {number: (each.name, token) for each in members for number, token in each.leading()}
        assignment = old.assignment()
        planned = [leader for leader, *_ in assignment["placements"]]
        return (
            assignment["controller"] == members[0].name
            and planned == [leading.get(number, [None])[0] for number in range(4)]
            and Counter(planned) == {each.name: 4 // len(members) for each in members}
            and leading
        )

    def check(*members):
        """Until these, and no others, share the work."""
        count = len(runs())
        for number, (_, token) in until(partial(settled, members), 60).items():
            tokens[number].append(token)
        assert old.assignment() == new.assignment()
        assert old.members() == new.members()
        assert [value for *_, value in new.members()] == [f"{each.name}:80" for each in members]
        until(lambda: len(runs()) > count + len(members))
        assert runs()[-1][2] in [each.name for each in members]

    def arrive(member):
        member.join()
        member.start_partitions()
        member.serve(log)

    def depart(member):
        member.leave()
        member.stop_partitions()
        member.stop_serving()

    arrive(old)
    check(old)
    for first, second in (old, new), (new, old):
        arrive(second)
        check(first, second)
        depart(first)
        check(second)
    assert all(each == sorted(each) and len(set(each)) == 3 for each in tokens.values()), tokens
    assert rising([slot for slot, *_ in runs()]), runs()
    assert {attempt for _, attempt, _ in runs()} == {1}


@pytest.fixture
def unused_url(service):
    """Of a store that no release has used, at the default settings. Only tables are shared among namespaces."""
    if isinstance(service, SQLite | PostgreSQL):
        with type(service)() as unused:
            yield unused.url
    else:
        yield getattr(service, "address", service.url)


def test_the_new_one_opens_what_only_the_old_one_has_used_and_the_old_one_can_return(fleet, unused_url, namespace):
    old, peer = fleet("old", "old-peer", url=unused_url, ttl=15)
    held, freed = old.take("held"), old.take("freed")
    old.release("freed")
    assert [old.call_job("done"), old.call_job("failed", fail=True)] == [1, 1]
    history = [old.last_run(name) for name in ("done", "failed")]
    for member in old, peer:
        member.start_partitions(replicas=2)

    def in_sync_under(*leaders):
        placements = old.assignment(replicas=2)["placements"]
        return all(len(in_sync) == 2 for *_, in_sync in placements) and {each[0] for each in placements} == {*leaders}

    until(partial(in_sync_under, "old", "old-peer"), 60)
    peer.close()
    until(lambda: len(old.leading()) == 4, 60)
    led = dict(old.leading())
    old.stop_partitions()
    assignment = old.assignment(replicas=2)

    (new,) = fleet("new", url=unused_url, ttl=15)
    assert [new.last_run(name) for name in ("done", "failed")] == history
    assert new.assignment(replicas=2) == assignment
    assert new.refused_by("held") == ["old", held, ""]
    assert (taken := new.take("freed")) > freed
    assert [new.call_job("done"), new.call_job("failed")] == [None, 2]
    assert old.token("held") == held

    # Replicas go by identity: only one that was last in sync may lead again, whatever its release.
    new.close()
    new.connect(unused_url, {"identity": "old", "namespace": namespace})
    new.start_partitions(replicas=2)
    until(lambda: len(new.leading()) == 4, 60)
    assert all(token > led[number] for number, token in new.leading())
    assert new.assignment(replicas=2)["epoch"] > assignment["epoch"]

    (returned,) = fleet("old-again", url=unused_url, ttl=15)
    assert returned.last_run("failed") == new.last_run("failed")
    assert returned.call_job("failed") is None
    assert returned.take("freed") > taken
