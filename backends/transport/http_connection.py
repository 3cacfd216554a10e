"""One HTTP/1.1 connection, on which every step ends by a deadline. httptools does the parsing."""

from __future__ import annotations

import contextlib
import json
import select
import socket
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import httptools

from leaderlib.clock import now
from leaderlib.url import Endpoint

from .polling import new_poll
from .sockets import connect, shut_down

if TYPE_CHECKING:
    from ssl import SSLContext


class Reply(NamedTuple):
    endpoint: Endpoint
    status: int
    headers: dict[bytes, bytes]
    body: bytes

    @property
    def text(self) -> str:
        """The start of the body on one line, for an error message."""
        return " ".join(self.body[:400].decode(errors="replace").split())

    def json(self) -> Any:
        """The parsed body, or None if it is not JSON."""
        try:
            return json.loads(self.body)
        except ValueError:
            return None


def parse_object(text: bytes) -> dict[str, Any]:
    """Empty for anything but a JSON object."""
    try:
        parsed = json.loads(text)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


class Connection:
    """Used by one thread at a time, except for `abort`. Every failure is an OSError."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.reusable = False
        self.aborted = False
        self.last_used = 0.0
        self._socket: socket.socket
        self._closing = threading.Lock()  # keeps `abort` off a descriptor that `close` has given back

    def open(self, tls: SSLContext | None, server_name: str | None, deadline: float) -> None:
        connect(self.endpoint, tls, deadline, server_name, self._adopt, lambda _: self.close())

    @property
    def hung_up(self) -> bool:
        """An idle connection has something to read only when the server has closed it."""
        poll = new_poll()
        poll.register(self._socket.fileno(), select.POLLIN)
        return bool(poll.poll(0))

    def send(self, method: str, path: str, headers: str, body: str, deadline: float) -> None:
        """All of it is ASCII, and each of the `headers` ends in CRLF."""
        self.reusable = False
        self._incoming = _Incoming()
        self._parser = httptools.HttpResponseParser(self._incoming)
        head = f"{method} {path} HTTP/1.1\r\nHost: {self.endpoint}\r\nContent-Length: {len(body)}\r\n{headers}"
        self._limit(deadline)
        try:
            self._socket.sendall(f"{head}\r\n{body}".encode("ascii"))
        except TimeoutError:
            raise
        except OSError:
            pass  # the server hung up, and reading tells why: a TLS alert, say

    def status(self, deadline: float) -> int:
        while not self._incoming.begun:
            self._receive(deadline)
        return self._parser.get_status_code()

    def reply(self, deadline: float) -> Reply:
        incoming = self._incoming
        while not incoming.complete:
            self._receive(deadline)
        self.reusable, self.last_used = True, now()
        return Reply(self.endpoint, self._parser.get_status_code(), incoming.headers, b"".join(incoming.body))

    def lines(self, patience: float) -> Iterator[bytes]:
        """The body's lines as they come, until it ends or has been silent for `patience` seconds."""
        incoming, rest = self._incoming, b""
        while True:
            *lines, rest = b"".join([rest, *incoming.body]).split(b"\n")
            incoming.body.clear()
            yield from lines
            if incoming.complete:
                return
            try:
                self._receive(now() + patience)
            except TimeoutError:
                return

    def abort(self) -> None:
        """Make the thread that uses the connection fail at once."""
        self.aborted = True
        with self._closing, contextlib.suppress(OSError, AttributeError):
            shut_down(self._socket)

    def close(self) -> None:
        with self._closing:
            self.abandon()

    def abandon(self) -> None:
        """Close this process's descriptor, which sends nothing while another process has a copy."""
        self.reusable = False
        with contextlib.suppress(OSError, AttributeError):
            self._socket.close()

    def _adopt(self, sock: socket.socket) -> None:
        self._socket = sock
        if self.aborted:
            raise ConnectionAbortedError("the connection was given up")

    def _limit(self, deadline: float) -> None:
        if self.aborted:
            raise ConnectionAbortedError("the connection was given up")
        if (left := deadline - now()) <= 0:
            raise TimeoutError
        self._socket.settimeout(left)

    def _receive(self, deadline: float) -> None:
        self._limit(deadline)
        if not (data := self._socket.recv(65536)):
            raise ConnectionResetError("the server closed the connection")
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None  # Ctrl-C, which landed in one of our callbacks
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise OSError("the reply is not HTTP") from error


class _Incoming:
    """The parser's callbacks."""

    def __init__(self) -> None:
        self.begun = self.complete = False
        self.headers: dict[bytes, bytes] = {}
        self.body: list[bytes] = []
        self.on_body = self.body.append

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.begun = True

    def on_message_complete(self) -> None:
        self.complete = True
