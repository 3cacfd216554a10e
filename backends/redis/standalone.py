"""One address, from a URL or from a client of the user's."""

from __future__ import annotations

from typing import Self

import redis
from redis.sentinel import SentinelConnectionPool

from leaderlib.durations import Duration
from leaderlib.errors import ConfigError
from leaderlib.url import Url

from .connection import Server, login, uses_tls
from .discovery import Discovery, OneAddress, chosen_replicas, replica_count
from .primary import PrimaryBackend
from .safeguards import OPTIONS, Safeguards
from .sentinel import Sentinels


class RedisBackend(PrimaryBackend):
    """The server that a `redis.Redis` client is configured for. The options mean what they do in a URL.

    The client's address, credentials and TLS settings are copied. Its retries and timeouts are not used. A client
    from `Sentinel.master_for` works as redis+sentinel:// does.
    """

    def __init__(
        self,
        client: redis.Redis | Server,
        *,
        min_replicas: int | None = None,
        restart_guard: Duration | bool = True,
        allow_eviction: bool = False,
    ) -> None:
        replicas = None if min_replicas is None else replica_count(str(min_replicas))
        super().__init__(_discovery(client, replicas), Safeguards.of(restart_guard, allow_eviction))

    @classmethod
    def from_url(cls, url: Url) -> Self:
        if url.scheme == "redis+unix":
            url.allow(*OPTIONS, "min_replicas", "db")
            if url.host or not url.path:
                raise ConfigError("the URL must give the socket's whole path, as in redis+unix:///run/redis.sock")
            server = Server.at(url.path, url, login(url.username, url.password, url.options.get("db", "")))
        else:
            url.allow(*OPTIONS, "min_replicas", tls=uses_tls(url))
            endpoint, *others = url.endpoints(6379)
            if others:
                raise ConfigError(
                    f"{url.scheme}:// takes one host: use redis+sentinel:// for Sentinels, redis+cluster:// for a "
                    "Cluster, or redlock:// for independent servers"
                )
            server = Server.at(endpoint, url, login(url.username, url.password, url.path[1:]))
        safeguards = Safeguards.from_url(url)
        return cls(
            server,
            min_replicas=chosen_replicas(url),
            restart_guard=safeguards.restart_guard,
            allow_eviction=safeguards.allow_eviction,
        )


def _discovery(client: redis.Redis | Server, replicas: int | None) -> Discovery:
    if isinstance(client, Server):
        return OneAddress(client, replicas or 0)
    if not isinstance(client, redis.Redis):
        raise TypeError(f"the client must be a synchronous redis.Redis, not {type(client).__name__}")
    if isinstance(client.connection_pool, SentinelConnectionPool):
        return Sentinels.of(client.connection_pool, replicas)
    return OneAddress(Server.of(client.connection_pool), replicas or 0)
