"""System calls that return at once, made without releasing the GIL.

Python releases it around every one. Beside a thread that keeps it for a second at a time, or a hundred that each want
their 5 ms, getting it back takes that long, and a lease has time for about three such waits in a renewal. With these,
a round trip waits at most once. Where the C library cannot be called, the standard library stands in.
"""

from __future__ import annotations

import math
import os
import select
import socket
import struct
import sys
from collections.abc import Callable, Collection
from typing import Any

from .polling import new_poll

try:
    import ctypes
except ImportError:  # Python can be built without it
    ctypes = None  # type: ignore[assignment]

_POLLFD = struct.Struct("ihh")
_START_OF_STAT = struct.Struct("QQ")


def c_function(library: str | None, name: str, result: str, *arguments: str) -> Callable[..., int] | None:
    """A function that keeps the GIL, if it can be found. The types are named as in ctypes, less the `c_`."""
    try:
        function = ctypes.PyDLL(library, use_errno=True)[name]
    except (OSError, AttributeError):
        return None
    function.restype, *types = (getattr(ctypes, f"c_{each}") for each in (result, *arguments))
    function.argtypes = types
    return function


_send = c_function(None, "send", "ssize_t", "int", "char_p", "size_t", "int")
_recv = c_function(None, "recv", "ssize_t", "int", "char_p", "size_t", "int")
_poll = c_function(None, "poll", "int", "char_p", "ulong", "int")
_readlink = c_function(None, "readlink", "ssize_t", "char_p", "char_p", "size_t")
# Only there is it known how `struct stat` begins.
_stat = c_function(None, "stat", "int", "char_p", "char_p") if sys.platform == "linux" and sys.maxsize > 2**32 else None


def send_and_recv(sock: socket.socket, size: int) -> tuple[Callable[[bytes], int], Callable[[], bytes]]:
    """Those of a non-blocking socket. They release the GIL only if it has TLS, or any other layer of its own."""
    if not _send or not _recv or type(sock) is not socket.socket:
        return sock.send, lambda: sock.recv(size)
    c_send, c_recv, flags, buffer = _send, _recv, int(socket.MSG_DONTWAIT), ctypes.create_string_buffer(size)

    def send(data: bytes) -> int:
        if (count := c_send(sock.fileno(), data, len(data), flags)) < 0:
            raise _last_error()
        return count

    def recv() -> Any:
        if (count := c_recv(sock.fileno(), buffer, size, flags)) < 0:
            raise _last_error()
        return buffer[:count]

    return send, recv


def readable(descriptors: Collection[int], seconds: float = 0) -> list[int]:
    """Those that have something to read within the time, which must be short: no other thread runs meanwhile."""
    if not _poll:
        poll = new_poll()
        for descriptor in descriptors:
            poll.register(descriptor, select.POLLIN)
        return [descriptor for descriptor, _ in poll.poll(0)]
    table = b"".join([_POLLFD.pack(descriptor, select.POLLIN, 0) for descriptor in descriptors])
    results = ctypes.create_string_buffer(table, len(table))
    if _poll(results, len(descriptors), math.ceil(seconds * 1000)) <= 0:
        return []
    return [descriptor for descriptor, _, events in _POLLFD.iter_unpack(results.raw) if events]


def is_link(path: str) -> bool:
    if not _readlink:
        return os.path.islink(path)
    return _readlink(os.fsencode(path), ctypes.create_string_buffer(1), 1) >= 0


def file_id(file: str | int) -> tuple[int, int] | None:
    """The device and the inode, or None if there is no such file. For a local disk, which does not make us wait."""
    if _stat and isinstance(file, str):
        status = ctypes.create_string_buffer(512)
        return None if _stat(os.fsencode(file), status) else _START_OF_STAT.unpack_from(status)
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _last_error() -> OSError:
    return OSError(number := ctypes.get_errno(), os.strerror(number))
