"""Redis and Valkey: one primary, whose replicas may be asked to acknowledge. The stored layout is in scripts.lua."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import redis

from leaderlib.clock import now
from leaderlib.contract import Backend, Claim, Finding, Grant, Record, SessionGone
from leaderlib.durations import Duration
from leaderlib.errors import ConfigError
from leaderlib.url import Url

from .link import Link, Server, login, uses_tls
from .safeguards import INFO, OPTIONS, Safeguards, acknowledged, not_yet, parse_info
from .scripts import GONE, GUARDED, HEAD, WHOLE, Command, Scripts, Strays, address, record
from .subscriber import Subscriber

__all__ = ["RedisBackend"]


class PrimaryBackend(Backend):
    """All but the way to find the primary."""

    mode = "standalone"
    """What the primary's INFO must call it."""

    def __init__(self, safeguards: Safeguards, min_replicas: int) -> None:
        self._safeguards = safeguards
        self._replicas = min_replicas
        self._idle: list[Link] = []
        self._strays = Strays()
        self._sequence = itertools.count(1)

    @abstractmethod
    def _locate(self, deadline: float) -> Server:
        """The primary, as far as is known."""

    def bind(self, namespace: str, ttl: float) -> None:
        super().bind(namespace, ttl)
        self._scripts = Scripts(namespace)
        self._subscriber = Subscriber(self._scripts.prefix, self._locate)

    def open(self, deadline: float) -> Grant:
        self._inspect(deadline)
        session = os.urandom(12).hex()
        self._run((*self._scripts.open, session, math.ceil(self.ttl * 1000)), deadline)
        return Grant(session, self.ttl)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        self._inspect(deadline)
        reply = self._run((*self._scripts.renew, session, *self._strays.among(claims)), deadline)
        if reply is None:
            raise SessionGone
        standing = set(reply.split())
        self._strays.note(standing, claims)
        return standing

    def close(self, session: str, deadline: float) -> None:
        self._run((*self._scripts.close, session), deadline)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        link = self._borrow(deadline)
        command = (*self._scripts.claim, claim.session, address(claim), claim.id, claim.data, unless or "")
        reply = self._run((*command, "1") if link.guarded_until > now() else command, deadline, link)
        if type(reply) is not int:
            return record(*reply) if reply else None
        if reply == GONE:
            raise SessionGone
        if reply == GUARDED:
            raise not_yet(link)
        return Record(claim.id, reply, claim.data, self.ttl)

    def release(self, claim: Claim, deadline: float) -> None:
        self._run((*self._scripts.release, claim.session, address(claim), claim.id), deadline)

    def read(self, key: str, deadline: float) -> list[Record]:
        return [record(*each) for each in self._run((*self._scripts.read, key, WHOLE), deadline)]

    def ids(self, key: str, deadline: float) -> list[str]:
        return [record(*each).id for each in self._run((*self._scripts.read, key, HEAD), deadline)]

    def load(self, key: str, deadline: float) -> str | None:
        value: str | None = self._run((*self._scripts.load, key), deadline)[2]
        return value

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        return bool(self._run((*self._scripts.store, guard.key, guard.id, next(self._sequence), value), deadline))

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        return self._scripts.keys(kind, lambda command: self._run(command, deadline))

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._subscriber.watcher.add(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._subscriber.watcher.remove(topic)

    def diagnose(self, deadline: float) -> list[Finding]:
        link = self._borrow(deadline)
        return self._safeguards.findings(link, parse_info(self._run(INFO, deadline, link)), self._replicas)

    def disconnect(self) -> None:
        self._subscriber.watcher.stop()
        self._start_over()

    def forked(self) -> None:
        self._subscriber.forked()
        self._start_over()

    def _inspect(self, deadline: float) -> None:
        """Look for what can change under an open connection."""
        link = self._borrow(deadline)
        info = parse_info(self._run(INFO, deadline, link))
        self._safeguards.check_eviction(link.server, info)
        if info.get("master_replid", "") != link.history:  # it may have been a replica in between
            self._start_over()

    def _borrow(self, deadline: float) -> Link:
        idle = self._idle
        try:
            return idle.pop()
        except IndexError:
            pass
        try:
            server = self._locate(deadline)
            link = self._safeguards.admit(server, self.mode, self._scripts, self.ttl, self._replicas, deadline)
        except Exception:
            self._start_over()
            raise
        link.pool = idle
        return link

    def _run(self, command: Command, deadline: float, link: Link | None = None) -> Any:
        """Run a command on a borrowed link, and give that back."""
        link = link or self._borrow(deadline)
        try:
            # Reads are acknowledged too: a deposed primary would answer them from the past.
            if self._replicas and command is not INFO:
                reply = acknowledged(link, command, self._scripts.probe, self._replicas, deadline)
            else:
                reply = link.call(command, deadline)
        except BaseException:
            link.close()
            self._start_over()
            raise
        if link.pool is self._idle:
            link.pool.append(link)
        else:
            link.close()
        return reply

    def _start_over(self) -> None:
        """Drop every link: what broke one has probably broken the rest, or moved the primary."""
        idle, self._idle = self._idle, []
        with contextlib.suppress(IndexError):
            while True:
                idle.pop().close()


class RedisBackend(PrimaryBackend):
    """The server that a `redis.Redis` client is configured for. The options mean what they do in a URL.

    The client's address, credentials and TLS settings are copied. Its retries and timeouts are not used.
    """

    def __init__(
        self,
        client: redis.Redis | Server,
        *,
        min_replicas: int = 0,
        restart_guard: Duration | bool = True,
        allow_eviction: bool = False,
    ) -> None:
        super().__init__(Safeguards.of(restart_guard, allow_eviction), replica_count(str(min_replicas)))
        self._server = client if isinstance(client, Server) else Server.of(client)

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
            min_replicas=replica_count(url.options.get("min_replicas", "0")),
            restart_guard=safeguards.restart_guard,
            allow_eviction=safeguards.allow_eviction,
        )

    def _locate(self, deadline: float) -> Server:
        return self._server


def replica_count(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise ConfigError("the option 'min_replicas' must be a whole number, 0 or more")
    return int(text)
