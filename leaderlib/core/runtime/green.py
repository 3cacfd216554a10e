"""The host for a program that gevent or eventlet has patched.

The core's threads and the backend's are greenlets on one OS thread of leaderlib's own, so leases are renewed while the
application is busy. User code runs in the application's hub, where its sockets work.
"""

from __future__ import annotations

import logging
import selectors
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, cast

from leaderlib import hubs
from leaderlib.core.runtime.host import Host
from leaderlib.core.runtime.timers import Timers, perform
from leaderlib.core.runtime.workers import Workers
from leaderlib.events import log

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
Args = TypeVarTuple("Args")


class GreenHost(Host):
    def queue(self) -> Any:
        return hubs.Queue()

    def start_thread(self, target: Callable[[], object], name: str, *, user_code: bool = False) -> None:
        hubs.current()  # so that the application's hub is known before a callback is due
        (hubs.application() if user_code else hubs.own()).spawn(partial(perform, target))

    def start_loop_thread(self, target: Callable[[], object]) -> None:
        hubs.current()
        hubs.run_alone(target)  # asyncio allows an OS thread one loop, whose tasks may be user code

    def call(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        if (hub := hubs.own()).is_current():
            return function(*arguments)
        return hubs.call(hub.spawn, partial(function, *arguments))

    def current_thread(self) -> object:
        return sys.modules["greenlet"].getcurrent()

    def may_wait(self) -> bool:
        return not hubs.current().is_scheduling()

    def may_run_hooks(self) -> bool:
        return not hubs.in_background()

    def receives_signals(self) -> bool:
        return hubs.current().is_main and sys.modules["greenlet"].getcurrent().parent is None

    def new_event_loop(self) -> AbstractEventLoop:
        import asyncio

        return asyncio.SelectorEventLoop(_Selector())

    def share(self, client: T) -> T:
        return cast(T, _SharedBackend(self, client))


class _Selector(selectors.SelectSelector):
    """It waits in the hub of whichever thread runs the loop, and hides the loop from that hub's other greenlets."""

    def select(self, timeout: float | None = None) -> Any:
        asyncio = sys.modules["asyncio"]
        loop = asyncio.get_running_loop()
        with (hub := hubs.current()).selector() as selector:
            for key in self.get_map().values():
                selector.register(key.fileobj, key.events, key.data)
            try:
                asyncio._set_running_loop(None)
                ready = selector.select(hubs.A_DAY if timeout is None else timeout)
                hub.stop_if_forked()
                return ready
            finally:
                asyncio._set_running_loop(loop)


class _SharedBackend:
    """Runs the backend on our own OS thread, so that its sockets and locks all belong to one hub."""

    def __init__(self, host: GreenHost, backend: Any) -> None:
        self._host = host
        self._backend = backend
        self._in_order = Workers(host, host.mutex(), Timers(host, host.mutex()), "leaderlib-backend", 1)
        self._is_used = False

    def __getattr__(self, method: str) -> Any:
        if hubs.threads_are_green():
            return partial(self._host.call, self._run, method)
        # The backend's locks are native, so a second call at once could block the whole hub on one.
        return lambda *arguments: hubs.call(self._in_order.submit, partial(self._run, method, *arguments))

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._in_order.submit(partial(self._run, "watch", topic, wake))

    def unwatch(self, topic: str) -> None:
        self._in_order.submit(partial(self._run, "unwatch", topic))

    def disconnect(self) -> None:
        if self._is_used:
            hubs.call(self._in_order.submit, self._backend.disconnect)

    def forked(self) -> None:
        self._backend.forked()

    def _run(self, method: str, *arguments: object) -> Any:
        if not self._is_used:
            self._is_used = True
            self._backend.forked()  # it made its locks and queues in another hub, or before the patch
        return getattr(self._backend, method)(*arguments)


def _handle_in_application(record: logging.LogRecord) -> bool:
    """Log handlers are user code, and backends log from wherever they run."""
    if in_background := hubs.in_background():
        hubs.application().spawn(partial(log.handle, record))
    return not in_background


log.addFilter(_handle_in_application)
