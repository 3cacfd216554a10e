"""One connection of one ZooKeeper session, which carries kazoo's requests.

`KazooClient` is not used, as it has a will of its own: its pings keep an abandoned session alive, it replaces an
expired session silently, it stays with a silent server for 2/3 of the TTL, and it logs the session's password.
"""

from __future__ import annotations

import queue
import socket
import ssl
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from kazoo.protocol import serialization as wire

from leaderlib import hubs
from leaderlib.clock import note_progress, seconds_left
from leaderlib.contract import SessionGone
from leaderlib.url import Endpoint

from ..transport.sockets import connect
from ..transport.syscalls import readable
from .requests import error_for

_REQUEST_HEADER = struct.Struct("!iii")
_EVENT_XID, _LOGIN_XID = -1, -4
_LONGEST_FRAME = 2**28  # the first bytes of any text stand for more
_UNREADABLE = (struct.error, ValueError, IndexError)
_FOREIGN = "the answer is not ZooKeeper's"
_CLOSED = "the connection was closed"
_READ_FOR_ALL = b""
"""Given to a caller in place of a reply, when the one that was reading has had its own."""

_Replies: TypeAlias = "queue.SimpleQueue[bytes | None]"


class Connection:
    """Any number of threads may `call` at once. Raises OSError once it is broken, and never reconnects.

    One of the callers reads for all, so a lone one needs no other thread, and waits for the GIL only once.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        tls: ssl.SSLContext | None,
        hello: wire.Connect,
        deadline: float,
        notify: Callable[[str | None], None] | None,
        *,
        closing: bool = False,
    ) -> None:
        """Open or resume a session. A thread gives `notify` the path of each watch event, and None at the end.

        Raises SessionGone if the session has ended, which `closing` sees to. A new session that is `closing` only
        shows what the server would grant.
        """
        self.endpoint = endpoint
        self.broken = False
        self._notify = notify
        self._xid = 0
        self._waiting: dict[int, _Replies] = {}
        self._buffer = bytearray()
        self._sending, self._reading = threading.Lock(), threading.Lock()
        self._in_use = threading.Lock()  # for each single call on the socket
        self._io = connect(endpoint, tls, deadline, mutex=self._in_use)
        self._socket = self._io.socket
        try:
            self._greet(hello, closing, deadline)
            if closing:
                self.close()
            elif notify:
                listen = hubs.across_patch(lambda: self._listen(notify))
                threading.Thread(target=listen, name="leaderlib-zookeeper", daemon=True).start()
        except BaseException:
            self.close()
            raise

    def _greet(self, hello: wire.Connect, closing: bool, deadline: float) -> None:
        # Resuming a session extends it. If the close waited for a reply, then while only replies are lost
        # each attempt to end the session would keep it alive.
        close_request = _REQUEST_HEADER.pack(8, 1, wire.Close.type) if closing else b""
        self._io.send(wire.write_buffer(bytes(hello.serialize())) + close_request, deadline)
        try:
            self.granted, _ = wire.Connect.deserialize(self._frame(deadline), 0)
            if self.granted.protocol_version or (self.granted.time_out <= 0 and not hello.session_id):
                raise ConnectionError(_FOREIGN)
            if self.granted.time_out <= 0:
                raise SessionGone
            if closing and hello.session_id:
                _, _, code = wire.reply_header_struct.unpack_from(self._frame(deadline))
                raise ConnectionError(type(error_for(code)).__name__) if code else SessionGone
        except _UNREADABLE:
            raise ConnectionError(_FOREIGN) from None

    @property
    def usable(self) -> bool:
        """With no thread to listen, an idle connection has something to read only when the server has closed it."""
        if not self._notify and not self._waiting:
            with self._sending:
                hung_up = not self.broken and not self._waiting and readable([self._socket.fileno()])
            if hung_up:
                self.close()
        return not self.broken

    def call(self, deadline: float, *requests: Any) -> list[Any]:
        """Send the requests together. Each result is kazoo's value for the reply, or its error, not raised."""
        replies: _Replies = hubs.new_queue()
        bodies = [(request.type, request.serialize()) for request in requests]
        try:
            with self._sending:
                packet = bytearray()
                for kind, body in bodies:
                    self._xid = self._xid % (2**31 - 1) + 1
                    xid = _LOGIN_XID if kind == wire.Auth.type else self._xid
                    self._waiting[xid] = replies
                    packet += _REQUEST_HEADER.pack(len(body) + 8, xid, kind) + body
                if self.broken:
                    raise ConnectionError(_CLOSED)
                self._io.send(bytes(packet), deadline)
            # ZooKeeper answers a session's requests in order.
            return [_result(request, self._reply(replies, deadline)) for request in requests]
        except BaseException as error:  # Ctrl-C too: half a request or a reply would garble the next
            self.close()
            if isinstance(error, _UNREADABLE) and not isinstance(error, OSError):
                raise ConnectionError(_FOREIGN) from None
            raise
        finally:
            if self.broken:  # whoever closed it may have left the socket to this reader
                self.close()

    def close(self) -> None:
        """Fail the calls that are under way, and let any listening thread end. The session stays."""
        self.broken = True
        with self._in_use, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for replies in list(self._waiting.values()):
            replies.put(None)
        if self._reading.acquire(blocking=False):  # for good. A reader would go on polling a descriptor that is reused
            with self._in_use, suppress(OSError):
                self._socket.close()

    def forget(self) -> None:
        """In a forked child: drop this process's copy of the socket, and send nothing."""
        self._socket.close()

    def _reply(self, replies: _Replies, deadline: float) -> bytes:
        while True:
            if replies.empty() and not self._notify and self._reading.acquire(blocking=False):
                try:
                    while replies.empty():
                        self._dispatch(self._frame(deadline))
                finally:
                    self._reading.release()
                for successor in list(self._waiting.values())[:1]:
                    successor.put(_READ_FOR_ALL)
            try:
                reply = replies.get(timeout=seconds_left(deadline))
            except queue.Empty:
                raise TimeoutError from None
            if reply is None:
                raise ConnectionError(_CLOSED)
            if reply != _READ_FOR_ALL:
                note_progress(deadline)
                return reply

    def _listen(self, notify: Callable[[str | None], None]) -> None:
        try:
            if self._reading.acquire(blocking=False):
                try:
                    with suppress(OSError, MemoryError, *_UNREADABLE):
                        while True:
                            self._dispatch(self._frame(None))
                finally:
                    self._reading.release()
        finally:
            self.close()
            notify(None)

    def _dispatch(self, frame: bytes) -> None:
        (xid,) = wire.int_struct.unpack_from(frame)
        if xid == _EVENT_XID and self._notify:
            self._notify(wire.Watch.deserialize(frame, wire.reply_header_struct.size)[0].path)
        elif replies := self._waiting.pop(xid, None):
            replies.put(frame)

    def _frame(self, deadline: float | None) -> bytes:
        buffer = self._buffer
        while len(buffer) < (end := 4 + int.from_bytes(buffer[:4])):
            if end > _LONGEST_FRAME:
                raise ConnectionError(_FOREIGN)
            if not (chunk := self._io.receive(deadline)):
                raise ConnectionError("the server closed the connection: it may lack a quorum, or expect TLS")
            buffer += chunk
        frame = bytes(buffer[4:end])
        del buffer[:end]
        return frame


def _result(request: Any, reply: bytes) -> Any:
    parse = getattr(request, "deserialize", None)
    _, _, code = wire.reply_header_struct.unpack_from(reply)
    return error_for(code) if code else parse and parse(reply, wire.reply_header_struct.size)
