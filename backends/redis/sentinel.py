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

from leaderlib.errors import ConfigError
from leaderlib.url import Endpoint, Url

from .connection import Server, login, uses_tls
from .discovery import Discovery, DiscoveryServers, chosen_replicas
from .primary import PrimaryBackend
from .safeguards import OPTIONS, Safeguards


class Sentinels(Discovery):
    def __init__(
        self, sentinels: list[Server], service: str, server_at: Callable[[Endpoint], Server], min_replicas: int | None
    ) -> None:
        super().__init__(1 if min_replicas is None else min_replicas)
        self._sources = DiscoveryServers(sentinels)
        self._service = service
        self._server_at = server_at
        self._automatic = min_replicas is None
        # A majority of two would survive no loss, and one name may lead to any of several.
        self._majority = len(sentinels) // 2 + 1 if self._automatic and len(sentinels) > 2 else 1
        self._most_sentinels = 1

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

    def confirm(self, deadline: float) -> None:
        if self._automatic and self._votes and self._primary:
            self._primary = self._find(deadline)

    @property
    def _votes(self) -> bool:
        return self._majority > 1 or self._most_sentinels == 1

    def _find(self, deadline: float) -> Server:
        lack = f"{self._majority} Sentinels must name one primary" * (self._majority > 1)
        answers, votes = self._sources.answers(self._ask, deadline, lack), Counter[Endpoint]()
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
        """The primary according to one Sentinel, and how many copies it lists."""
        # During a failover, only the second names the promoted replica.
        questions = [("SENTINEL", "MASTER", self._service), ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)]
        try:
            connection, [pairs, (host, port)] = sentinel.connect(questions, deadline)
        except ConfigError as error:
            raise ConfigError(
                f"{error} (it was asked as a Sentinel, whose login is ?sentinel_username= and ?sentinel_password=)"
            ) from error.__cause__
        connection.close()
        if self._majority == 1:  # one that is cut off keeps naming the old primary
            self._sources.ask_last(sentinel)
        fields = dict(zip(pairs[::2], pairs[1::2], strict=True))
        self._most_sentinels = max(self._most_sentinels, 1 + int(fields["num-other-sentinels"]))
        return Endpoint(host, int(port)), 1 + int(fields["num-slaves"])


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
