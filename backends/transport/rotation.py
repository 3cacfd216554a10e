"""Which of a service's endpoints to connect to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from leaderlib.clock import note_progress, seconds_left
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Endpoint

from .failures import tls_refusal, unreachable
from .resolver import SlowLookup, prefetch
from .sockets import share

_PATIENCE = 2.0

T = TypeVar("T")


class Rotation:
    """Stays with an endpoint until it fails, and then tells `on_leave`."""

    def __init__(
        self,
        service: str,
        endpoints: Sequence[Endpoint],
        on_leave: Callable[[Endpoint], None] = lambda _: None,
        *,
        tls_source: str = "",
    ) -> None:
        self.service = service
        self.endpoints = list(endpoints)
        self.name = f"{service} at {', '.join(map(str, endpoints))}"
        self.current = endpoints[0]
        self._on_leave = on_leave
        self._tls_source = tls_source

    def connect(self, dial: Callable[[Endpoint, float], T], deadline: float) -> T:
        """Call `dial(endpoint, deadline)` on each in turn, until one raises no OSError."""
        first = self.endpoints.index(self.current)
        order = self.endpoints[first:] + self.endpoints[:first]
        errors: list[OSError] = []
        for endpoint in order:
            if not seconds_left(deadline):
                break
            try:
                connection = dial(
                    endpoint, share(deadline, 1) if endpoint == order[-1] else share(deadline, 2, _PATIENCE)
                )
            except OSError as error:
                if isinstance(failure := self.failure(endpoint, error), ConfigError):
                    raise failure from error
                if isinstance(error, SlowLookup):  # or each of the others would take as long in its turn
                    for other in order:
                        prefetch(other)
                errors.append(error)
            else:
                note_progress(deadline)
                return connection
        raise unreachable(self.name, *errors or [TimeoutError()]) from (errors[-1] if errors else None)

    def failure(self, endpoint: Endpoint, error: OSError) -> ConfigError | Unavailable:
        """Leave an endpoint whose connection failed, and give the error to raise."""
        self.leave(endpoint)
        refusal = tls_refusal(f"{self.service} at {endpoint}", error, source=self._tls_source)
        return refusal or unreachable(self.name, error)

    def leave(self, endpoint: Endpoint) -> None:
        # Threads that failed together all name the same successor, so they move on by one endpoint, not one each.
        if endpoint == self.current:
            self.current = self.endpoints[(self.endpoints.index(endpoint) + 1) % len(self.endpoints)]
            self._on_leave(endpoint)
