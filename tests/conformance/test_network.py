"""A bad link between one client and the service."""

import time

import pytest

import leaderlib
from tests.backends.probes import events_of, outlives, patiently, until_a_renewal_fails
from tests.servers.proxy import http_reply
from tests.waiting import in_thread, records, stopwatch, until

pytestmark = pytest.mark.network


@pytest.fixture
def link(service):
    with service.proxied() as (url, proxy):
        proxy.url = url
        yield proxy


@pytest.mark.parametrize("direction", ["requests", "replies"])
def test_a_cut_off_holder_is_invalid_before_its_successor_leads(connect, link, direction):
    cut_off, other = connect(link.url), connect()
    lease = cut_off.elector("job").acquire()
    link.hold(direction)
    successor = other.elector("job").acquire()
    assert not lease.valid
    link.heal()
    lease.release()
    assert cut_off.elector("job").leader().token == successor.token > lease.token
    with cut_off.lock("afterwards") as fresh:
        assert fresh.valid


def test_a_short_outage_and_a_reset_cost_no_lease(connect, link):
    coordinator = connect(link.url, ttl=10)
    with coordinator.lock("job") as lease:
        link.hold()
        time.sleep(coordinator.granted_ttl / 4)
        link.reset()
        link.heal()
        until(lambda: lease.remaining > coordinator.granted_ttl / 2)
        assert connect().elector("job").leader().token == lease.token


def test_an_outage_is_unavailable_and_never_busy_or_skipped(connect, link):
    coordinator = connect(link.url, connect_timeout=1)
    link.hold()
    with stopwatch() as elapsed:
        calls = [in_thread(coordinator.singleton("job")(print)) for _ in range(5)]
        calls += [in_thread(coordinator.lock("job").__enter__) for _ in range(5)]
        calls += [in_thread(coordinator.elector("job").try_acquire), in_thread(coordinator.elector("job").leader)]
        assert {type(call.exception()) for call in calls} == {leaderlib.Unavailable}
        assert elapsed() < 4


def test_a_claim_whose_reply_is_lost_is_held_all_the_same(connect, link):
    coordinator, other = connect(link.url, ttl=20, connect_timeout=15), connect()
    with coordinator.lock("job"):
        pass
    link.hold("replies")
    sent = link.requests
    claiming = in_thread(coordinator.elector("job").try_acquire)
    until(lambda: link.requests > sent)
    link.reset()
    link.heal()
    assert claiming.result().token == other.elector("job").leader().token


def test_a_claim_that_lands_after_its_caller_gave_up_is_released(connect, link):
    coordinator, other = connect(link.url, ttl=20, connect_timeout=1.5), connect()
    kept = until(lambda: patiently(coordinator.elector("kept").try_acquire))
    link.hold("requests")
    with pytest.raises(leaderlib.Unavailable):
        coordinator.elector("job").try_acquire()
    link.heal()
    outlives(kept, 1)
    with other.lock("job", timeout=10):
        assert kept.valid


def test_a_release_that_fails_is_repeated_when_the_link_is_back(connect, link):
    coordinator, other = connect(link.url, ttl=20, connect_timeout=3), connect()
    kept = coordinator.elector("kept").acquire()
    with coordinator.lock("job"):
        link.hold("requests")
    link.reset()
    link.heal()
    with other.lock("job", timeout=10):
        assert kept.valid


def test_a_waiter_rides_out_an_outage_that_ends_its_session(connect, link):
    holder, waiter = connect(), connect(link.url, connect_timeout=3)
    with holder.lock("job"):
        waiting = in_thread(waiter.elector("job").acquire)
        until(lambda: records(holder, "next/job"))
        session = waiter._engine().sessions.current
        link.hold()
        until(lambda: session.ended.is_set)
    link.reset()
    link.heal()
    assert waiting.result(60).valid


def test_a_member_that_was_cut_off_rejoins(connect, link):
    group = connect().group("workers")
    with connect(link.url).group("workers").join("here") as membership:
        (before,) = group.members()
        link.hold()
        until(lambda: not membership.valid)
        link.heal()
        until(lambda: [member.token > before.token for member in group.members()] == [True], 60)
    assert group.members() == []


def test_a_passing_garbage_answer_ends_no_election(connect, link):
    coordinators, leases = [connect(link.url, ttl=10) for _ in range(2)], []
    events = [events_of(coordinator) for coordinator in coordinators]
    leader, standby = (coordinator.elector("job") for coordinator in coordinators)
    leader.start(leases.append)
    until(lambda: leases, 60)
    standby.start(leases.append)
    observer = connect()
    until(lambda: records(observer, "next/job"))
    link.answer(http_reply(404, "<html><body>404 Not Found</body></html>"))
    for seen in events:
        until_a_renewal_fails(seen)
    link.heal()
    outlives(leases[0], 1)
    leader.stop()
    until(lambda: standby.is_leader)
    standby.stop()
