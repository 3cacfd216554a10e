"""Handing a job to the hub of another OS thread: the application's, or one that we start."""

from __future__ import annotations

import atexit
import importlib
import logging
import operator
import os
import signal
import sys
import threading
from _queue import SimpleQueue
from _thread import RLock
from collections import deque
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import Any

from leaderlib import forks
from leaderlib.hubs.patching import Job, patched_by, start_native_thread

A_DAY = 86_400
"""A wait with no timeout has this one, since gevent takes a hub with no timer for a deadlock."""

_named: dict[str, Hub] = {}
_started: list[Hub] = []
_spare: list[Hub] = []
_abandoned: list[object] = []  # kept, since collecting a greenlet resumes it


class Hub:
    """The hub of the OS thread that makes this. Only `spawn` and `is_current` are for other threads."""

    def __init__(self, hub: Any) -> None:
        self.process, self._thread = os.getpid(), threading.get_native_id()
        self.is_main = self._thread in (self.process, threading.main_thread().native_id)
        self._jobs: deque[Job] = deque()
        self._library = library = importlib.import_module(patched_by())
        self._alert: Job
        if library.__name__ == "gevent":
            self.semaphore = importlib.import_module("gevent.lock").Semaphore
            self.selector = importlib.import_module("gevent.selectors").DefaultSelector
            self._spawn, self._scheduler = library.spawn_raw, [hub]
            for module in "gevent.threadpool", "gevent.resolver.thread", "tenacity":
                importlib.import_module(module)  # now, since gevent's import locks fail between OS threads
            watcher = hub.loop.async_(ref=False)  # or `gevent.wait()` would never return
            watcher.start(self._start_jobs)
            self._alert = watcher.send
        else:  # eventlet has no call that is safe from another thread
            self.semaphore = library.Semaphore
            self.selector = importlib.import_module("eventlet.green.selectors").DefaultSelector
            reader, writer = library.patcher.original("socket").socketpair()
            reader.setblocking(False)
            writer.setblocking(False)
            self._alert = partial(writer.send, b".")
            self._spawn, self._scheduler = library.spawn_n, [hub.greenlet, library.spawn_n(self._listen, reader)]

    def spawn(self, job: Job) -> None:
        """Run `job` as a greenlet. Safe in a signal handler."""
        self._jobs.append(job)
        with suppress(BlockingIOError):  # it has been alerted already
            self._alert()

    def is_current(self) -> bool:
        return threading.get_native_id() == self._thread

    def is_scheduling(self) -> bool:
        """Whether the hub itself is running, as it mostly is when a signal handler is called. It cannot wait."""
        return self._library.getcurrent() in self._scheduler

    def stop_if_forked(self) -> None:
        """After a wait. Unlike threads, greenlets live on in a forked child, but what they awaited is the parent's."""
        if os.getpid() != self.process:
            _abandoned.append(forever := self.semaphore(0))
            forever.acquire()

    def _start_jobs(self) -> None:
        while self._jobs and os.getpid() == self.process:
            self._spawn(self._jobs.popleft())

    def _listen(self, reader: Any) -> None:
        try:
            while os.getpid() == self.process:
                self._start_jobs()
                # A forked child shares the hub's epoll set, and may remove us from it. The timeout puts us back.
                with suppress(TimeoutError, BlockingIOError):
                    self._library.hubs.trampoline(reader, read=True, timeout=1, timeout_exc=TimeoutError)
                    if os.getpid() == self.process:
                        reader.recv(4096)
        except (KeyboardInterrupt, SystemExit):  # from a signal handler. Releasing at exit still needs us
            self._scheduler[1] = self._spawn(self._listen, reader)
            raise


def current() -> Hub:
    library = sys.modules[patched_by()]
    theirs = library.get_hub() if library.__name__ == "gevent" else library.hubs.get_hub()
    hub: Hub | None = getattr(theirs, "leaderlib_hub", None)
    if not hub or hub.process != os.getpid():
        hub = theirs.leaderlib_hub = Hub(theirs)
        if hub.is_main:
            _named["application"] = hub
    return hub


def own() -> Hub:
    """The hub of leaderlib's own OS thread, which runs however busy the application is. Raises RuntimeError."""
    return _named.get("own") or _named.setdefault("own", _start())


def application() -> Hub:
    """The main thread's hub. If that thread has never called leaderlib it may run none, so another stands in."""
    return _named.get("application") or _named.setdefault("application", _start())


def run_alone(job: Job) -> None:
    """Give `job` an OS thread to itself. The thread is used again, since neither library frees the hub of one."""
    try:
        hub = _spare.pop()
    except IndexError:
        hub = _start()

    def serve() -> None:
        job()
        _spare.append(hub)

    hub.spawn(serve)


def in_background() -> bool:
    """Whether this is one of the threads that we started, where the application's sockets do not work."""
    return any(hub.is_current() for hub in _started if hub is not _named.get("application"))


def _start() -> Hub:
    started: SimpleQueue[Hub | Exception] = SimpleQueue()

    def serve() -> None:
        try:
            started.put(hub := current())
        except Exception as error:
            started.put(error)
            return
        while True:
            hub.semaphore(0).acquire(timeout=1)  # gevent's locks may schedule a wake-up here without an alert

    if not _started:
        _make_shared_locks_native()
        atexit.register(id, _FreezeAtExit())
    start_native_thread(serve)
    if isinstance(hub := started.get(), Exception):
        raise RuntimeError(f"no thread could be started: {hub}") from hub
    _started.append(hub)
    return hub


def _make_shared_locks_native() -> None:
    """Every thread takes these two, and eventlet's locks hang when two OS threads contend for one."""
    if patched_by(sockets=False) == "eventlet":
        vars(threading)["_active_limbo_lock"], vars(logging)["_lock"] = RLock(), RLock()


class _FreezeAtExit:
    """Python ends a daemon thread that wakes during its shutdown, and that crashes if the thread is in a greenlet.

    `atexit` drops its arguments after the last handler has run, so every handler can still use leaderlib.
    """

    def __del__(self) -> None:
        frozen: SimpleQueue[None] = SimpleQueue()

        def freeze() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            # No bytecode runs between these two, so the thread cannot lose the GIL and then ask for it again.
            list(map(operator.methodcaller("__call__"), [partial(frozen.put, None), SimpleQueue().get]))

        forks.check()
        for hub in (running := _forget_threads()):
            hub.spawn(freeze)
        with suppress(Empty):  # one may be running user code that never yields
            for _ in running:
                frozen.get(timeout=1)


def _forget_threads() -> list[Hub]:
    running = _started.copy()
    _abandoned.append((*_named.values(), *running))
    for collection in _named, _started, _spare:
        collection.clear()
    return running


def _forked() -> None:
    if _started and patched_by(sockets=False) == "eventlet":  # which keeps `threading` from doing this itself
        vars(threading)["_active_limbo_lock"] = RLock()
    _forget_threads()


forks.on_fork(_forked)
