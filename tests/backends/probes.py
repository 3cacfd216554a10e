"""Ways to look at a backend from outside."""

import contextlib
import threading
import traceback

import pytest

import leaderlib
from leaderlib.clock import now
from leaderlib.schemes import backend_for
from leaderlib.url import Url
from tests.waiting import until


def failure(coordinator, error=leaderlib.ConfigError):
    """The whole traceback of a lock that must fail."""
    with pytest.raises(error) as caught, coordinator.lock("x"):
        pass
    return "".join(traceback.format_exception(caught.value))


def refusal(url, *secrets, namespace="leaderlib"):
    """The text of the ConfigError that a lock raises, which must come without retries and give nothing away."""
    started = now()
    with (
        leaderlib.connect(url, namespace=namespace, connect_timeout=60) as coordinator,
        pytest.raises(leaderlib.ConfigError) as caught,
        coordinator.lock("job"),
    ):
        pass
    assert now() - started < 30
    shown = "".join(traceback.format_exception(caught.value)) + repr(caught.value) + repr(coordinator)
    assert not [secret for secret in secrets if secret in shown]
    return str(caught.value)


def outlives(lease, renewals=2):
    """Wait until the lease has been renewed that often."""
    for _ in range(renewals):
        end = now() + lease.remaining
        until(lambda end=end: lease.check() or now() + lease.remaining > end + 0.05)


@contextlib.contextmanager
def bare(url, namespace, ttl=30):
    """A backend with no core above it, so that no slow re-read can stand in for a watch."""
    backend = backend_for(Url(url))
    backend.bind(namespace, ttl)
    try:
        yield backend
    finally:
        backend.disconnect()


def watching(backend, topic):
    """An event that is set by each change after this call."""
    woken = threading.Event()
    backend.watch(topic, woken.set)
    assert woken.wait(20)
    woken.clear()
    return woken


def events_of(coordinator):
    """A list that its events are added to."""
    events = []
    coordinator.on_event(events.append)
    return events


def until_a_renewal_fails(events):
    until(lambda: any(event.kind == "renewal_failed" for event in events))


def patiently(call, *arguments):
    """Its result, or None in an outage."""
    with contextlib.suppress(leaderlib.Unavailable):
        return call(*arguments)
