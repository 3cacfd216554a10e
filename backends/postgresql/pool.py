"""A few connections to whichever of a URL's hosts is the primary, and what their failures mean."""

from __future__ import annotations

import os
import re
from enum import Enum

import psycopg
from psycopg import errors, pq
from psycopg.conninfo import make_conninfo

from leaderlib.contract import Refused, RefusedForNow
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Endpoint, Url

from ..transport.limit import ConcurrencyLimit, pop
from ..transport.resolver import resolve
from ..transport.rotation import Rotation
from .connection import Connection, Row

_SIZE = 4
_TLS_OPTIONS = {"ca": "sslrootcert", "cert": "sslcert", "key": "sslkey"}
_NOT_OPTIONS = {"replication", "client_encoding", "load_balance_hosts", "connect_timeout"}

# libpq gives no SQLSTATE for a failure to connect. Any that is not listed here counts as an outage.
_CURES = {
    "client certificate|certificate auth|alert .*(unknown ca|certificate)|private key": (
        "give a certificate that the server trusts with ?cert=&key=, and the key file mode 600"
    ),
    "certificate": "give the server's authority with ?ca=, and use a host name that its certificate lists",
    "password|authentication failed|SASL auth|no such user|role .* (does not exist|is not permitted)": (
        "check user:password@ in the URL, or the password file"
    ),
    "pg_hba": "allow this user, database and address in pg_hba.conf, or give ?ca= if it demands TLS",
    "database .* does not exist|no such database": "create it, or name another in the URL's path",
    "permission denied for database": "grant this user CONNECT on it",
    "does not support SSL|SSL required": "make the URL's TLS options agree with the server's",
    "invalid .*(value|option|argument)|unsupported startup|unrecognized configuration": "correct the URL's options",
}
_SHORTAGE = "oo many open files|annot allocate memory|out of memory"  # such as in reading a certificate


class Priority(Enum):
    ORDINARY = "waits for one of a few connections"
    URGENT = "never waits for a free connection"
    RESERVED = "is urgent, and keeps its connection for the next such call"


