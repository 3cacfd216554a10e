"""Requests to a service with several HTTP endpoints: pooling, failover, and what each failure means.

Proxy variables are never read: they are meant for the outside world.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import ssl
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from leaderlib import hubs
from leaderlib.clock import now, time_left
from leaderlib.contract import Refused
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable
from leaderlib.url import TLS_OPTIONS, Endpoint, Url

from .failures import CHECK_TLS, reason, unreachable
from .http_connection import Connection, Reply, Request
from .limit import ConcurrencyLimit
from .rotation import Rotation

CONNECTIONS = 16
"""For ordinary calls. Renewals and watches come on top."""
_IDLE = 30  # seconds, after which a firewall may have forgotten a connection without telling either end
_BUSY = 10  # calls in a second
_PIPELINING_PAUSE = 60
_JUST_USED = 0.01  # not worth a system call to see whether it is still open


class HttpClient:
    """Sends everything to one endpoint until that fails."""

    def __init__(
        self,
        service: str,
        endpoints: Sequence[Endpoint],
        tls: Callable[[], ssl.SSLContext] | None,
        server_name: str | None = None,
        *,
        tls_source: str = "",
    ) -> None:
        self._rotation = Rotation(service, endpoints, self._left, tls_source=tls_source)
        self.name = self._rotation.name
        self.tls = tls
        """Gives the context for each new connection."""
        self.secrets: Sequence[str] = ()
        """The credentials that requests carry, which a gateway's page may quote."""
        self._server_name = server_name
        self._all: set[Connection] = set()
        self.forked()

    def forked(self) -> None:
        for connection in self._all:
            connection.abandon()
        self._all = set()
        self._idle: list[Connection] = []
        self._reserved: list[Connection] = []
        self._pipelines_from = 0.0
        self._streaming: set[Connection] = set()
        self._frugal: set[Connection] = set()
        self._recent_calls: deque[float] = deque([0.0] * _BUSY, _BUSY)
        self._limit = ConcurrencyLimit(CONNECTIONS, self.name)

    def disconnect(self) -> None:
        for connection in list(self._all):
            connection.abort()
        self._unreserve()
        self._drain()

    def request(
        self, method: str, path: str, headers: str, body: str, deadline: float, *, urgent: bool, once: bool = False
    ) -> Reply:
        """Raises Unavailable or ConfigError if none replies. An `urgent` one never waits for a free connection.

        If a pooled connection breaks, the request is repeated on a new one, unless it must be sent only `once`.
        A claim must: its first copy could land after the release, and nobody would know to look for it.
        """
        time_left(deadline)  # a caller that is already late says nothing about the endpoint
        requests = [(method, path, headers, body)]
        if urgent:
            return self._deliver(requests, deadline, once)[0]
        return self._limit.run(deadline, self._deliver, requests, deadline, once)[0]

    def pipeline(self, requests: Sequence[Request], deadline: float, *, reserve: bool) -> list[Reply]:
        """For a renewal: urgent requests that take effect in order, in one round trip.

        The replies end with the first that is neither 200 nor 409. With `reserve`, the connection is kept for the next.
        """
        time_left(deadline)
        if not reserve:
            self._unreserve()
        replies: list[Reply] = []
        while (rest := requests[len(replies) :]) and (not replies or _is_answer(replies[-1])):
            replies += self._deliver(rest if now() >= self._pipelines_from else rest[:1], deadline, False, reserve)
        return replies

    @contextlib.contextmanager
    def stream(self, deadline: float, *, pooled: bool = False, frugal: bool = False) -> Iterator[Connection]:
        """A connection for a watch. It is aborted when requests move on to another endpoint.

        While all watches are `frugal`, no other connection is kept open for calls that are few and far between.
        """
        connection = (self._pooled() if pooled and _may_pool() else None) or self._rotation.connect(
            self._dial, deadline
        )
        self._streaming.add(connection)
        if frugal:
            self._frugal.add(connection)
        try:
            yield connection
        except OSError as error:
            # Only requests judge an endpoint: load balancers cut long streams as a matter of course.
            raise Unavailable(f"a watch on {self.name} broke ({reason(error)})") from error
        finally:
            self._streaming.discard(connection)
            self._frugal.discard(connection)
            self._put_back(connection, self._idle)

    def leave(self, reply: Reply) -> None:
        """Send the next call to another endpoint, which may know a login that this one does not. Renewals go too."""
        self._rotation.leave(reply.endpoint)
        while connection := self._pooled(reserved=True):
            self._close(connection)

    def unavailable(self, reply: Reply, cause: str) -> Unavailable:
        """The error for an endpoint that replied but cannot serve. The next call goes to another."""
        self.leave(reply)
        return Unavailable(f"{self._rotation.service} at {reply.endpoint} cannot serve requests ({cause})")

    def refused(self, reply: Reply, problem: str) -> Refused | Unavailable:
        """The error for a reply that is no verdict on the login. The next call goes to another endpoint.

        Only the last endpoint's is Refused, so that a first call, which is not repeated after that, has tried all.
        """
        self.leave(reply)
        kind = Refused if reply.endpoint == self._rotation.endpoints[-1] else Unavailable
        return kind(f"{self._rotation.service} at {reply.endpoint} {problem}")

    def unexpected(self, reply: Reply, cure: str) -> Refused | Unavailable:
        """The error for a reply that is not the service's own, such as a gateway's page. It proves nothing."""
        for secret in filter(None, self.secrets):
            reply = reply._replace(body=reply.body.replace(secret.encode(), b"..."))
        cause = f"{reply.status} {reply.text[:200]}".strip()
        if reply.status >= 500 or reply.status in (408, 429, 499):
            return self.unavailable(reply, cause)
        return self.refused(reply, f"gave an unexpected reply ({cause}): {cure}")

    def _deliver(self, requests: Sequence[Request], deadline: float, once: bool, reserve: bool = False) -> list[Reply]:
        if _may_pool() and (connection := (self._pooled(reserved=True) if reserve else None) or self._pooled()):
            try:
                return self._exchange(connection, requests, deadline, reserve)
            except OSError as error:
                if isinstance(error, TimeoutError) or connection.aborted:
                    raise self._failure(connection, error) from error
                self._drain()  # the server closed it while it lay idle, and probably the others too
                if once:
                    raise unreachable(self.name, error) from error
        connection = self._rotation.connect(self._dial, deadline)
        try:
            return self._exchange(connection, requests, deadline, reserve)
        except OSError as error:
            raise self._failure(connection, error) from error

    def _exchange(
        self, connection: Connection, requests: Sequence[Request], deadline: float, reserve: bool
    ) -> list[Reply]:
        """At least one reply."""
        replies: list[Reply] = []
        try:
            connection.send(requests, deadline)
            replies.append(connection.reply(deadline))
            while len(replies) < len(requests) and _is_answer(replies[-1]) and connection.keeps_alive:
                replies.append(connection.reply(deadline))
            return replies
        except OSError:
            if replies:  # a gateway may drop a request that follows another
                self._pipelines_from = now() + _PIPELINING_PAUSE
            raise
        finally:
            self._recent_calls.append(moment := now())
            if reserve:
                self._put_back(connection, self._reserved)
            elif self._frugal and self._frugal == self._streaming and self._recent_calls[0] < moment - 1:
                self._close(connection)
            else:
                self._put_back(connection, self._idle)

    def _pooled(self, *, reserved: bool = False) -> Connection | None:
        """A reserved one stays with its endpoint until a renewal fails: other calls may only have been starved."""
        while True:
            try:
                connection = (self._reserved if reserved else self._idle).pop()
            except IndexError:
                return None
            idle = now() - connection.last_used
            still_open = idle < _JUST_USED or (idle < _IDLE and not connection.hung_up)
            if still_open and (reserved or connection.endpoint is self._rotation.current):
                return connection
            self._close(connection)

    def _unreserve(self) -> None:
        while connection := self._pooled(reserved=True):
            self._idle.append(connection)

    def _dial(self, endpoint: Endpoint, deadline: float) -> Connection:
        if hubs.threads_are_green() and socket.socket.__module__ == "socket":
            raise ConfigError(
                f"{hubs.patched_by()} has patched threads but not sockets, so a watch on {self.name} would stop every "
                "renewal: patch sockets too"
            )
        connection = Connection(endpoint)
        self._all.add(connection)
        try:
            connection.open(self.tls() if self.tls else None, self._server_name, deadline)
        except BaseException as error:
            self._close(connection)
            if isinstance(error, OSError) and connection.aborted:  # so no other endpoint is wanted either
                raise unreachable(self.name, error) from error
            raise
        return connection

    def _put_back(self, connection: Connection, idle: list[Connection]) -> None:
        if connection.reusable and not connection.aborted and _may_pool():
            idle.append(connection)
        else:
            self._close(connection)

    def _close(self, connection: Connection) -> None:
        self._all.discard(connection)
        connection.close()

    def _drain(self) -> None:
        while connection := self._pooled():
            self._close(connection)

    def _left(self, endpoint: Endpoint) -> None:
        self._drain()
        for connection in list(self._streaming):
            if connection.endpoint is endpoint:
                connection.abort()

    def _failure(self, connection: Connection, error: OSError) -> LeaderlibError:
        if connection.aborted:
            return unreachable(self.name, error)
        if isinstance(error, ConnectionResetError) and not self.tls:
            error = ConnectionResetError(f"{reason(error)}; {CHECK_TLS}")
        return self._rotation.failure(connection.endpoint, error)


