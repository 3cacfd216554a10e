"""The way in: `connect`, and the coordinator that it returns."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from datetime import tzinfo
from functools import partial
from typing import Any, Self, TypeVar

from leaderlib import forks, hubs, records
from leaderlib.checks import check_callback, check_flag
from leaderlib.contract import Backend
from leaderlib.core.engine import Engine
from leaderlib.core.lease import patience
from leaderlib.core.runtime import run
from leaderlib.durations import Duration, seconds
from leaderlib.errors import ConfigError
from leaderlib.events import Event
from leaderlib.holder import Holder
from leaderlib.recipes.elector import Elector
from leaderlib.recipes.eviction import evict
from leaderlib.recipes.group import Group
from leaderlib.recipes.jobs.decorator import JobDecorator, decorator
from leaderlib.recipes.jobs.retries import DEFAULT_ATTEMPTS, DEFAULT_DELAY, Retries
from leaderlib.recipes.jobs.runner import Schedule
from leaderlib.recipes.jobs.slots import Slots
from leaderlib.recipes.lock import Lock, LockAll, key_of, options_of
from leaderlib.recipes.partitions import Follow, Partitions
from leaderlib.recipes.singleton import Singleton
from leaderlib.schemes import backend_for
from leaderlib.url import Url

Hook = TypeVar("Hook", bound=Callable[[Event], object])
T = TypeVar("T")

DEFAULT_TTL = 15
DEFAULT_NAMESPACE = "leaderlib"


class Coordinator:
    """One service and namespace. It is thread-safe, works afresh in a forked child, and closes itself at exit.

    A pickle of it holds its URL and options, and none of its leases or hooks.
    """

    def __init__(self, engine: Engine, settings: dict[str, Any] | None = None) -> None:
        self._current = engine
        self._settings = settings
        weakref.finalize(self, engine.close_when_unused).atexit = False

    def __repr__(self) -> str:
        return f"<Coordinator {self._current.service}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._settings:
            raise TypeError("a coordinator on a Backend object cannot be sent to another process: connect with a URL")
        return _reconnect, (tuple(self._settings.items()),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def _engine(self) -> Engine:
        forks.check()
        while self._current.successor:
            self._current = self._current.successor
        if not (engine := self._current).is_patched and "greenlet" in sys.modules and hubs.patched_by():
            engine.patched()
        return engine.successor or engine

    @property
    def identity(self) -> str:
        """This process's label for people. Ownership never rests on it."""
        return self._engine().identity

    @property
    def granted_ttl(self) -> float | None:
        """The TTL that the service really granted, or None before the first claim."""
        session = self._engine().sessions.current
        return session.ttl if session else None

    def lock(self, name: str, *, timeout: Duration | None = None, max_hold: Duration | None = None) -> Lock:
        """A critical section, for `with` and `async with`, that yields its Lease.

        Entering raises Busy if another still has the name after `timeout` (None waits, 0 tries once), Unavailable
        in an outage, and Deadlock for a wait that cannot end. Leaving raises LeaseLost if the lease was lost
        inside, as it is after `max_hold`.
        """
        return Lock(self._engine, name, options_of(timeout, max_hold))

    def lock_all(
        self, names: Iterable[str], *, timeout: Duration | None = None, max_hold: Duration | None = None
    ) -> LockAll:
        """Like `lock`, for all of the names or none, taken in one global order. Yields {name: lease}."""
        return LockAll(self._engine, names, options_of(timeout, max_hold))

    @property
    def singleton(self) -> Singleton:
        """`@singleton(name=None, *, wait=False, timeout=None, max_hold=None)`: one run at a time, on all servers."""
        return Singleton(self._engine)

    def scheduled(
        self,
        name: str,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str | tzinfo = "UTC",
        attempts: int = DEFAULT_ATTEMPTS,
        retry_delay: Duration = DEFAULT_DELAY,
        wait: bool = True,
    ) -> JobDecorator:
        """A decorator for a job that runs at least once for each slot, and exactly once when nothing fails.

        A slot is tried up to `attempts` times. `retry_delay` lies between the first two, and then doubles. A call
        waits while another has the job, and takes over if that one dies or fails; with `wait=False` it is SKIPPED.
        """
        schedule = Schedule(name, Slots(cron, every, timezone), Retries(attempts, retry_delay))
        return decorator(self._engine, schedule, wait)

    def elector(
        self, name: str, *, value: str = "", priority: int = 0, healthy: Callable[[], object] | None = None
    ) -> Elector:
        """A candidate for `name`. It steps down for one of a higher `priority`, and while `healthy()` is false."""
        return Elector(self._engine, name, key_of(name), value, priority, healthy)

    def group(self, name: str) -> Group:
        return Group(self._engine, name)

    def partitions(
        self, name: str, *, count: int, replicas: int = 1, min_in_sync: int = 1, follow: Follow | None = None
    ) -> Partitions:
        """`count` partitions, spread over the processes that run them. With replicas, give a lasting `identity`."""
        return Partitions(self._engine, name, count, replicas, min_in_sync, follow)

    def evict(self, name: str, *, timeout: Duration | None = None) -> Holder | None:
        """Make the holder lose its lease, and wait until the name has left it. Returns it, or None if there was none.

        Raises Busy after `timeout`.
        """
        engine = self._engine()
        return run(evict(engine, engine.runtime.blocking, key_of(name), patience(timeout)))

    async def aevict(self, name: str, *, timeout: Duration | None = None) -> Holder | None:
        engine = self._engine()
        return await evict(engine, engine.runtime.on_loop, key_of(name), patience(timeout))

    def on_event(self, hook: Hook) -> Hook:
        """Call `hook(event)` from now on; usable as a decorator. It should be quick. If it raises, that is logged."""
        check_callback(hook, "on_event")
        self._engine().reporter.hooks.append(hook)
        return hook

    def close(self) -> None:
        """Stop every campaign and release every lease. A block that is still running loses its lease."""
        self._engine().close()

    async def aclose(self) -> None:
        engine = self._engine()
        await engine.runtime.on_loop.call_user(engine.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def connect(
    url: str | Backend | None = None,
    *,
    ttl: Duration | None = None,
    namespace: str | None = None,
    identity: str | None = None,
    connect_timeout: Duration = 5,
    fast_failover: bool = False,
) -> Coordinator:
    """A coordinator for `url`, by default $LEADERLIB_URL. It does no I/O, and raises ConfigError for a bad argument.

    `ttl` (default 15 s) is the longest that a dead holder blocks the others. It and `namespace` (default
    "leaderlib") may stand in the URL's query instead. `fast_failover` declares that the guarded work is in this
    process, so that its names can be freed the moment it dies.
    """
    if url is None and not (url := os.environ.get("LEADERLIB_URL", "").strip()):
        raise ConfigError("no service is named: pass a URL such as redis://localhost:6379, or set LEADERLIB_URL")
    if not isinstance(url, str | Backend):
        raise ConfigError(
            f"the service must be a URL, or a Backend such as RedisBackend(client), not {type(url).__name__}"
        )
    backend, options = url, {}
    if isinstance(backend, str):
        parsed = Url(backend)
        backend, options = backend_for(parsed), parsed.options
    elif hasattr(backend, "namespace"):
        raise ConfigError("this Backend belongs to another coordinator: make a new one, which may share its client")
    try:
        lifetime = _agreed("ttl", ttl, options, DEFAULT_TTL, partial(seconds, what="ttl", least=0.1, most=86_400))
        space = _agreed("namespace", namespace, options, DEFAULT_NAMESPACE, _namespace)
        check_flag(fast_failover, "fast_failover")
        timeout = seconds(connect_timeout, "connect_timeout", least=0.01)
        if identity is not None and not records.check_text(identity, "identity", records.MAX_NAME_BYTES):
            raise ValueError("identity must not be empty")
    except (TypeError, ValueError) as error:
        raise ConfigError(str(error)) from None
    guard = None
    if fast_failover:
        from leaderlib.guard import Guarded

        if not isinstance(url, str):
            raise ConfigError("fast_failover needs a URL, because another process has to reach the service")
        guard = Guarded(url, space, lifetime)
    backend.bind(space, lifetime)
    engine = Engine(backend, identity=identity, connect_timeout=timeout, guard=guard)
    if not isinstance(url, str):
        return Coordinator(engine)
    settings = {"url": url, "ttl": lifetime, "namespace": namespace, "identity": identity}
    return Coordinator(engine, settings | {"connect_timeout": timeout, "fast_failover": fast_failover})


_unpickled: dict[object, Coordinator] = {}


def _reconnect(settings: tuple[tuple[str, Any], ...]) -> Coordinator:
    """The tasks that a worker is sent share one coordinator, and so one session."""
    coordinator = _unpickled.get(settings)
    if not coordinator or coordinator._engine().service.closing.is_set:
        coordinator = _unpickled[settings] = connect(**dict(settings))
    return coordinator


def _namespace(text: str) -> str:
    return records.encode(records.check_text(text, "namespace", 63).strip(), "namespace")


def _agreed(option: str, argument: object, query: dict[str, str], default: object, check: Callable[..., T]) -> T:
    """An option that may be an argument or in the URL. Choosing silently between two namespaces would split a fleet."""
    values = {check(value) for value in (argument, query.get(option)) if value is not None}
    if len(values) > 1:
        raise ValueError(f"{option} is given both as an argument and in the URL, and they differ: keep one")
    return values.pop() if values else check(default)


class _Default:
    """The coordinator behind `leaderlib.singleton`."""

    coordinator: Coordinator | None = None
    _lock = threading.Lock()

    def __reduce__(self) -> str:
        return "default"  # each process has its own

    def engine(self) -> Engine:
        if not self.coordinator:
            made = connect()
            with self._lock:
                self.coordinator = self.coordinator or made
        return self.coordinator._engine()


default = _Default()
singleton = Singleton(default.engine)
