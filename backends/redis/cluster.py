"""Redis Cluster. A namespace lives in one slot, so this is one primary at a time, wherever the slot is."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple, Self

from redis.crc import key_slot

from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Endpoint, Url

from .connection import Server, login, uses_tls
from .discovery import Discovery, DiscoveryServers, chosen_replicas
from .primary import PrimaryBackend
from .safeguards import OPTIONS, Safeguards


class _Node(NamedTuple):
    id: str
    endpoint: Endpoint
    follows: str
    slots: list[range]
    failed: bool
    """As a majority of the primaries agree."""

    @classmethod
    def parse(cls, line: str, source: Endpoint) -> Self:
        """From a line of CLUSTER NODES, which unlike CLUSTER SLOTS lists the replicas that have failed."""
        node, address, flags, follows, _, _, _, _, *slots = line.split()
        address, hostname, *_ = f"{address},".split(",")
        host, _, port = address.partition("@")[0].rpartition(":")
        bounds = [text.split("-") for text in slots if not text.startswith("[")]  # a bracket marks a move
        ranges = [range(int(each[0]), int(each[-1]) + 1) for each in bounds]
        return cls(
            node, Endpoint(hostname or host or source.host, int(port)), follows, ranges, "fail" in flags.split(",")
        )


class _Nodes(Discovery):
    """A primary that is cut off from the Cluster's majority stops by itself, so dead replicas need not count."""

    mode = "cluster"

    def __init__(self, url: Url) -> None:
        chosen = chosen_replicas(url)
        self._seeds = url.endpoints(6379)
        super().__init__(", ".join(map(str, self._seeds)), 1 if chosen is None else chosen)
        self._automatic = chosen is None
        self._server_at = partial(Server.at, url=url, login=login(url.username, url.password))
        self._endpoints = {str(seed): seed for seed in self._seeds}
        self._sources = DiscoveryServers([self._server_at(seed) for seed in self._seeds])
        self.slot = 0

    def _find(self, deadline: float) -> Server:
        owner, replicas = next(self._sources.answers(self._ask, deadline))
        if self._automatic:  # at least one: a node that has just started knows of no replica yet
            self.replicas = max((1 + sum(not node.failed for node in replicas)) // 2, 1)
        # The URL may name the primary alone, and its replicas are the first to know of its successor.
        known = {str(each): each for each in [*self._seeds, *(node.endpoint for node in replicas), owner.endpoint]}
        asked = {source.name: source for source in self._sources.servers}
        self._endpoints |= known
        self._sources.servers = [
            *(self._server_at(endpoint) for name, endpoint in known.items() if name not in asked),
            *(source for name, source in asked.items() if name in known),
        ]
        return self._server_at(owner.endpoint)

    def _ask(self, source: Server, deadline: float) -> tuple[_Node, list[_Node]]:
        connection, [text] = source.connect([("CLUSTER", "NODES")], deadline)
        connection.close()
        self._sources.ask_last(source)  # one that is cut off keeps naming the old primary
        nodes = [_Node.parse(line, self._endpoints[source.name]) for line in text.splitlines()]
        owner = next((node for node in nodes if any(self.slot in slots for slots in node.slots)), None)
        if not owner:
            raise Unavailable(f"{source} cannot serve now (it knows of no node for slot {self.slot})")
        return owner, [node for node in nodes if node.follows == owner.id and node.endpoint.port]


class ClusterBackend(PrimaryBackend):
    def __init__(self, url: Url) -> None:
        url.allow(*OPTIONS, "min_replicas", tls=uses_tls(url))
        self._nodes = _Nodes(url)
        if url.path not in ("", "/0"):
            raise ConfigError("a Cluster has no numbered databases: remove the URL's path, and use ?namespace=")
        super().__init__(self._nodes, Safeguards.from_url(url))

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def bind(self, namespace: str, ttl: float) -> None:
        super().bind(namespace, ttl)
        self._nodes.slot = key_slot(self._scripts.prefix.encode())
