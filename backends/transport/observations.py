"""Waiting out a holder by this process's own monotonic clock, where the service gives no proof that it has stopped."""

from __future__ import annotations

import threading

from leaderlib.clock import now


class Observations:
    """For how long this process has seen each thing unchanged."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: dict[str, tuple[int, float]] = {}
        self._room = 1000

    def lapses_in(self, name: str, duration: float, version: int = 0) -> float:
        """Seconds until `duration` has passed since the first observation of this version. Counts as an observation."""
        with self._lock:
            seen, lapses = self._seen.get(name, (None, 0.0))
            if seen != version:
                lapses = now() + duration
                self._seen[name] = version, lapses
            if len(self._seen) > self._room:  # forgetting can only delay a takeover
                self._seen = {name: seen for name, seen in self._seen.items() if seen[1] > now() - duration}
                self._room = 1000 + 2 * len(self._seen)
        return lapses - now()

    def forget(self, name: str) -> None:
        with self._lock:
            self._seen.pop(name, None)
