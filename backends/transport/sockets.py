"""Looking a host up and connecting to it, by a deadline. The standard library bounds only each single step."""

from __future__ import annotations

import _socket
import contextlib
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from leaderlib import hubs
from leaderlib.clock import now
from leaderlib.url import Endpoint

if TYPE_CHECKING:
    from ssl import SSLContext


def connect(
    endpoint: Endpoint,
    tls: SSLContext | None,
    deadline: float,
    server_name: str | None = None,
    adopt: Callable[[socket.socket], None] = lambda _: None,
    close: Callable[[socket.socket], None] = lambda sock: sock.close(),
) -> socket.socket:
    """Raises OSError. For a caller that may abort it, `adopt` is shown each socket before that is waited on."""
    addresses = list(resolve(endpoint, deadline))
    while True:
        share = (deadline - now()) / len(addresses)  # a silent address must leave time for the next
        family, kind, protocol, _, address = addresses.pop(0)
        sock = None
        try:
            adopt(sock := socket.socket(family, kind, protocol))
            sock.settimeout(max(share, 0.001))
            sock.connect(address)
            addresses.clear()
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls:
                name = server_name or endpoint.host
                adopt(sock := tls.wrap_socket(sock, server_hostname=name, do_handshake_on_connect=False))
                sock.settimeout(max(deadline - now(), 0.001))
                sock.do_handshake()
            return sock
        except BaseException as error:
            if sock:
                close(sock)
            if not addresses or not isinstance(error, OSError):
                raise


def shut_down(sock: socket.socket) -> None:
    """Make the thread that uses the socket fail at once. SSLSocket's own `shutdown` would fall back to plain text."""
    kind: Any = _socket.socket if isinstance(sock, _socket.socket) else socket.socket  # a green one may be a wrapper
    if hasattr(kind, "shutdown"):
        kind.shutdown(sock, socket.SHUT_RDWR)
    else:  # eventlet's plain socket
        sock.shutdown(socket.SHUT_RDWR)


def resolve(endpoint: Endpoint, deadline: float) -> Sequence[tuple[Any, ...]]:
    """What `socket.getaddrinfo` gives. Raises OSError."""
    host = endpoint.host.encode()  # text would load the IDNA codec
    with contextlib.suppress(socket.gaierror):
        return socket.getaddrinfo(host, endpoint.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    answers: queue.SimpleQueue[Sequence[tuple[Any, ...]] | OSError] = hubs.new_queue()

    def look_up() -> None:
        try:
            answers.put(socket.getaddrinfo(host, endpoint.port, type=socket.SOCK_STREAM))
        except OSError as error:
            answers.put(error)

    # The system's resolver takes no timeout.
    threading.Thread(target=look_up, name="leaderlib-resolve", daemon=True).start()
    try:
        answer = answers.get(timeout=max(0, deadline - now()))
    except queue.Empty:
        raise OSError("the host name was not resolved in time") from None
    if isinstance(answer, OSError):
        raise answer
    return answer
