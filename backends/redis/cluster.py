"""Redis Cluster. A namespace lives in one slot, so this is one primary at a time, wherever the slot is."""

from __future__ import annotations

from typing import NamedTuple, Self

from redis.crc import key_slot

from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Endpoint, Url

from .discovery import DiscoveringBackend
from .link import Server, login, uses_tls
from .safeguards import OPTIONS


class _Node(NamedTuple):
    id: str
    endpoint: Endpoint
    follows: str
    slots: list[range]

    @classmethod
    def parse(cls, line: str, guide: Endpoint) -> Self:
        """From a line of CLUSTER NODES, which unlike CLUSTER SLOTS lists the replicas that have failed."""
        node, address, _, follows, _, _, _, _, *slots = line.split()
        address, hostname, *_ = f"{address},".split(",")
        host, _, port = address.partition("@")[0].rpartition(":")
        bounds = [text.split("-") for text in slots if not text.startswith("[")]  # a bracket marks a move
        ranges = [range(int(each[0]), int(each[-1]) + 1) for each in bounds]
        return cls(node, Endpoint(hostname or host or guide.host, int(port)), follows, ranges)


class ClusterBackend(DiscoveringBackend):
    mode = "cluster"

    def __init__(self, url: Url) -> None:
        url.allow(*OPTIONS, "min_replicas", tls=uses_tls(url))
        self._seeds = url.endpoints(6379)
        super().__init__(url, self._seeds)
        if url.path not in ("", "/0"):
            raise ConfigError("a Cluster has no numbered databases: remove the URL's path, and use ?namespace=")
        self._login = login(url.username, url.password)

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def _ask(self, guide: Endpoint, deadline: float) -> tuple[Server, int]:
        link, [text] = Server.at(guide, self._url, self._login).connect([("CLUSTER", "NODES")], deadline)
        link.close()
        nodes = [_Node.parse(line, guide) for line in text.splitlines()]
        slot = key_slot(self._scripts.prefix.encode())
        owner = next((node for node in nodes if any(slot in slots for slots in node.slots)), None)
        if not owner:
            raise Unavailable(f"Redis at {guide} cannot serve now (it knows of no node for slot {slot})")
        replicas = [node.endpoint for node in nodes if node.follows == owner.id and node.endpoint.port]
        # The URL may name the primary alone, and its replicas are the first to know of its successor.
        known = dict.fromkeys([*self._seeds, *replicas, owner.endpoint])
        self._guides = [
            *(each for each in known if each not in self._guides),
            *(each for each in self._guides if each in known),
        ]
        return Server.at(owner.endpoint, self._url, self._login), 1 + len(replicas)
