"""What Sentinel and Cluster have in common: a primary that moves, and servers that can be asked where it is."""

from __future__ import annotations

from abc import abstractmethod

from leaderlib.clock import now, time_left
from leaderlib.errors import Unavailable
from leaderlib.url import Endpoint, Url

from . import PrimaryBackend, replica_count
from .link import Server
from .safeguards import Safeguards


class DiscoveringBackend(PrimaryBackend):
    def __init__(self, url: Url, guides: list[Endpoint]) -> None:
        chosen = url.options.get("min_replicas")
        self._by_majority = chosen is None
        # At least one: a guide that has just started knows of no replica yet.
        super().__init__(Safeguards.from_url(url), 1 if chosen is None else replica_count(chosen))
        self._url = url
        self._guides = guides
        self._primary: Server | None = None

    @abstractmethod
    def _ask(self, guide: Endpoint, deadline: float) -> tuple[Server, int]:
        """The primary according to one guide, and how many copies there should be, reachable or not."""

    def _locate(self, deadline: float) -> Server:
        if primary := self._primary:
            return primary
        failures = []
        for untried, guide in zip(range(len(self._guides), 0, -1), self._guides, strict=False):
            # A guide that is cut off keeps naming the old primary, so the next search starts with another.
            self._guides = [*(each for each in self._guides if each != guide), guide]
            try:
                primary, copies = self._ask(guide, now() + time_left(deadline) / min(untried, 2))
            except Unavailable as error:
                failures.append(error)
                continue
            if self._by_majority:
                self._replicas = max(self._replicas, copies // 2)  # never fewer, or two primaries could be satisfied
            self._primary = primary
            return primary
        raise Unavailable("; ".join(dict.fromkeys(map(str, failures)))) from failures[-1]

    def _start_over(self) -> None:
        self._primary = None
        super()._start_over()
