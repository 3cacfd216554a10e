"""Watches over HTTP, where each takes a connection and a thread: a few topics get their own, the rest share one."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Callable, Iterator

from leaderlib import hubs
from leaderlib.clock import now

from .http_connection import Connection
from .watch_failures import WatchFailures

OWN_STREAMS = 8
CONNECT_TIMEOUT = 5
SILENCE = 60
"""Seconds after which a quiet stream is started again, in case it is a dead one."""


class Stream:
    """What a backend follows: one topic or, if that is None, the whole namespace."""

    def __init__(self, topic: str | None) -> None:
        self.topic = topic
        self.wakes: dict[str, Callable[[], None]] = {}
        self.thread: threading.Thread | None = None
        self.live = False
        self.lingers = False
        """Set while the request under way should run to its end even if nobody listens any more."""
        self.ended = threading.Event()
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    def in_place(self) -> None:
        """No later change will be missed, but any earlier one may have been."""
        self.live = True
        for wake in list(self.wakes.values()):
            wake()

    def changed(self, *topics: str) -> None:
        for topic in topics:
            if wake := self.wakes.get(topic):
                wake()

    @contextlib.contextmanager
    def over(self, connection: Connection) -> Iterator[None]:
        """Lets `end` interrupt the connection."""
        with self._lock:
            self._connection = connection
            if self.ended.is_set():
                connection.abort()
        try:
            yield
        finally:
            with self._lock:
                self._connection = None

    def end(self) -> None:
        with self._lock:
            self.ended.set()
            if self._connection:
                self._connection.abort()


class Streams:
    """Calls `follow(stream)` on a thread, and again whenever it returns or fails, while the stream has a listener."""

    def __init__(self, follow: Callable[[Stream], None]) -> None:
        self._follow = follow
        self._lock = threading.Lock()
        self._streams: dict[str | None, Stream] = {}
        self._threads: set[threading.Thread] = set()
        self._failures = WatchFailures()

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        with self._lock:
            own = topic in self._streams or len(self._streams) - (None in self._streams) < OWN_STREAMS
            name = topic if own else None
            stream = self._streams.get(name) or Stream(name)
            stream.wakes[topic] = wake
            self._streams[name] = stream
            if not stream.thread:
                self._start(stream)
                return
        if stream.live:
            wake()

    def resume(self) -> None:
        """Start the streams for which there was no thread to spare."""
        with self._lock:
            for stream in self._streams.values():
                if not stream.thread:
                    self._start(stream)

    def unwatch(self, topic: str) -> None:
        with self._lock:
            for name in topic, None:
                stream = self._streams.get(name)
                if stream and stream.wakes.pop(topic, None) and not stream.wakes and not stream.lingers:
                    self._streams.pop(name).end()

    def close(self) -> None:
        with self._lock:
            while self._streams:
                self._streams.popitem()[1].end()
            threads = self._threads - {threading.current_thread()}
        deadline = now() + 0.5
        for thread in threads:
            thread.join(max(0, deadline - now()))

    def _start(self, stream: Stream) -> None:
        run = hubs.across_patch(lambda: self._run(stream))
        thread = threading.Thread(target=run, name="leaderlib-watch", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # no thread to spare, so the core's slow re-read takes over until `resume`
            self._failures.report(error)
        else:
            stream.thread = thread  # after an interrupt just before this, the thread ends and another is due
            self._threads.add(thread)

    def _run(self, stream: Stream) -> None:
        with self._lock:
            if stream.thread is not threading.current_thread():
                return
        pause = 0.0
        while self._wanted(stream):
            started = now()
            try:
                self._follow(stream)
            except Exception as error:
                if self._failures.report(error):
                    stream.changed(*stream.wakes.copy())
            stream.live = False
            pause = 0 if now() - started > 1 else min(1, 2 * pause + 0.02)
            if stream.wakes:
                stream.ended.wait(pause * random.uniform(0.5, 1))

    def _wanted(self, stream: Stream) -> bool:
        with self._lock:
            if self._streams.get(stream.topic) is stream:
                if stream.wakes:
                    return True
                del self._streams[stream.topic]
            self._threads.discard(threading.current_thread())
            return False
