"""The life of a lease. A pure state machine: each event is a method, and time is an argument."""

from __future__ import annotations

import math
from enum import StrEnum


class State(StrEnum):
    REQUESTED = "requested"
    HELD = "held"
    LOST = "lost"
    """It is invalid, but keeps its name for a block that may still be running."""
    RELEASED = "released"


REQUESTED, HELD, LOST, RELEASED = State

TRANSITIONS = {
    "grant": {REQUESTED: HELD},
    "lose": {HELD: LOST},
    "release": {REQUESTED: RELEASED, HELD: RELEASED, LOST: RELEASED},
}
"""For each event, where it leads from each state. In any other state it changes nothing."""


class LeaseState:
    __slots__ = ("asked_to_stop", "expires_at", "granted_at", "loss", "released_at", "state")

    def __init__(self) -> None:
        self.state = REQUESTED
        self.granted_at = self.released_at = 0.0
        self.expires_at = math.inf
        """By `max_hold`. The session has a deadline of its own."""
        self.asked_to_stop = False
        """No state of its own: it changes no validity, and a signal handler may set it at any moment."""
        self.loss: str | None = None
        """Why it was lost."""

    def grant(self, now: float) -> bool:
        if changed := not self.asked_to_stop and self._on("grant"):
            self.granted_at = now
        return changed

    def limit(self, expires_at: float) -> None:
        self.expires_at = expires_at

    def ask_to_stop(self) -> None:
        self.asked_to_stop = True

    def lose(self, reason: str) -> bool:
        if self.state is HELD:  # first, so that no other thread sees it lost for no reason
            self.loss = reason
        return self._on("lose")

    def release(self, now: float) -> bool:
        self.released_at = self.released_at or now
        return self._on("release")

    def remaining(self, session_left: float, now: float) -> float:
        if self.state is not HELD or now >= self.expires_at:
            return 0.0
        return session_left if now + session_left <= self.expires_at else self.expires_at - now

    def _on(self, event: str) -> bool:
        if following := TRANSITIONS[event].get(self.state):
            self.state = following
        return following is not None
