"""One connection to one server, and what its failures mean.

hiredis packs and parses on the socket directly, because redis-py's client costs more than the round trip does, has no
deadline for a call, and cannot wait for several servers at once. redis-py opens the socket of a user's client.
"""

from __future__ import annotations

import contextlib
import re
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import hiredis
import redis

from leaderlib.clock import time_left
from leaderlib.contract import RefusedForNow
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable
from leaderlib.url import Endpoint, Url

from ..transport.failures import tls_refusal, unreachable
from ..transport.sockets import NonBlockingSocket, connect
from .scripts import Command

pack: Callable[[Any], bytes] = hiredis.pack_command
_UnixConnection: Any = redis.UnixDomainSocketConnection  # its annotations make it look abstract

_LOGIN = "check the user and password"
_CURES = {
    r"^(WRONGPASS|NOAUTH)|invalid password|without any password": _LOGIN,
    r"^NOPERM|ACL failure|user executing the script": "grant the user the rights in the docs of the Redis backend",
    r"^DENIED": "give the server a password, or connect through its loopback address",
    r"DB index|SELECT is not allowed": "name a database that the server has",
    r"^WRONGTYPE": "something else writes keys under this namespace: choose another",
    r"^FORMAT": "upgrade it, or choose another namespace",
    r"No such master": "end the URL with the name that the Sentinels monitor",
    r"cluster support disabled": "use redis:// for a server that is not part of a Cluster",
    r"unknown (sub)?command": "check that the URL's scheme suits this server, and that no command is renamed",
}
_FULL = {r"\bOOM\b": "free some of its memory, or raise maxmemory", "MISCONF": "make room on its disk"}


class Server:
    """How to reach one server. `dial` opens a socket to it by a deadline."""

    def __init__(self, name: str, dial: Callable[[float], NonBlockingSocket], login: Sequence[Command] = ()) -> None:
        self.name = name
        self._dial = dial
        self._login = login

    def __str__(self) -> str:
        return f"Redis at {self.name}"

    @classmethod
    def at(cls, endpoint: Endpoint | str, url: Url, login: Sequence[Command]) -> Server:
        """The server at an endpoint, or at the path of a Unix socket."""
        # The login travels with the first request, which saves round trips and keeps it inside the deadline.
        if isinstance(endpoint, str):
            unix = partial(_UnixConnection, path=endpoint, protocol=2, redis_connect_func=lambda _: None)
            return cls(endpoint, partial(_dial_with_redis_py, unix), login)
        return cls(str(endpoint), partial(_dial, endpoint, url), login)

    @classmethod
    def of(cls, pool: redis.ConnectionPool, endpoint: Endpoint | None = None) -> Server:
        """The server of a user's pool, whose settings are copied and whose own connections are left alone.

        `endpoint` is for a pool that has none, because it asks Sentinels.
        """
        unwanted = ("retry", "maint", "orig_", "oss_", "health_check", "protocol", "connection_pool")
        options = {name: value for name, value in pool.connection_kwargs.items() if not name.startswith(unwanted)}
        kind: Any = pool.connection_class
        if endpoint:
            kind = redis.SSLConnection if issubclass(kind, redis.SSLConnection) else redis.Connection
            options |= endpoint._asdict()
        name = options.get("path") or Endpoint(options.get("host", "localhost"), options.get("port", 6379))
        return cls(str(name), partial(_dial_with_redis_py, partial(kind, **options, protocol=2)))

    def connect(self, commands: Sequence[Command], deadline: float) -> tuple[Connection, list[Any]]:
        """A new connection that is logged in, and the replies to its first commands."""
        time_left(deadline)
        try:
            connection = Connection(self, self._dial(deadline))
        except (redis.RedisError, OSError) as error:
            raise self.failure(error) from error
        try:
            return connection, connection.ask([*self._login, *commands], deadline)[len(self._login) :]
        except BaseException:
            connection.close()
            raise

    def failure(self, error: BaseException) -> LeaderlibError:
        """What it means that a connection could not be made, or broke."""
        if isinstance(error, redis.AuthenticationError | redis.ResponseError):
            return ConfigError(f"{self} refused the client's login: {_LOGIN}, and the database")
        while isinstance(error, redis.RedisError) and isinstance(error.__context__, OSError):
            error = error.__context__
        if isinstance(error, hiredis.ProtocolError):
            return ConfigError(f"{self.name} does not answer as Redis does: check the port, and whether it uses TLS")
        return tls_refusal(str(self), error) or unreachable(str(self), error)

    def refusal(self, error: hiredis.ReplyError) -> LeaderlibError:
        """What an error reply means. Most pass with time, or with a new connection.

        Among those are LOADING, READONLY, BUSY, NOSCRIPT, MOVED, TRYAGAIN and CLUSTERDOWN.
        """
        # The server quotes the arguments of a command that it does not know, and AUTH may be one.
        text = re.split(r", with args| script: ", str(error))[0]
        error.args = (text,)
        for pattern, cure in _CURES.items():
            if re.search(pattern, text):
                return ConfigError(f"{self} refused ({text}): {cure}")
        for pattern, cure in _FULL.items():
            if re.search(pattern, text):
                return RefusedForNow(f"{self} refused ({text}): {cure}")
        if text.startswith("ASK"):
            # Never followed: the new node would grant a key whose record has yet to arrive.
            text = "the namespace's slot is being moved"
        return Unavailable(f"{self} cannot serve now ({text})")


