"""Prometheus metrics, built on `Coordinator.on_event`. Needs the extra `prometheus`."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from leaderlib.errors import ConfigError
from leaderlib.events import Event

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
except ImportError as error:
    raise ConfigError("the metrics need a client library: pip install 'leaderlib[prometheus]'") from error

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600, 3600)
OTHER = "other"


class Metrics:
    """A hook: `coordinator.on_event(Metrics(names=["dispatcher", "orders/*"]))`. One may serve many coordinators.

    The label `name` is the first of the patterns in `names` that matches, or else "other". So names that hold ids
    cannot add series.
    """

    def __init__(self, *, names: Iterable[str] = (), registry: CollectorRegistry = REGISTRY) -> None:
        if isinstance(names, str):
            raise TypeError("names must be a list of names or patterns, not a str")
        self._patterns = tuple(names)
        label = ["name"]
        self._held = Gauge("leaderlib_held", "Leases held", label, registry=registry, multiprocess_mode="livesum")
        self._events = Counter("leaderlib_events", "Events, by kind", [*label, "kind"], registry=registry)
        self._failures = Counter("leaderlib_renewal_failures", "Renewals that failed", registry=registry)
        self._refusals = Counter("leaderlib_refusals", "Refusals that were logged as errors", registry=registry)
        self._wait = Histogram("leaderlib_wait_seconds", "Time to a grant", label, buckets=_BUCKETS, registry=registry)
        self._hold = Histogram("leaderlib_hold_seconds", "Time held", label, buckets=_BUCKETS, registry=registry)
        for name in (*self._patterns, OTHER):  # an alert cannot fire on a series that does not exist
            self._held.labels(name)
            for kind in "acquired", "released", "lost", "skipped":
                self._events.labels(name, kind)

    def __call__(self, event: Event) -> None:
        if event.name is None:
            (self._refusals if event.kind == "refused" else self._failures).inc()
            return
        name = next((each for each in self._patterns if each == event.name or fnmatchcase(event.name, each)), OTHER)
        self._events.labels(name, event.kind).inc()
        if event.kind == "acquired":
            self._held.labels(name).inc()
            self._wait.labels(name).observe(event.duration)
        elif event.kind != "skipped":
            self._held.labels(name).dec()
            self._hold.labels(name).observe(event.duration)
