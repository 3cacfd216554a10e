"""A write that timed out reaches the service after a later one."""

import itertools

import pytest

import leaderlib
from leaderlib.clock import now
from tests.conformance.test_contract import Client, soon

pytestmark = pytest.mark.network


@pytest.mark.parametrize("later", ['"before"', '"after"'], ids=["unchanged", "changed"])
def test_a_store_that_lands_late_changes_nothing(service, namespace, later):
    with service.proxied() as (url, proxy):
        client = Client(url, namespace)
        backend, guard = client.backend, client.take("lock/x")
        for number in itertools.count(1):  # each of the call's requests in turn
            backend.renew(client.session, [guard], soon())
            assert backend.store(guard, '"before"', soon())
            straggler = proxy.delay_one(number)
            try:
                backend.store(guard, '"late"', now() + 0.3)
            except leaderlib.Unavailable:
                pass
            else:
                if not straggler.caught.is_set():
                    straggler.land()
                    break
            if not straggler.caught.is_set():  # the machine was slow
                straggler.land()
            assert backend.store(guard, later, soon())
            straggler.land()
            assert backend.load(guard.key, soon()) == later
        backend.close(client.session, soon())
        backend.disconnect()


def test_a_late_running_never_undoes_done(service, connect, monkeypatch):
    runs, stragglers = [], []

    def job(coordinator):
        return coordinator.scheduled("job", every="10000d")(lambda: runs.append(1))

    def overtaken_store(guard, value, deadline):
        if stragglers:
            stored = store(guard, value, deadline)
            if runs:
                stragglers[0].land()
            return stored
        for _ in range(2):  # to learn which request is the last, once the value exists
            before = proxy.requests
            store(guard, value, soon())
        stragglers.append(proxy.delay_one(proxy.requests - before))
        return store(guard, value, now() + 0.5)

    with service.proxied() as (url, proxy), connect(url, ttl=20) as coordinator:
        backend = coordinator._engine().service._backend
        store = backend.store
        monkeypatch.setattr(backend, "store", overtaken_store)
        job(coordinator)()
    assert job(connect())() is leaderlib.SKIPPED
    assert runs == [1]
