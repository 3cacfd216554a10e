"""One connection of one ZooKeeper session, which carries kazoo's requests.

`KazooClient` is not used, as it has a will of its own: its pings keep an abandoned session alive, it replaces an
expired session silently, it stays with a silent server for 2/3 of the TTL, and it logs the session's password.
"""

from __future__ import annotations

import queue
import select
import ssl
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

from kazoo.protocol import serialization as wire

from leaderlib import hubs
from leaderlib.clock import now
from leaderlib.contract import SessionGone
from leaderlib.url import Endpoint

from ..transport.polling import new_poll
from ..transport.sockets import connect, shut_down
from .requests import error_for

_REQUEST_HEADER = struct.Struct("!iii")
_EVENT_XID, _LOGIN_XID = -1, -4
_LONGEST_FRAME = 2**28  # the first bytes of any text stand for more
_UNREADABLE = (struct.error, ValueError, IndexError)
_FOREIGN = "the answer is not ZooKeeper's"


class Connection:
    """Any number of threads may `call` at once. Raises OSError once it is broken, and never reconnects."""

    def __init__(
        self,
        endpoint: Endpoint,
        tls: ssl.SSLContext | None,
        hello: wire.Connect,
        deadline: float,
        notify: Callable[[str | None], None],
        *,
        closing: bool = False,
    ) -> None:
        """Open or resume a session. `notify` gets the path of each watch event, and None when the connection ends.

        Raises SessionGone if the session has ended, which `closing` sees to. A new session that is `closing` only
        shows what the server would grant.
        """
        self.endpoint = endpoint
        self.broken = False
        self._notify = notify
        self._xid = 0
        self._waiting: dict[int, queue.SimpleQueue[bytes | None]] = {}
        self._sending = threading.Lock()
        self._tls = threading.Lock() if tls else nullcontext()  # OpenSSL cannot read and write at once
        self._socket = connect(endpoint, tls, deadline)
        try:
            self._socket.setblocking(False)
            # Resuming a session extends it. If the close waited for a reply, then while only replies are lost
            # each attempt to end the session would keep it alive.
            close_request = _REQUEST_HEADER.pack(8, 1, wire.Close.type) if closing else b""
            self._send(wire.write_buffer(bytes(hello.serialize())) + close_request, deadline)
            self._reply_by: float | None = deadline
            frames = self._frames()
            try:
                self.granted, _ = wire.Connect.deserialize(next(frames), 0)
                if self.granted.protocol_version or (self.granted.time_out <= 0 and not hello.session_id):
                    raise ConnectionError(_FOREIGN)
                if self.granted.time_out <= 0:
                    raise SessionGone
                if closing and hello.session_id:
                    _, _, code = wire.reply_header_struct.unpack_from(next(frames))
                    raise ConnectionError(type(error_for(code)).__name__) if code else SessionGone
            except _UNREADABLE:
                raise ConnectionError(_FOREIGN) from None
            if closing:
                self.broken = True
                self._socket.close()
                return
            self._reply_by = None
            receive = hubs.across_patch(lambda: self._receive(frames))
            threading.Thread(target=receive, name="leaderlib-zookeeper", daemon=True).start()
        except BaseException:
            self._socket.close()
            raise

    def call(self, deadline: float, *requests: Any) -> list[Any]:
        """Send the requests together. Each result is kazoo's value for the reply, or its error, not raised."""
        replies: queue.SimpleQueue[bytes | None] = hubs.new_queue()
        bodies = [(request.type, request.serialize()) for request in requests]
        with self._sending:
            packet = bytearray()
            for kind, body in bodies:
                self._xid = self._xid % (2**31 - 1) + 1
                xid = _LOGIN_XID if kind == wire.Auth.type else self._xid
                self._waiting[xid] = replies
                packet += _REQUEST_HEADER.pack(len(body) + 8, xid, kind) + body
            try:
                if self.broken:
                    raise ConnectionError("the connection was closed")
                self._send(packet, deadline)
            except BaseException:  # Ctrl-C too: half a request would garble the next
                self.close()
                raise
        results = []
        for request in requests:  # ZooKeeper answers a session's requests in order
            try:
                reply = replies.get(timeout=max(deadline - now(), 0))
            except queue.Empty:
                raise TimeoutError from None
            if reply is None:
                raise ConnectionError("the connection was closed")
            parse = getattr(request, "deserialize", None)
            try:
                _, _, code = wire.reply_header_struct.unpack_from(reply)
                results.append(error_for(code) if code else parse and parse(reply, wire.reply_header_struct.size))
            except _UNREADABLE:
                raise ConnectionError(_FOREIGN) from None
        return results

    def close(self) -> None:
        """Fail the calls that are under way, and let the receiving thread end. The session stays."""
        self.broken = True
        with suppress(OSError):
            shut_down(self._socket)

    def forget(self) -> None:
        """In a forked child: drop this process's copy of the socket, and send nothing."""
        self._socket.close()

    def _send(self, packet: bytes | bytearray, deadline: float) -> None:
        rest = memoryview(packet)
        while rest:
            try:
                with self._tls:
                    rest = rest[self._socket.send(rest) :]
            except (BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError):
                self._await(select.POLLOUT, deadline)

    def _await(self, event: int, deadline: float | None) -> None:
        poll = new_poll()
        poll.register(self._socket.fileno(), event)
        if not poll.poll(None if deadline is None else max(deadline - now(), 0) * 1000):
            raise TimeoutError

    def _frames(self) -> Iterator[bytes]:
        buffer = bytearray()
        while True:
            self._await(select.POLLIN, self._reply_by)
            try:
                with self._tls:
                    chunk = self._socket.recv(65536)  # more than a TLS record, so that none lingers unseen by poll
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                continue
            if not chunk:
                raise ConnectionError("the server closed the connection: it may lack a quorum, or expect TLS")
            buffer += chunk
            while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
                yield bytes(buffer[4:end])
                del buffer[:end]
            if end > _LONGEST_FRAME:
                raise ConnectionError(_FOREIGN)

    def _receive(self, frames: Iterator[bytes]) -> None:
        try:
            with suppress(OSError, *_UNREADABLE):
                for frame in frames:
                    (xid,) = wire.int_struct.unpack_from(frame)
                    if xid == _EVENT_XID:
                        self._notify(wire.Watch.deserialize(frame, wire.reply_header_struct.size)[0].path)
                    elif replies := self._waiting.pop(xid, None):
                        replies.put(frame)
        finally:
            self.close()
            with self._sending:
                self._socket.close()
                for replies in self._waiting.values():
                    replies.put(None)
            self._notify(None)
