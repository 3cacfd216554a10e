"""One HTTP/1.1 connection, on which every step ends by a deadline. httptools does the parsing."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import httptools

from leaderlib.clock import note_progress, now, seconds_left
from leaderlib.url import Endpoint

from .sockets import connect
from .syscalls import readable

if TYPE_CHECKING:
    from ssl import SSLContext

Request = tuple[str, str, str, str]
"""The method, path, headers and body. All of it is ASCII, and each header ends in CRLF."""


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
        self._incoming = _Incoming(endpoint)
        self._unanswered = 0
        self._closing = threading.Lock()  # keeps `abort` off a descriptor that `close` has given back

    def open(self, tls: SSLContext | None, server_name: str | None, deadline: float) -> None:
        self._io = connect(self.endpoint, tls, deadline, server_name, self._adopt, lambda _: self.close())

    @property
    def hung_up(self) -> bool:
        """An idle connection has something to read only when the server has closed it."""
        return bool(readable([self._socket.fileno()]))

    @property
    def keeps_alive(self) -> bool:
        """False once the server has said that it will answer no more."""
        return self._incoming.keep_alive or bool(self._incoming.replies)

    def send(self, requests: Sequence[Request], deadline: float) -> None:
        """In one write. The server handles them one after another."""
        self.reusable, self._unanswered = False, len(requests)
        text = ""
        for method, path, headers, body in requests:
            text += f"{method} {path} HTTP/1.1\r\nHost: {self.endpoint}\r\nContent-Length: {len(body)}\r\n"
            text += f"{headers}\r\n{body}"
        self._check_wanted()
        note_progress(deadline)
        if not seconds_left(deadline):
            raise TimeoutError
        try:
            self._io.send(text.encode("ascii"), deadline)
        except TimeoutError:
            raise
        except OSError:
            pass  # the server hung up, and reading tells why: a TLS alert, say

    def status(self, deadline: float) -> int:
        incoming = self._incoming
        while not incoming.status and not incoming.replies:
            self._receive(deadline)
        return incoming.replies[0].status if incoming.replies else incoming.status

    def reply(self, deadline: float) -> Reply:
        """The next one."""
        incoming = self._incoming
        while not incoming.replies:
            self._receive(deadline)
        reply = incoming.replies.popleft()
        self._unanswered -= 1
        in_step = not (self._unanswered or incoming.replies or incoming.status)
        self.reusable, self.last_used = in_step and incoming.keep_alive, now()
        return reply

    def lines(self, patience: float) -> Iterator[bytes]:
        """The body's lines as they come, until it ends or has been silent for `patience` seconds."""
        incoming, rest = self._incoming, b""
        while True:
            parts = [incoming.replies[0].body] if incoming.replies else incoming.body
            *lines, rest = b"".join([rest, *parts]).split(b"\n")
            incoming.body.clear()
            yield from lines
            if incoming.replies:
                return
            try:
                self._receive(now() + patience)
            except TimeoutError:
                return

    def abort(self) -> None:
        """Make the thread that uses the connection fail at once."""
        self.aborted = True
        with self._closing, contextlib.suppress(OSError, AttributeError):
            self._socket.shutdown(socket.SHUT_RDWR)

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
        self._check_wanted()

    def _check_wanted(self) -> None:
        if self.aborted:
            raise ConnectionAbortedError("the connection was given up")

    def _receive(self, deadline: float) -> None:
        self._check_wanted()
        if not (data := self._io.receive(deadline)):
            raise ConnectionResetError("the server closed the connection")
        try:
            self._incoming.parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None  # Ctrl-C, which landed in one of our callbacks
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise OSError("the reply is not HTTP") from error


class _Incoming:
    """The parser's callbacks."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.replies: deque[Reply] = deque()
        self.keep_alive = True
        self.status = 0
        """That of the reply whose body is arriving."""
        self.body: list[bytes] = []
        self._headers: dict[bytes, bytes] = {}
        self._endpoint = endpoint
        self.on_body = self.body.append
        self.parser = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status, self.keep_alive = self.parser.get_status_code(), self.parser.should_keep_alive()

    def on_message_complete(self) -> None:
        if self.status >= 200:  # any other is followed by the real reply
            self.replies.append(Reply(self._endpoint, self.status, self._headers, b"".join(self.body)))
        self.status, self._headers = 0, {}
        self.body.clear()
