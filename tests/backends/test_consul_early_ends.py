"""Consul ends a session while its holder still believes in it."""

import contextlib
import signal
import threading
import uuid

import pytest

from leaderlib.clock import now
from leaderlib.contract import Claim, NotYet
from tests.backends.probes import bare
from tests.children import Child
from tests.servers.consul import Consul
from tests.waiting import in_thread, until

pytestmark = pytest.mark.xdist_group("consul-own")
TTL = 4


@pytest.fixture(scope="module")
def server():
    with Consul(session_ttl_min="1s") as consul:
        yield consul


def session_of(server, namespace, name):
    return server.api("GET", f"kv/{namespace}/lock/{name}/claim")[0]["Session"]


def take_and_look(coordinator, name, lease, trying=None):
    """Try without pause. Says whether `lease` was still valid at the grant."""
    while not (successor := coordinator.elector(name).try_acquire()):
        if trying:
            trying.set()
    overlap = lease.valid
    assert successor.token > lease.token
    successor.release()
    return overlap


def test_rivals_that_try_without_pause_never_overlap_a_holder_whose_session_is_destroyed(server, namespace, connect_to):
    attempts = []
    for name in map(str, range(8)):  # the race is with one Raft commit, so it is run several times
        lease = connect_to(server.url, ttl=TTL).elector(name).try_acquire()
        for trying in threading.Event(), threading.Event(), threading.Event():
            attempts.append(in_thread(take_and_look, connect_to(server.url, ttl=TTL), name, lease, trying))
            assert trying.wait(20)
        server.api("PUT", f"session/destroy/{session_of(server, namespace, name)}")
    assert {attempt.result(60) for attempt in attempts} == {False}


def test_rivals_that_try_without_pause_never_overlap_a_holder_whose_agent_gets_sigterm(namespace, connect_to):
    with Consul(session_ttl_min="1s") as consul:
        agent, url = consul.add_agent()
        attempts = []
        for name in "abcd":
            lease = connect_to(url, ttl=TTL).elector(name).try_acquire()
            for trying in threading.Event(), threading.Event():
                attempts.append(in_thread(take_and_look, connect_to(consul.url, ttl=TTL), name, lease, trying))
                assert trying.wait(20)
        agent.signal(signal.SIGTERM)
        assert {attempt.result(60) for attempt in attempts} == {False}


def test_a_claim_that_was_deleted_by_hand_does_not_shorten_the_wait_for_its_holders_other_names(
    server, namespace, connect_to
):
    holder, rival = connect_to(server.url, ttl=TTL), connect_to(server.url, ttl=TTL)
    first, second = (holder.elector(name).try_acquire() for name in "ab")
    server.api("DELETE", f"kv/{namespace}/lock/a/claim")
    assert not take_and_look(rival, "a", first)
    seen = now()
    until(lambda: now() > seen + TTL)
    server.api("DELETE", f"kv/{namespace}/lock/b/claim")
    assert not take_and_look(rival, "b", second)


@pytest.mark.parametrize("end", ["destroyed", "deregistered"])
def test_a_holder_is_waited_out_though_consul_has_forgotten_the_lock_delay(namespace, connect_to, end):
    with Consul(session_ttl_min="1s") as consul, consul.proxied() as (url, proxy):
        lease = connect_to(url, ttl=6).elector("job").try_acquire()
        rival = connect_to(consul.url, ttl=1)
        proxy.hold()
        if end == "destroyed":
            consul.api("PUT", f"session/destroy/{session_of(consul, namespace, 'job')}")
        else:
            consul.api("PUT", "catalog/deregister", {"Node": "m0"})
        consul.reload_from_snapshot()
        consul.api("PUT", "catalog/register", {"Node": "m0", "Address": "127.0.0.1"})
        assert not take_and_look(rival, "job", lease)
        proxy.heal()
        rival.close()


def test_a_holder_is_waited_out_when_a_dev_agent_restarts_empty(connect_to, monkeypatch):
    monkeypatch.setattr("leaderlib.backends.consul.dev_mode.RESTART_GUARD", 4)
    with Consul(durable=False) as consul, consul.proxied() as (url, proxy):
        lease = connect_to(url, ttl=60).elector("job").try_acquire()
        proxy.hold()
        consul.daemons[0].kill()
        consul.daemons[0].start()
        consul.wait()
        with connect_to(consul.url) as rival, rival.lock("job"):
            assert not lease.valid

        def waits():
            with bare(consul.url, uuid.uuid4().hex) as backend, contextlib.suppress(NotYet):
                claim = Claim(backend.open(now() + 20).session, "lock/x", "7", '{"id":"7"}')
                return not backend.claim(claim, None, now() + 20)
            return True

        until(lambda: not waits())  # a newcomer need not have seen the start


def test_the_names_of_a_dead_session_are_waited_out_together(server, namespace, connect_to, children):
    names = list("abcde")
    die_holding(server, namespace, children, names)
    started = now()
    with connect_to(server.url).lock_all(names):
        assert now() - started < 3 * TTL


def test_a_live_process_clears_away_what_a_dead_one_left(server, namespace, connect_to, children):
    die_holding(server, namespace, children, ["job"])
    with connect_to(server.url, ttl=TTL).lock("other"):
        until(lambda: not server.api("GET", f"kv/{namespace}/lock/job/?keys"), 60)


def test_a_brief_process_that_has_waited_out_one_name_clears_the_dead_sessions_others(server, namespace, children):
    die_holding(server, namespace, children, ["a", "b"])
    with bare(server.url, namespace) as backend:  # which never renews
        claim = Claim(backend.open(now() + 20).session, "lock/a", "7", '{"id":"7"}')

        def granted():
            with contextlib.suppress(NotYet):
                return backend.claim(claim, None, now() + 20)

        until(granted)
        backend.close(claim.session, now() + 20)
    assert not server.api("GET", f"kv/{namespace}/?keys")


def die_holding(server, namespace, children, names):
    code = f"with coordinator.lock_all({names}): import time; time.sleep(600)"
    child = children(Child.python(code, url=server.url, ttl=TTL, namespace=namespace))
    until(lambda: all(server.api("GET", f"kv/{namespace}/lock/{name}/claim") for name in names), 60)
    session = session_of(server, namespace, names[0])
    child.kill()
    server.api("PUT", f"session/destroy/{session}")