def _is_answer(reply: Reply) -> bool:
    """After any other reply, such as a gateway's page, it is not worth waiting for the next."""
    return reply.status in (200, 409)


def _may_pool() -> bool:
    """A socket of gevent's works only on the OS thread that made it."""
    return hubs.patched_by() != "gevent" or hubs.in_background()


def tls_from(url: Url) -> Callable[[], ssl.SSLContext]:
    """Gives each new connection the URL's TLS files as they are then, and the system's CAs of the last minute."""
    files = [url.options[option] for option in TLS_OPTIONS if option in url.options]
    load = functools.lru_cache(maxsize=1)(lambda *_: url.tls_context())

    def context() -> ssl.SSLContext:
        loaded = load(now() // 60, versions(files), ssl.SSLContext)  # gevent and eventlet replace the class
        if not loaded.cert_store_stats()["x509"]:  # with no descriptor to spare, OpenSSL silently loads no CA
            load.cache_clear()
        return loaded

    return context


def versions(files: Iterable[str]) -> tuple[object, ...]:
    """A value that changes when one of the files is written, replaced, made or removed."""

    def version(file: str) -> object:
        try:
            status = os.stat(file)
        except (OSError, ValueError):
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    return tuple(map(version, files))


def header(name: str, secret: str) -> str:
    """A header line that carries a credential."""
    if not (secret.isascii() and secret.isprintable()):
        raise ConfigError("the token holds a line break or a character outside ASCII: copy it again")
    return f"{name}: {secret}\r\n"