class Pool:
    """Raises ConfigError or Unavailable for trouble with a connection, and psycopg's error for a refused statement."""

    def __init__(self, url: Url, *own_options: str) -> None:
        known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} - _NOT_OPTIONS
        url.allow(*known, *own_options, tls=True)
        settings = {"fallback_application_name": "leaderlib", "sslpassword": "-"}  # never prompt on the terminal
        settings |= {_TLS_OPTIONS.get(k, k): v for k, v in url.options.items() if k in known or k in _TLS_OPTIONS}
        if url.options.keys() & _TLS_OPTIONS and settings.setdefault("sslmode", "verify-full") != "verify-full":
            raise ConfigError("?ca=&cert=&key= always verify the server: drop sslmode, or use libpq's sslrootcert")
        given = {"user": url.username, "password": url.password, "dbname": url.path[1:], "client_encoding": "UTF8"}
        settings |= {name: value for name, value in given.items() if value}
        settings["target_session_attrs"] = "any"  # so that we see a standby for ourselves, and can say so
        port, host = settings.pop("port", "5432"), settings.pop("host", None)
        if not port.isdecimal() or (host and url.host):
            raise ConfigError("give the host once, as host:port or as ?host=/folder/of/the/socket&port=5432")
        self._settings = settings
        self._rotation = Rotation("PostgreSQL", [Endpoint(host, int(port))] if host else url.endpoints(int(port)))
        self._has_met_primary = False
        self._open: set[Connection] = set()
        self._idle: list[Connection] = []
        self.forked()

    def run(self, script: str, deadline: float, priority: Priority, **parameters: object) -> list[list[Row]]:
        if priority is Priority.ORDINARY:
            return self._limit.run(deadline, self._run, script, deadline, parameters, False)
        return self._run(script, deadline, parameters, priority is Priority.RESERVED)

    def unreserve(self) -> None:
        while connection := pop(self._reserved):
            self._idle.append(connection)

    def run_on(self, connection: Connection, script: str, deadline: float, **parameters: object) -> list[list[Row]]:
        """Closes the connection on any failure, since it may be inside a transaction or a reply."""
        try:
            return connection.run(script, deadline, **parameters)
        except BaseException as error:
            self.discard(connection)
            if isinstance(error, errors.DiskFull):
                raise
            if isinstance(error, TimeoutError | psycopg.OperationalError | errors.ReadOnlySqlTransaction):
                self._drain(self._idle)  # they lead to the same server
                reason = error if isinstance(error, TimeoutError) else ConnectionError(_reason(error))
                failure = self._rotation.failure(connection.endpoint, reason)
                if isinstance(error, errors.ReadOnlySqlTransaction):
                    cure = "allow writes, or list the primary in the URL"
                    failure = RefusedForNow(f"PostgreSQL at {connection.endpoint} is read-only: {cure}")
                raise failure from error
            raise

    def connect(self, deadline: float) -> Connection:
        """A connection of the caller's own, to be given to `discard`."""
        standbys = []

        def dial(endpoint: Endpoint, deadline: float) -> Connection:
            connection = self._dial(endpoint, deadline)
            if connection.standby:
                connection.close()
                standbys.append(endpoint)
                raise ConnectionError("it is a standby")
            return connection

        try:
            connection = self._rotation.connect(dial, deadline)
        except Unavailable as error:
            # Once there has been a primary, or while a host is away, this may be a failover that is under way.
            if len(standbys) == len(self._rotation.endpoints) and not self._has_met_primary:
                hosts = ", ".join(map(str, standbys))
                raise Refused(f"PostgreSQL at {hosts} is a standby: list the primary in the URL") from error
            raise
        self._has_met_primary = True
        self._open.add(connection)
        return connection

    def discard(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.close()

    def disconnect(self) -> None:
        self.unreserve()
        idle, self._idle = self._idle, []
        self._drain(idle)

    def forked(self) -> None:
        while self._open:
            self._open.pop().forget()
        self._idle = []
        self._reserved: list[Connection] = []
        self._limit = ConcurrencyLimit(_SIZE, self._rotation.name)

    def _run(self, script: str, deadline: float, parameters: dict[str, object], reserve: bool) -> list[list[Row]]:
        idle = self._idle
        home = self._reserved if reserve else idle
        connection = self._take(home) or self._take(idle) or self.connect(deadline)
        rows = self.run_on(connection, script, deadline, **parameters)
        home.append(connection)
        if idle is not self._idle:  # disconnected meanwhile
            self._drain(home)
        return rows

    def _dial(self, endpoint: Endpoint, deadline: float) -> Connection:
        address = {"host": endpoint.host, "port": str(endpoint.port)}
        is_one_name = not re.search("^[/@]|,|:", endpoint.host)
        if is_one_name and "hostaddr" not in self._settings and "PGHOSTADDR" not in os.environ:
            # libpq would look it up with no deadline.
            addresses = [address[0] for *_, address in resolve(endpoint, deadline)]
            address |= {"host": ",".join(endpoint.host for _ in addresses), "hostaddr": ",".join(addresses)}
        try:
            return Connection(endpoint, make_conninfo("", **self._settings, **address), deadline)
        except psycopg.Error as error:
            reason = _reason(error)
            for symptom, cure in _CURES.items():
                if re.search(symptom, reason) and not re.search(_SHORTAGE, reason):
                    raise ConfigError(f"cannot log in to PostgreSQL at {endpoint} ({reason}): {cure}") from error
            raise ConnectionError(reason) from error

    def _take(self, idle: list[Connection]) -> Connection | None:
        while (connection := pop(idle)) and connection.hung_up:
            self.discard(connection)
        return connection

    def _drain(self, idle: list[Connection]) -> None:
        while connection := pop(idle):
            self.discard(connection)


def _reason(error: BaseException) -> str:
    """libpq reports each address, and each try with and without TLS, on a line of its own."""
    text = str(error).strip()
    tries = re.findall(r"^connection to server .*? failed: (?:FATAL: +|ERROR: +)?(.*)", text, re.MULTILINE)
    reasons = dict.fromkeys(tries or text.splitlines()[:1])
    return "; ".join(re.sub("^[A-Z](?=[a-z])", lambda letter: letter[0].lower(), reason) for reason in reasons)
