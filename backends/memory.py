"""A service inside this process, for tests. Coordinators with the same `memory://name` share it."""

from __future__ import annotations

import functools
import itertools
import os
from _thread import RLock  # native even under gevent or eventlet, since a test's own thread takes it too
from collections.abc import Callable, Collection, Sequence
from typing import Self

from leaderlib import clock, forks
from leaderlib.contract import Backend, Claim, Grant, Record, SessionGone
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Url


@functools.cache
def _boot_time() -> float:
    """The wall clock's time when `clock.now` was 0. The kernel dates a new pipe, and no test can move its clock."""
    reader, writer = os.pipe()
    try:
        return os.fstat(reader).st_mtime - clock.now()
    finally:
        os.close(reader)
        os.close(writer)


def _wall_clock() -> float:
    """Seconds since 1970. It never steps within a process."""
    return _boot_time() + clock.now()


class Store:
    """The state of one service. Keys and topics include their namespace."""

    def __init__(self, now: Callable[[], float] = _wall_clock) -> None:
        self.now = now
        self.lock = RLock()
        self.away = False
        self.numbers = itertools.count(1)
        self.last_token = 0
        self.expiries: dict[str, float] = {}
        self.claims: dict[str, dict[str, tuple[str, Record]]] = {}
        self.values: dict[str, str] = {}
        self.watches: dict[str, dict[object, Callable[[], None]]] = {}

    def next_token(self) -> int:
        """The time in microseconds, since a fence in a test database may outlive this store."""
        self.last_token = max(self.last_token + 1, int(self.now() * 1e6))
        return self.last_token

    def wake(self, *topics: str) -> None:
        for topic in topics:
            for wake in self.watches.get(topic, {}).values():
                wake()

    def delete(self, key: str, id: str) -> None:
        if self.claims.get(key, {}).pop(id, None):
            if not self.claims[key]:
                del self.claims[key]
            self.wake(key, f"{key}/{id}")

    def end(self, session: str) -> None:
        self.expiries.pop(session, None)
        for key, claims in list(self.claims.items()):
            for id in [id for id, (owner, _) in claims.items() if owner == session]:
                self.delete(key, id)


stores: dict[str, Store] = {}


def _forked() -> None:
    """A forked child cannot reach its parent's services. A copy could only grant the same names again."""
    for store in stores.values():
        vars(store).update(vars(Store()), away=True)


forks.on_fork(_forked)


class MemoryBackend(Backend):
    retry_outages = False

    def __init__(self, name: str = "", *, store: Store | None = None) -> None:
        forks.check()
        self.name = name
        self.service = store or stores.setdefault(name, Store())

    @classmethod
    def from_url(cls, url: Url) -> Self:
        url.allow()
        if url.username or url.password:
            raise ConfigError("memory:// takes no credentials: write memory://name")
        return cls((url.host + url.path).lower())

    def _reach(self) -> Store:
        """Called under the lock. As a generator's context manager it could keep that lock after an interrupt."""
        store = self.service
        if store.away:
            raise Unavailable(f"cannot reach memory://{self.name} (a simulated outage)")
        now = store.now()
        for session in [session for session, expiry in store.expiries.items() if expiry <= now]:
            store.end(session)
        return store

    def _path(self, key: str) -> str:
        return f"{self.namespace}/{key}"

    def open(self, deadline: float) -> Grant:
        with self.service.lock:
            store = self._reach()
            session = str(next(store.numbers))
            store.expiries[session] = store.now() + self.ttl
            return Grant(session, self.ttl)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        with self.service.lock:
            store = self._reach()
            if session not in store.expiries:
                raise SessionGone
            store.expiries[session] = store.now() + self.ttl
            return [claim.id for claim in claims if claim.id in store.claims.get(self._path(claim.key), ())]

    def close(self, session: str, deadline: float) -> None:
        with self.service.lock:
            store = self._reach()
            store.end(session)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        key = self._path(claim.key)
        with self.service.lock:
            store = self._reach()
            if claim.session not in store.expiries:
                raise SessionGone
            standing = store.claims.get(key, {})
            if claim.id in standing or (standing and not claim.shared):
                return self._record(*standing.get(claim.id) or next(iter(standing.values())))
            if unless and self._path(unless) in store.claims:
                return None
            record = Record(claim.id, store.next_token(), claim.data)
            store.claims.setdefault(key, {})[claim.id] = claim.session, record
            store.wake(key)
            return record

    def release(self, claim: Claim, deadline: float) -> None:
        with self.service.lock:
            store = self._reach()
            store.delete(self._path(claim.key), claim.id)

    def read(self, key: str, deadline: float) -> list[Record]:
        with self.service.lock:
            store = self._reach()
            return [self._record(*entry) for entry in store.claims.get(self._path(key), {}).values()]

    def _record(self, session: str, record: Record) -> Record:
        return record._replace(expires_in=self.service.expiries[session] - self.service.now())

    def load(self, key: str, deadline: float) -> str | None:
        with self.service.lock:
            store = self._reach()
            return store.values.get(self._path(key))

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        key = self._path(guard.key)
        with self.service.lock:
            store = self._reach()
            if stands := guard.id in store.claims.get(key, ()):
                store.values[key] = value
                store.wake(key)
            return stands

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        with self.service.lock:
            store = self._reach()
            paths = {*store.claims, *store.values}
            return [path.partition("/")[2] for path in paths if path.startswith(self._path(f"{kind}/"))]

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        with self.service.lock:
            self.service.watches.setdefault(self._path(topic), {})[self] = wake
        wake()

    def unwatch(self, topic: str) -> None:
        watches, path = self.service.watches, self._path(topic)
        with self.service.lock:
            watches.get(path, {}).pop(self, None)
            if not watches.get(path):
                watches.pop(path, None)

    def disconnect(self) -> None:
        """There is no connection."""

    def forked(self) -> None:
        """There is no thread either."""
