"""The one thread that serves all of a backend's watches, and the topics that it serves."""

from __future__ import annotations

import select
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from leaderlib import hubs
from leaderlib.clock import now

from .polling import new_poll
from .watch_failures import WatchFailures

_PAUSE_AFTER_BREAK = 0.2


class Watcher:
    """Runs `serve(self)` from the first watch until `stop`, and again whenever it raises."""

    def __init__(self, serve: Callable[[Watcher], None]) -> None:
        self.stopped = False
        self.topics: dict[str, Callable[[], None]] = {}
        self._serve = serve
        self._fresh: set[str] = set()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._failures = WatchFailures()

    def add(self, topic: str, wake: Callable[[], None]) -> None:
        with self._lock:
            self.topics[topic] = wake
            self._fresh.add(topic)
            if not self._thread:
                self._start()
        self.interrupt()

    def resume(self) -> None:
        """Start the thread, if there was no thread or socket to spare when it was first needed."""
        with self._lock:
            if self.topics and not self._thread and not self.stopped:
                self._start()

    def remove(self, topic: str) -> None:
        with self._lock:
            self.topics.pop(topic, None)
            self._fresh.discard(topic)

    def take_fresh(self) -> set[str]:
        """The topics that are owed the wake which says that their watch is in place."""
        with self._lock:
            fresh, self._fresh = self._fresh, set()
        return fresh

    def wake(self, topics: Iterable[str]) -> None:
        for topic in topics:
            if wake := self.topics.get(topic):
                wake()

    def interrupt(self) -> None:
        """End the thread's `sleep`."""
        if self._thread:
            with suppress(OSError):  # full, and so readable already, or closed
                self._wakeup_writer.send(b".")

    def sleep(self, seconds: float | None, *sockets: int) -> None:
        """For `serve`: wait for a new topic, `stop`, or something to read on one of `sockets`."""
        poll = new_poll()
        for descriptor in self._wakeup_reader.fileno(), *sockets:
            poll.register(descriptor, select.POLLIN)
        if self._wakeup_reader.fileno() in dict(poll.poll(None if seconds is None else max(seconds, 0) * 1000)):
            self._wakeup_reader.recv(4096)

    def stop(self) -> None:
        self.stopped = True
        self.interrupt()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(0.2)  # one that is connecting to a silent server ends at its own deadline

    def abandon(self) -> None:
        """In a forked child, which has the sockets but not the thread."""
        if self._thread:
            self._wakeup_writer.close()
            self._wakeup_reader.close()

    def _start(self) -> None:
        thread = threading.Thread(target=hubs.across_patch(self._run), name="leaderlib-watch", daemon=True)
        try:
            self._wakeup_writer, self._wakeup_reader = socket.socketpair()
            self._wakeup_writer.setblocking(False)
            try:
                thread.start()
            except RuntimeError:
                self._wakeup_writer.close()
                self._wakeup_reader.close()
                raise
        except (RuntimeError, OSError) as error:  # the core's slow re-read takes over until `resume`
            self._failures.report(error)
        else:
            self._thread = thread

    def _run(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():  # its start was interrupted, and the next is due
                return
        with self._wakeup_writer, self._wakeup_reader:
            while not self.stopped:
                try:
                    self._serve(self)
                except Exception as error:
                    if self._failures.report(error):
                        self.wake(self.topics.copy())
                with self._lock:
                    self._fresh = set(self.topics)
                resume = now() + _PAUSE_AFTER_BREAK
                while not self.stopped and (now() < resume or not self.topics):
                    try:
                        self.sleep(resume - now() if self.topics else None)
                    except (OSError, MemoryError):  # the kernel is short of memory
                        time.sleep(_PAUSE_AFTER_BREAK)