class Connection:
    """For one thread at a time. After any exception it is out of step, and must be closed."""

    def __init__(self, server: Server, io: NonBlockingSocket) -> None:
        self.server = server
        self.pool: list[Connection] = []
        """Where it lies while it is idle."""
        self.is_new = True
        """Until it has been idle."""
        self.fd = io.socket.fileno()
        self._io = io
        self._reader = hiredis.Reader(encoding="utf-8", errors="replace")

    def call(self, command: Command, deadline: float) -> Any:
        self.send(pack(command), deadline)
        return self._reply(deadline)

    def ask(self, commands: Sequence[Command], deadline: float) -> list[Any]:
        """Several commands in one round trip."""
        self.send(b"".join(map(pack, commands)), deadline)
        return [self._reply(deadline) for _ in commands]

    def send(self, request: bytes, deadline: float) -> None:
        try:
            self._io.send(request, deadline)
        except OSError as error:
            with contextlib.suppress(Unavailable):
                self.receive()  # a server that refused the client's certificate said so before it hung up
            raise self.server.failure(error) from error

    def receive(self, deadline: float | None = None) -> None:
        """Take in what has arrived. Only with a deadline does it wait for something to arrive."""
        try:
            data = self._io.read() if deadline is None else self._io.receive(deadline)
            if data == b"":
                raise ConnectionError("connection closed")
        except OSError as error:
            raise self.server.failure(error) from error
        if data:
            self._reader.feed(data)

    def take(self) -> Any:
        """The next reply that was received whole, or False."""
        try:
            reply = self._reader.gets()
        except hiredis.ProtocolError as error:
            raise self.server.failure(error) from error
        if type(reply) is hiredis.ReplyError:
            raise self.server.refusal(reply) from reply
        return reply

    def close(self) -> None:
        """Sends nothing, so a forked child may do it."""
        with contextlib.suppress(OSError):  # a child that became a daemon has closed it already
            self._io.socket.close()

    def _reply(self, deadline: float) -> Any:
        while (reply := self.take()) is False:
            self.receive(deadline)
        return reply


def _dial(endpoint: Endpoint, url: Url, deadline: float) -> NonBlockingSocket:
    """redis-py would look the host up with no deadline, and trust the system's authorities beside `?ca=`."""
    tls = url.tls_context() if uses_tls(url) else None  # read each time, since certificates rotate
    io = connect(endpoint, tls, deadline)
    io.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return io


def _dial_with_redis_py(make: Callable[..., Any], deadline: float) -> NonBlockingSocket:
    left = time_left(deadline)
    theirs = make(socket_connect_timeout=left, socket_timeout=left)
    theirs.connect()
    sock: socket.socket = theirs._sock
    theirs._sock = None  # or redis-py would shut it when its own object is collected
    return NonBlockingSocket(sock)


def uses_tls(url: Url) -> bool:
    return url.scheme.partition("+")[0] in ("rediss", "valkeys", "redlocks")


def login(username: str | None, password: str | None, database: str = "") -> list[Command]:
    """The commands that start a connection."""
    if database and not (database.isascii() and database.isdecimal()):
        raise ConfigError("the database must be a number, as in redis://host:6379/0")
    commands: list[Command] = []
    if username or password:
        commands.append(("AUTH", username, password or "") if username else ("AUTH", password or ""))
    if int(database or 0):
        commands.append(("SELECT", database))
    return commands
