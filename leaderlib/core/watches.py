"""Shares each of the backend's watches among all who wait on its topic."""

from __future__ import annotations

import threading
from collections.abc import Callable

from leaderlib.contract import Backend, Record
from leaderlib.core.drivers import Bell


class Watches:
    def __init__(self, backend: Backend, on_watch: Callable[[], None]) -> None:
        self._backend = backend
        self._on_watch = on_watch
        self._lock = threading.RLock()
        self._bells: dict[str, set[Bell]] = {}
        self._closed = False

    @property
    def in_use(self) -> bool:
        return bool(self._bells)

    def reread_interval(self) -> float:
        """How long to trust that no hint was lost. A process with many waits spreads its reads out."""
        return max(min(self._backend.ttl / 2, 5), len(self._bells) / 50)

    def until_next_look(self, *records: Record | None) -> float:
        """`reread_interval`, or less if one of the records expires sooner: some services give no hint of that."""
        expiries = [record.expires_in + 0.005 for record in records if record and record.expires_in is not None]
        return min([self.reread_interval(), *expiries])

    def add(self, topic: str, bell: Bell) -> None:
        """The bell rings once the watch is in place, because a change may have come since the caller last looked."""
        with self._lock:
            if topic in self._bells or self._closed:
                self._bells.setdefault(topic, set()).add(bell)
                bell.ring()
                return
            bells = self._bells[topic] = {bell}

            def wake() -> None:
                for each in bells.copy():
                    each.ring()

            self._backend.watch(topic, wake)
        self._on_watch()

    def remove(self, topic: str, bell: Bell) -> None:
        with self._lock:
            if (bells := self._bells.get(topic)) is not None:
                bells.discard(bell)
                if not bells:
                    del self._bells[topic]
                    if not self._closed:
                        self._backend.unwatch(topic)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for topic in list(self._bells):
                self._backend.unwatch(topic)
