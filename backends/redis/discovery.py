"""Where the primary is, and how many replicas must acknowledge it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

from leaderlib.clock import note_progress, seconds_left
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable
from leaderlib.url import Url

from ..transport.sockets import share
from .connection import Server

T = TypeVar("T")


class Discovery(ABC):
    mode = "standalone"
    """What the primary's INFO must call it."""
    cure = ""
    """For too few acknowledgements."""

    def __init__(self, name: str, replicas: int) -> None:
        self.name = f"Redis at {name}"
        self.replicas = replicas
        self._primary: Server | None = None

    @abstractmethod
    def _find(self, deadline: float) -> Server:
        """Ask where the primary is, and bring `replicas` up to date."""

    def primary(self, deadline: float) -> Server:
        """As far as is known."""
        primary = self._primary = self._primary or self._find(deadline)
        return primary

    def forget(self) -> None:
        self._primary = None

    def confirm(self, deadline: float) -> Server | None:
        """The primary to renew on, if one is known. Where a deposed one can still be acknowledged, this asks again."""
        return self._primary

    def disconnect(self) -> None:
        return

    def forked(self) -> None:
        return


class OneAddress(Discovery):
    def __init__(self, server: Server, replicas: int) -> None:
        super().__init__(server.name, replicas)
        self._server = server

    def _find(self, deadline: float) -> Server:
        return self._server


class DiscoveryServers:
    """The servers that can be asked where the primary is."""

    def __init__(self, servers: list[Server]) -> None:
        self.servers = servers

    def answers(self, ask: Callable[[Server, float], T], deadline: float, lack: str = "") -> Iterator[T]:
        """One answer after another, for as long as the caller wants more. Raises when they run out."""
        failures: list[LeaderlibError] = []
        for untried, source in zip(range(len(self.servers), 0, -1), self.servers, strict=False):
            if failures and not seconds_left(deadline):
                break  # the next attempt begins with those that are left
            try:
                answer = ask(source, share(deadline, min(untried, 2)))
            except LeaderlibError as error:
                failures.append(error)
                self.ask_last(source)
            else:
                note_progress(deadline)
                yield answer
        if refusal := next((error for error in failures if isinstance(error, ConfigError)), None):
            raise refusal
        reasons = dict.fromkeys(filter(None, [lack, *map(str, failures)]))
        raise Unavailable("; ".join(reasons)) from next(iter(failures), None)

    def ask_last(self, source: Server) -> None:
        self.servers = [*(each for each in self.servers if each.name != source.name), source]


def replica_count(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise ConfigError("the option 'min_replicas' must be a whole number, 0 or more")
    return int(text)


def chosen_replicas(url: Url) -> int | None:
    return replica_count(url.options["min_replicas"]) if "min_replicas" in url.options else None
