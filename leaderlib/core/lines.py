"""The threads and tasks of one process line up for a name, so that only the first of them asks the service."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from leaderlib.clock import now

if TYPE_CHECKING:
    from leaderlib.core.hold import Hold


class Lines:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._lines: dict[str, list[Hold]] = {}
        self._last_left = ("", 0.0)

    def enter(self, hold: Hold) -> bool:
        """Whether it is first. If not, its bell rings when it is."""
        with self._lock:
            line = self._lines.setdefault(hold.key, [])
            line.append(hold)
            return line[0] is hold

    def leave(self, hold: Hold) -> None:
        with self._lock:
            line = self._lines.get(hold.key)
            if line is None:
                return
            if line and line[0] is hold:
                self._last_left = hold.key, now()
            if hold in line:
                line.remove(hold)
            if not line:
                del self._lines[hold.key]
            elif bell := line[0].bell:
                bell.ring()

    def first(self, key: str) -> Hold | None:
        with self._lock:
            line = self._lines.get(key)
            return line[0] if line else None

    def left_at(self, key: str) -> float:
        """When the name was last let go, if no other has been since. Otherwise 0."""
        last, when = self._last_left
        return when if last == key else 0.0
