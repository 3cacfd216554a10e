"""Which of a service's endpoints to connect to, for a backend that keeps its connections open."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from leaderlib.clock import now
from leaderlib.errors import Unavailable
from leaderlib.url import Endpoint

_PATIENCE = 2.0

T = TypeVar("T")


class Rotation:
    """Stays with an endpoint until it fails."""

    def __init__(self, service: str, endpoints: Sequence[Endpoint]) -> None:
        self.service = service
        self.endpoints = list(endpoints)
        self._first = 0

    def connect(self, dial: Callable[[Endpoint, float], T], deadline: float) -> T:
        """Call `dial(endpoint, deadline)` on each in turn, until one raises no OSError."""
        order = self.endpoints[self._first :] + self.endpoints[: self._first]
        errors: list[OSError] = []
        for endpoint in order:
            left = deadline - now()
            if left <= 0:
                break
            try:  # a silent endpoint must leave time for the next
                return dial(endpoint, deadline if endpoint == order[-1] else now() + min(left / 2, _PATIENCE))
            except OSError as error:
                errors.append(error)
                self.leave(endpoint)
        raise self.unavailable(*errors or [TimeoutError()]) from (errors[-1] if errors else None)

    def leave(self, endpoint: Endpoint) -> None:
        if self.endpoints[self._first] == endpoint:  # else another thread has moved on already
            self._first = (self.endpoints.index(endpoint) + 1) % len(self.endpoints)

    def unavailable(self, *errors: OSError) -> Unavailable:
        reasons = ", ".join(dict.fromkeys(map(_reason, errors)))
        return Unavailable(f"cannot reach {self.service} at {', '.join(map(str, self.endpoints))} ({reasons})")


def _reason(error: OSError) -> str:
    return "no answer in time" if isinstance(error, TimeoutError) else (error.strerror or "").lower() or str(error)
