"""Sockets on which every step ends by a deadline. The standard library bounds only each single call."""

from __future__ import annotations

import math
import select
import socket
import ssl
from _thread import RLock
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial

from leaderlib.clock import SlidingDeadline, note_progress, now, seconds_left
from leaderlib.url import Endpoint

from .polling import Poll, new_poll
from .resolver import resolve
from .syscalls import readable, send_and_recv
from .tls import RECORD, Tls

HELD_UP = 0.002
"""A thread that has been away for longer may have waited for the GIL, and looks for its reply before it waits again."""
_NEAR = 0.004  # less than the 5 ms after which Python takes the GIL from any thread
_LONGEST_ROUND_TRIP = 0.75
_MOST_LATE_READS = 64
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_timed_out_at: dict[object, float] = {}  # by address


def share(deadline: float, parts: int, most: float = math.inf) -> float:
    """The deadline for one of several servers, which leaves time for the next if this one is silent."""
    if not isinstance(deadline, SlidingDeadline):
        return now() + min(seconds_left(deadline) / parts, most)
    # Too small a share would fail every distant server. The next attempt goes on with those that this one leaves.
    timeout = min(max(deadline.timeout / parts, _LONGEST_ROUND_TRIP), seconds_left(deadline), most)
    return SlidingDeadline(now(), timeout, deadline.limit)


def connect(
    endpoint: Endpoint,
    tls: ssl.SSLContext | None,
    deadline: float,
    server_name: str | None = None,
    adopt: Callable[[socket.socket], None] = lambda _: None,
    close: Callable[[socket.socket], None] = lambda sock: sock.close(),
    mutex: AbstractContextManager[object] | None = None,
) -> NonBlockingSocket:
    """Raises OSError. For a caller that may abort it, `adopt` is shown each socket before that is waited on."""
    addresses = sorted(resolve(endpoint, deadline), key=lambda each: _timed_out_at.get(each[-1], 0))
    while True:
        timeout = seconds_left(share(deadline, len(addresses)) if addresses[1:] else deadline)
        family, kind, protocol, _, address = addresses.pop(0)
        sock = None
        try:
            adopt(sock := socket.socket(family, kind, protocol))
            sock.settimeout(max(timeout, 0.001))
            sock.connect(address)
            addresses.clear()
            note_progress(deadline)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connected = NonBlockingSocket(sock, mutex)
            if tls:
                connected.start_tls(Tls(tls, server_name or endpoint.host), deadline)
            return connected
        except BaseException as error:
            if sock:
                close(sock)
            if isinstance(error, TimeoutError):
                _timed_out_at[address] = now()
            if not addresses or not isinstance(error, OSError) or not seconds_left(deadline):
                raise


def wait_for(descriptor: int, events: int, deadline: float) -> None:
    """Raises TimeoutError, but never if the socket is ready: it is no fault of the server that this thread is late."""
    poll = new_poll()
    poll.register(max(descriptor, 0), events)
    _wait(poll, descriptor, events, deadline)
    note_progress(deadline)


def _wait(poll: Poll, descriptor: int, events: int, deadline: float | None) -> None:
    if descriptor < 0:
        raise ConnectionAbortedError("the connection was closed")
    ready = poll.poll(None if deadline is None else seconds_left(deadline) * 1000)
    if not ready and not (events & select.POLLIN and readable([descriptor])):  # it came while we waited for the GIL
        raise TimeoutError


def quick_replies(descriptors: Collection[int], sent_at: float, deadline: float | None) -> list[int]:
    """For a renewal, those on which a nearby server replies so soon that it is not worth releasing the GIL."""
    if type(deadline) is SlidingDeadline and deadline.renewal and descriptors:
        return readable(descriptors, max(sent_at + _NEAR - now(), 0))
    return []


class NonBlockingSocket:
    """Sends and receives with as few waits for the GIL as can be. Every failure is an OSError.

    With a `mutex`, one thread may send while another receives, which OpenSSL alone would not survive.
    """

    def __init__(self, sock: socket.socket, mutex: AbstractContextManager[object] | None = None) -> None:
        sock.setblocking(False)
        self.socket = sock
        # If it has TLS of its own, a read of this size leaves nothing in OpenSSL's buffer, where poll would not see it.
        self._for_renewals = send_and_recv(sock, RECORD)
        # These are cheaper, but a renewal that shares the socket must not queue behind one that has lost the GIL.
        self._ordinary = self._for_renewals if mutex else (sock.send, partial(sock.recv, RECORD))
        self._send, self._recv = self._for_renewals
        self._mutex = mutex or RLock()
        self._readable = new_poll()
        self._readable.register(sock.fileno(), select.POLLIN)
        self._tls: Tls | None = None
        self._sent_at = 0.0
        self._late_reads = 0

    def start_tls(self, tls: Tls, deadline: float) -> None:
        self.send(tls.shake_hands(None), deadline)
        while not tls.established:
            answer = tls.shake_hands(self.receive(deadline))
            try:
                self.send(answer, deadline)
            except ConnectionError:  # the server has hung up, and reading tells why
                continue
        self._tls = tls

    def send(self, data: bytes, deadline: float) -> None:
        self._sent_at, self._late_reads = now(), 0
        is_renewal = type(deadline) is SlidingDeadline and deadline.renewal
        self._send, self._recv = self._for_renewals if is_renewal else self._ordinary
        if self._tls:
            with self._mutex:
                data = self._tls.encrypt(data)
        while data:
            try:
                with self._mutex:
                    data = data[self._send(data) :]
            except _WOULD_BLOCK:
                wait_for(self.socket.fileno(), select.POLLOUT, deadline)
        note_progress(deadline)

    def read(self) -> bytes | None:
        """What has arrived, without waiting: None if nothing has, and b"" if the server has closed the connection."""
        try:
            with self._mutex:
                if not (tls := self._tls):
                    return self._recv()
                if tls.ended or not (received := self._recv()):
                    return b""
                return tls.decrypt(received) or (b"" if tls.ended else None)
        except _WOULD_BLOCK:
            return None

    def receive(self, deadline: float | None) -> bytes:
        """Like `read`, but waits. What has already arrived is returned even after the deadline."""
        data = self.read() if now() > self._sent_at + HELD_UP else None
        is_renewal = type(deadline) is SlidingDeadline and deadline.renewal
        while data is None:
            descriptor = self.socket.fileno()
            if not (is_renewal and quick_replies([descriptor], self._sent_at, deadline)):
                _wait(self._readable, descriptor, select.POLLIN, deadline)
            data = self.read()
        if deadline is not None:
            note_progress(deadline)
            if now() > deadline and not seconds_left(deadline):
                self._late_reads += 1
                if self._late_reads > _MOST_LATE_READS:  # a server that never stops talking
                    raise TimeoutError
        return data
