"""Puts the parts of the core together, for one coordinator in one process, and takes them down in order."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from functools import cached_property, partial

from leaderlib import forks, hubs
from leaderlib.contract import Backend
from leaderlib.core.lease import ManagedLease
from leaderlib.core.reporter import Hook, Reporter
from leaderlib.core.runtime import Flag, Host, Runtime, lifetime
from leaderlib.core.service import Service
from leaderlib.core.session import Sessions, SessionWatcher
from leaderlib.core.waiting.waiter import Waiting
from leaderlib.core.watches import Watches
from leaderlib.events import log

CLOSE_SECONDS = 1.0
"""How long closing waits for background work to stop, then for the service, and then for the log."""


class Engine:
    def __init__(
        self,
        backend: Backend,
        *,
        identity: str | None,
        connect_timeout: float,
        hooks: list[Hook] | None = None,
        guard: SessionWatcher | None = None,
        host: Host | None = None,
    ) -> None:
        """With a `host`, it is no part of this process: it is not closed at exit, nor replaced after a fork."""
        forks.check()
        hooks = [] if hooks is None else hooks
        self.identity = identity or f"{os.uname().nodename}:{os.getpid()}"
        self.runtime = runtime = Runtime(host or _this_process())
        self.is_patched = bool(host or hubs.patched_by())
        """Whether it was made for gevent or eventlet, or for a host to which they make no difference."""
        self.reporter = Reporter(runtime, hooks)
        self.service = service = Service(backend, runtime, self.reporter, connect_timeout)
        self.watches: Watches = Watches(runtime, service, lambda: self.sessions.note_contention())
        self.sessions: Sessions = Sessions(runtime, service, self.reporter, guard, lambda: self.watches.in_use)
        self.waiting = Waiting(runtime, service, self.sessions, self.watches, self.identity)
        self.acquire = self.waiting.acquire
        self.body = self.waiting.body
        self.successor: Engine | None = None
        """What replaces it in a forked child, or once the program has patched itself."""
        self._afresh = partial(
            Engine, backend, identity=identity, connect_timeout=connect_timeout, hooks=hooks, guard=guard
        )
        if not host:
            lifetime.resources.add(self)

    # Leases

    def new_lease(self, name: str, key: str, *, scoped: bool = True) -> ManagedLease:
        """One that is yet to be acquired. The caller abandons it on any exception."""
        return ManagedLease(self.runtime, self.reporter, self.waiting.queues.freed, name, key, scoped)

    @contextlib.contextmanager
    def leasing(self, name: str, key: str, stop: Flag) -> Iterator[ManagedLease]:
        """A new lease that is asked to stop when `stop` is set, and is abandoned afterwards."""
        lease = self.new_lease(name, key)
        try:
            stop.listen(lease.ask_to_stop)
            yield lease
        finally:
            stop.unlisten(lease.ask_to_stop)
            lease.abandon()

    # The end

    def flush(self) -> None:
        """Release now what would have been released in the background, for a process that is about to end."""
        self.waiting.queues.end_turns()
        self.sessions.flush(self.runtime.now() + CLOSE_SECONDS)

    def close(self) -> None:
        """Release what is not in use. A running block loses its lease, but keeps its name for the usual margin."""
        runtime, service = self.runtime, self.service
        if runtime.is_interrupted():
            return runtime.callbacks.submit(self.close)
        if service.closing.is_set and not self.sessions.all():
            return None
        service.closing.set()
        runtime.wait_for_spawned(runtime.now() + CLOSE_SECONDS)
        self.watches.close()
        self.sessions.close(runtime.now() + min(CLOSE_SECONDS, service.call_timeout))
        return self.reporter.drain(CLOSE_SECONDS)

    def close_when_unused(self) -> None:
        """For a coordinator that was dropped. Its leases and observers may still be in use."""
        forks.check()
        if self.successor:
            self.successor.close_when_unused()
        elif self.service.used and not self.service.closing.is_set:
            busy = self._is_in_use()
            later = self.close_when_unused if busy else partial(self.runtime.callbacks.submit, self.close)
            self.runtime.timers.call_at(self.runtime.now() + busy / 2, later)

    def _is_in_use(self) -> bool:
        return self.watches.in_use or any(session.ledger.wanted for session in self.sessions.all())

    def patched(self) -> None:
        """gevent or eventlet has patched the program since this was made. One backend cannot serve two engines."""
        with self._succession:
            if self.successor or self.service.closing.is_set:
                return
            if self._is_in_use() or self.runtime.has_spawned:
                hubs.warn_of_late_patch()
                return
            successor = self._new_successor()
            self.close()
            self.successor = successor

    def _new_successor(self) -> Engine:
        """It is past first contact if this one is."""
        successor = self._afresh()
        successor.service.outages.served = self.service.outages.served
        return successor

    @cached_property
    def _succession(self) -> threading.RLock:
        """Made after the patch, so that greenlets can wait for it."""
        return threading.RLock()

    def forked(self) -> None:
        """In a forked child: every copied lease is invalid, and releasing one does nothing."""
        self.runtime.forked()
        for session in self.sessions.all():
            session.deadline.lapse()
        self.successor = successor = self._new_successor()
        if self.service.closing.is_set:
            successor.service.closing.set()
        try:
            self.service.forked()
        except Exception:  # it may still have the parent's sockets
            successor.service.closing.set()
            log.exception("a coordinator is closed in this forked child, since it could not start afresh")


def _this_process() -> Host:
    if not hubs.patched_by():
        return Host()
    from leaderlib.core.runtime.green import GreenHost

    return GreenHost()
