"""Test your own code with no server and no sleeping. Each control has had its effect by the time it returns."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Self, cast

from leaderlib import coordinator
from leaderlib.coordinator import Coordinator
from leaderlib.core.engine import Engine
from leaderlib.core.lease import Lease, ManagedLease
from leaderlib.core.runtime import lifetime, run
from leaderlib.holder import Holder
from leaderlib.schemes import backend_for
from leaderlib.url import Url


class FakeService:
    """The controls of `memory://name`; with no name, of a service that nobody else has.

    As a context manager it also stands behind `leaderlib.singleton`, and afterwards closes the coordinators that
    it made and forgets the job history.
    """

    def __init__(self, name: str | None = None, *, namespace: str = coordinator.DEFAULT_NAMESPACE) -> None:
        name = (name or os.urandom(8).hex()).lower()
        self.url = f"memory://{name}"
        self._namespace = namespace
        self._store = cast(Any, backend_for(Url(self.url))).service
        self._made = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._made.callback(setattr, coordinator.default, "coordinator", coordinator.default.coordinator)
        coordinator.default.coordinator = self.connect()
        return self

    def __exit__(self, *_: object) -> None:
        self._made.close()
        self._store.values.clear()

    def connect(self, **options: Any) -> Coordinator:
        """`leaderlib.connect` on this service."""
        options.setdefault("namespace", self._namespace)
        return self._made.enter_context(coordinator.connect(self.url, **options))

    def holder(self, name: str) -> Holder | None:
        with self.connect() as reader:
            return reader.elector(name).leader()

    def lose(self, name: str) -> None:
        """Make the lease on `name` lost, and the name free. Raises LookupError if nobody has it."""
        leases = [lease for lease in self._leases() if lease.name == name]
        if not leases:
            raise LookupError(f"nobody holds {name!r} on {self.url}")
        for lease in leases:
            lease.lose("the test took it away")
            run(lease.release(lease.runtime.blocking))

    @contextlib.contextmanager
    def held(self, name: str, *, identity: str = "another", value: str = "") -> Iterator[Lease]:
        """Have another process hold `name`. Raises Busy if it is not free."""
        with self.connect(identity=identity) as other:
            yield other.elector(name, value=value).acquire(timeout=0)

    @contextlib.contextmanager
    def outage(self, *, lose_leases: bool = False) -> Iterator[None]:
        """Have the service be away: calls raise Unavailable at once. With `lose_leases`, as if for a whole TTL."""
        self._store.away = True
        try:
            for engine in self._engines() if lose_leases else ():
                for session in engine.sessions.all():
                    session.end("it could not be renewed in time")
                    with self._store.lock:
                        self._store.end(session.id)
            yield
        finally:
            self._store.away = False
            for engine in self._engines():
                engine.flush()

    def _engines(self) -> list[Engine]:
        engines = [each for each in list(lifetime.resources) if isinstance(each, Engine)]
        return [engine for engine in engines if getattr(engine.service._backend, "service", None) is self._store]

    def _leases(self) -> list[ManagedLease]:
        sessions = [session for engine in self._engines() for session in engine.sessions.all()]
        leases = [cast(ManagedLease, lease) for session in sessions for lease in session.leases.copy().values()]
        return [lease for lease in leases if lease.remaining()]
