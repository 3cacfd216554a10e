"""A primary that Sentinels monitor and replace.

A deposed primary goes on answering, so something has to show that there is no other. A majority of the Sentinels can,
before each renewal. Failing that, a majority of all the copies that a Sentinel has ever listed must acknowledge; but it
lists dead replicas for ever, so that gets harder with each one that comes back at a new address.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Self

from redis.sentinel import SentinelConnectionPool

from leaderlib.clock import seconds_left
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable
from leaderlib.url import Endpoint, Url

from ..transport.limit import pop
from .connection import Server, login, uses_tls
from .discovery import Discovery, DiscoveryServers, chosen_replicas
from .primary import PrimaryBackend
from .quorum import Quorum
from .safeguards import OPTIONS, Safeguards
from .scripts import Command


class Sentinels(Discovery):
    def __init__(
        self, sentinels: list[Server], service: str, server_at: Callable[[Endpoint], Server], min_replicas: int | None
    ) -> None:
        super().__init__(", ".join(each.name for each in sentinels), 1 if min_replicas is None else min_replicas)
        self._sources = DiscoveryServers(sentinels)
        self._service = service
        self._server_at = server_at
        self._automatic = min_replicas is None
        # A majority of two would survive no loss, and one name may lead to any of several.
        self._majority = len(sentinels) // 2 + 1 if self._automatic and len(sentinels) > 2 else 1
        self._most_sentinels = 1
        # During a failover, only the second names the promoted replica.
        self._questions: list[Command] = [("SENTINEL", verb, service) for verb in ("MASTER", "GET-MASTER-ADDR-BY-NAME")]
        self._idle: list[Quorum] = []

    @classmethod
    def of(cls, pool: SentinelConnectionPool, min_replicas: int | None) -> Self:
        """Those behind a client from redis-py's `Sentinel.master_for`."""
        if not pool.is_master:
            raise ConfigError("this client talks to replicas: pass one from master_for, not slave_for")
        forced_host = getattr(pool.sentinel_manager, "_force_master_ip", None)
        return cls(
            [Server.of(each.connection_pool) for each in pool.sentinel_manager.sentinels],
            pool.service_name,
            lambda endpoint: Server.of(pool, Endpoint(forced_host or endpoint.host, endpoint.port)),
            min_replicas,
        )

    def confirm(self, deadline: float) -> Server | None:
        if not (self._automatic and self._votes):
            return self._primary
        voted = self._primary = self._ask_all(deadline) or self._find(deadline)
        return voted  # not `_primary`, which another call's failure may have cleared by now

    def disconnect(self) -> None:
        while quorum := pop(self._idle):
            quorum.close()

    def forked(self) -> None:
        while quorum := pop(self._idle):
            quorum.forked()

    def _ask_all(self, deadline: float) -> Server | None:
        """In one round trip, on connections that stay open. None leaves it to `_find`, which can tell what is wrong."""
        sentinels = self._sources.servers
        if len(sentinels) // 2 + 1 != self._majority:
            return None
        quorum = pop(self._idle) or Quorum(sentinels, lambda sentinel, deadline: sentinel.connect([], deadline)[0])
        try:
            replies = quorum.ask(self._questions, deadline)
        except LeaderlibError as error:
            self._idle.append(quorum)
            if seconds_left(deadline):
                return None
            raise Unavailable("; ".join(filter(None, [self._lack, str(error)]))) from error
        except BaseException:
            quorum.close()
            raise
        self._idle.append(quorum)
        ((primary, votes),) = Counter(self._read(*each)[0] for each in replies.values()).most_common(1)
        if not self._votes:
            self.disconnect()
        return self._server_at(primary) if votes >= self._majority and self._votes else None

    @property
    def _lack(self) -> str:
        return f"{self._majority} Sentinels must name one primary" * (self._majority > 1)

    @property
    def _votes(self) -> bool:
        return self._majority > 1 or self._most_sentinels == 1

    def _find(self, deadline: float) -> Server:
        answers, votes = self._sources.answers(self._ask, deadline, self._lack), Counter[Endpoint]()
        while True:
            primary, copies = next(answers)
            votes[primary] += 1
            if votes[primary] == self._majority:
                break
        if self._automatic and not self._votes:
            self.replicas = max(self.replicas, copies // 2)  # never fewer, or two primaries could be satisfied
            self.cure = ": if some are gone for good, name three or more Sentinels in the URL"
        return self._server_at(primary)

    def _ask(self, sentinel: Server, deadline: float) -> tuple[Endpoint, int]:
        try:
            connection, replies = sentinel.connect(self._questions, deadline)
        except ConfigError as error:
            raise ConfigError(
                f"{error} (it was asked as a Sentinel, whose login is ?sentinel_username= and ?sentinel_password=)"
            ) from error.__cause__
        connection.close()
        if self._majority == 1:  # one that is cut off keeps naming the old primary
            self._sources.ask_last(sentinel)
        return self._read(*replies)

    def _read(self, pairs: list[str], address: list[str]) -> tuple[Endpoint, int]:
        """The primary according to one Sentinel, and how many copies it lists."""
        fields = dict(zip(pairs[::2], pairs[1::2], strict=True))
        self._most_sentinels = max(self._most_sentinels, 1 + int(fields["num-other-sentinels"]))
        return Endpoint(address[0], int(address[1])), 1 + int(fields["num-slaves"])


class SentinelBackend(PrimaryBackend):
    @classmethod
    def from_url(cls, url: Url) -> Self:
        url.allow(*OPTIONS, "min_replicas", "sentinel_username", "sentinel_password", tls=uses_tls(url))
        sentinel_login = login(url.options.get("sentinel_username"), url.options.get("sentinel_password"))
        sentinels = [Server.at(endpoint, url, sentinel_login) for endpoint in url.endpoints(26379)]
        service, _, database = url.path[1:].partition("/")
        if not service:
            raise ConfigError(f"the URL must end with the monitored name, as in {url.scheme}://a,b,c/mymaster")
        login_commands = login(url.username, url.password, database)
        discovery = Sentinels(sentinels, service, lambda at: Server.at(at, url, login_commands), chosen_replicas(url))
        return cls(discovery, Safeguards.from_url(url))
