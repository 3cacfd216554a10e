"""Requests to a service with several HTTP endpoints: pooling, failover, and what each failure means.

Proxy variables are never read: they are meant for the outside world.
"""

from __future__ import annotations

import contextlib
import functools
import ssl
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue

from leaderlib.clock import now, time_left
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable
from leaderlib.url import Endpoint, Url

from .connection import Connection, Reply

CONNECTIONS = 16
"""For ordinary calls. Renewals and watches come on top."""
_IDLE = 30  # seconds, after which a firewall may have forgotten a connection without telling either end


class HttpClient:
    """Sends everything to one endpoint until that fails. Every request must be safe to repeat."""

    def __init__(
        self,
        service: str,
        endpoints: Sequence[Endpoint],
        tls: Callable[[], ssl.SSLContext] | None,
        server_name: str | None = None,
    ) -> None:
        self.name = f"{service} at {', '.join(map(str, endpoints))}"
        self.tls = tls
        """Gives the context for each new connection."""
        self._service, self._endpoints, self._server_name = service, endpoints, server_name
        self._current = endpoints[0]
        self._all: set[Connection] = set()
        self.forked()

    def forked(self) -> None:
        for connection in self._all:
            connection.abandon()
        self._all = set()
        self._idle: list[Connection] = []
        self._streaming: set[Connection] = set()
        self._turns: SimpleQueue[None] = SimpleQueue()
        for _ in range(CONNECTIONS):
            self._turns.put(None)

    def disconnect(self) -> None:
        for connection in list(self._all):
            connection.abort()
        self._drain()

    def request(self, method: str, path: str, headers: str, body: str, deadline: float, *, urgent: bool) -> Reply:
        """An `urgent` one never waits for a free connection. Raises Unavailable or ConfigError if none replies."""
        time_left(deadline)  # a caller that is already late says nothing about the endpoint
        if not urgent:
            try:
                self._turns.get(timeout=time_left(deadline))
            except Empty:
                raise Unavailable(f"cannot reach {self.name} (earlier requests are still unanswered)") from None
        try:
            if connection := self._pooled():
                try:
                    return self._exchange(connection, method, path, headers, body, deadline)
                except OSError as error:
                    if isinstance(error, TimeoutError) or connection.aborted:
                        raise self._failure(connection, error) from error
                    self._drain()  # the server closed it while it lay idle, and probably the others too
            connection = self._connect(deadline)
            try:
                return self._exchange(connection, method, path, headers, body, deadline)
            except OSError as error:
                raise self._failure(connection, error) from error
        finally:
            if not urgent:
                self._turns.put(None)

    @contextlib.contextmanager
    def stream(self, deadline: float, *, pooled: bool = False) -> Iterator[Connection]:
        """A connection for a watch. It is aborted when requests move on to another endpoint."""
        connection = (self._pooled() if pooled else None) or self._connect(deadline)
        self._streaming.add(connection)
        try:
            yield connection
        except OSError as error:
            # Only requests judge an endpoint: load balancers cut long streams as a matter of course.
            raise Unavailable(f"a watch on {self.name} broke ({_reason(error)})") from error
        finally:
            self._streaming.discard(connection)
            self._put_back(connection)

    def unavailable(self, reply: Reply, reason: str) -> Unavailable:
        """The error for an endpoint that replied but cannot serve. The next call goes to another."""
        self._leave(reply.endpoint)
        return Unavailable(f"{self._service} at {reply.endpoint} cannot serve requests ({reason})")

    def _exchange(
        self, connection: Connection, method: str, path: str, headers: str, body: str, deadline: float
    ) -> Reply:
        try:
            connection.send(method, path, headers, body, deadline)
            return connection.reply(deadline)
        finally:
            self._put_back(connection)

    def _pooled(self) -> Connection | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if connection.endpoint is self._current and now() - connection.last_used < _IDLE:
                return connection
            self._close(connection)

    def _connect(self, deadline: float) -> Connection:
        """Nothing has been sent yet, so each endpoint gets its share of the time."""
        context = self.tls() if self.tls else None
        untried = len(self._endpoints)
        while True:
            connection = Connection(self._current)
            self._all.add(connection)
            try:
                connection.open(context, self._server_name, now() + (deadline - now()) / untried)
            except OSError as error:
                self._close(connection)
                failure = self._failure(connection, error)
                untried -= 1
                if not untried or connection.aborted or isinstance(failure, ConfigError):
                    raise failure from error
            except BaseException:
                self._close(connection)
                raise
            else:
                return connection

    def _put_back(self, connection: Connection) -> None:
        if connection.reusable and not connection.aborted:
            self._idle.append(connection)
        else:
            self._close(connection)

    def _close(self, connection: Connection) -> None:
        self._all.discard(connection)
        connection.close()

    def _drain(self) -> None:
        while connection := self._pooled():
            self._close(connection)

    def _leave(self, endpoint: Endpoint) -> None:
        # Threads that failed together all name the same successor, so they move on by one endpoint, not one each.
        if endpoint is self._current:
            self._current = self._endpoints[(self._endpoints.index(endpoint) + 1) % len(self._endpoints)]
            self._drain()
            for connection in list(self._streaming):
                if connection.endpoint is endpoint:
                    connection.abort()

    def _failure(self, connection: Connection, error: OSError) -> LeaderlibError:
        if not connection.aborted:
            self._leave(connection.endpoint)
        if isinstance(error, ssl.SSLError) and (problem := _tls_problem(error)):
            return ConfigError(f"{self._service} at {connection.endpoint} {problem}")
        reason = _reason(error)
        # etcd hangs up without a word on a client that is wrong about TLS, but so does any server that is stopping.
        if isinstance(error, ssl.SSLEOFError if self.tls else ConnectionResetError):
            reason += "; if this lasts, check whether it uses TLS"
        return Unavailable(f"cannot reach {self.name} ({reason})")


def tls_from(url: Url) -> Callable[[], ssl.SSLContext]:
    """Reads the URL's TLS files when they are first needed, and again each minute, since certificates rotate."""
    load = functools.lru_cache(maxsize=1)(lambda _minute: url.tls_context())
    return lambda: load(now() // 60)


def header(name: str, secret: str) -> str:
    """A header line that carries a credential."""
    if not (secret.isascii() and secret.isprintable()):
        raise ConfigError("the token holds a line break or a character outside ASCII: copy it again")
    return f"{name}: {secret}\r\n"


def _reason(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, ssl.SSLEOFError):
        return "the server closed the connection"
    text = error.strerror or str(error)
    return text[:1].lower() + text[1:]


def _tls_problem(error: ssl.SSLError) -> str | None:
    """The cause and cure of a TLS failure that trying again will not mend."""
    if isinstance(error, ssl.SSLCertVerificationError):
        cure = "use a host name that it lists" if "mismatch" in error.verify_message else "give the CA that signed it"
        return f"shows a certificate that fails verification ({error.verify_message.rstrip('.')}): {cure}"
    reason = getattr(error, "reason", None) or ""
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL"):
        return "does not speak TLS: check the URL's scheme and port"
    if "ALERT" in reason and any(word in reason for word in ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE")):
        return f"refused the TLS handshake ({reason.lower()}): give a client certificate and key that it trusts"
    return None
