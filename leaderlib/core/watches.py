"""Shares each of the backend's watches among all who wait on its topic."""

from __future__ import annotations

from collections.abc import Callable

from leaderlib.contract import Record
from leaderlib.core.runtime import Runtime, Wakeup
from leaderlib.core.service import Service


class Watches:
    """Any thread may call it."""

    def __init__(self, runtime: Runtime, service: Service, on_watch: Callable[[], None]) -> None:
        self._service = service
        self._on_watch = on_watch
        self._mutex = runtime.watches_mutex
        self._wakeups: dict[str, dict[Wakeup, None]] = {}
        self._closed = False

    @property
    def in_use(self) -> bool:
        return bool(self._wakeups)

    def reread_interval(self) -> float:
        """How long to trust that no hint was lost. A process with many waits spreads its reads out."""
        return max(min(self._service.ttl / 2, 5), len(self._wakeups) / 50)

    def until_next_look(self, *records: Record | None) -> float:
        """`reread_interval`, or less if one of the records expires sooner: some services give no hint of that."""
        expiries = [record.expires_in + 0.005 for record in records if record and record.expires_in is not None]
        return min([self.reread_interval(), *expiries])

    def add(self, topic: str, wakeup: Wakeup) -> None:
        """It also wakes once the watch is in place, because a change may have come since the caller last looked."""
        with self._mutex:
            if topic in self._wakeups or self._closed:
                self._wakeups.setdefault(topic, {})[wakeup] = None
                wakeup.wake()
                return
            wakeups = self._wakeups[topic] = {wakeup: None}

            def wake_all() -> None:
                for each in wakeups.copy():
                    each.wake()

            self._service.watch(topic, wake_all)
        self._on_watch()

    def remove(self, topic: str, wakeup: Wakeup) -> None:
        with self._mutex:
            if (wakeups := self._wakeups.get(topic)) is not None:
                wakeups.pop(wakeup, None)
                if not wakeups:
                    del self._wakeups[topic]
                    if not self._closed:
                        self._service.unwatch(topic)

    def close(self) -> None:
        with self._mutex:
            for topic in list(self._wakeups) if not self._closed else ():
                self._service.unwatch(topic)
            self._closed = True
