"""Keeping SQLite's file locks true.

SQLite takes POSIX locks, and keeps one record of them for each file in the process's memory. The two can part: a
forked child inherits the record without the locks, and closing any descriptor of a file drops the locks but not the
record. Another process then believes that it is the last user, and deletes the write-ahead log from under this one.

Linux also has locks that belong to an open file description (OFD), which neither event drops. We *pin* a file by
repeating SQLite's long-lived locks as those. We do so on SQLite's own descriptors, since we could never close ours.
"""

from __future__ import annotations

import fcntl
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from leaderlib.errors import ConfigError

from ..transport.syscalls import file_id, is_link

FileId = tuple[int, int]

CAN_PIN = sys.platform == "linux"
_FLOCK = struct.Struct("hhqqi0q")
_IN_USE = 0x40000002, 511  # the bytes of the database that every connection has a read lock on, and `_PINNED`
_PINNED = 0x40000200, 1
_INDEX_IN_USE = 128, 1  # the like in the -shm file


class Files(NamedTuple):
    """The database, its log and the log's index, as found under their names."""

    database: FileId | None
    wal: FileId | None
    shm: FileId | None

    @classmethod
    def at(cls, path: str) -> Files:
        path = os.path.realpath(path) if is_link(path) else path
        return cls(file_id(path), file_id(f"{path}-wal"), file_id(f"{path}-shm"))


def pin(path: str, files: Files) -> None:
    """Call this once a connection has read from the file."""
    if not CAN_PIN:
        return
    descriptors = _descriptors()
    if files.shm not in descriptors.values():
        raise ConfigError(
            f"this process has a connection to {path} whose write-ahead log has been deleted, and SQLite shares that "
            "with every new one: close the application's own connections to the file, always before it forks"
        )
    for descriptor, file in descriptors.items():
        if file in (files.database, files.shm):
            with suppress(OSError):  # another thread's, and closed by now or not readable
                _lock(descriptor, fcntl.F_RDLCK, *(_IN_USE if file == files.database else _INDEX_IN_USE))


def unpin(files: Files) -> None:
    """Call this before closing the last connection, or SQLite could not merge the log into the file."""
    for descriptor, file in _descriptors().items() if CAN_PIN else ():
        if file == files.database:
            with suppress(OSError):
                _lock(descriptor, fcntl.F_UNLCK, *_IN_USE)


def check_log(path: str) -> None:
    """Call this before a connection's first read. It would start a second log if the one in use has no name here."""
    files = Files.at(path)
    if not CAN_PIN or (files.wal and files.shm):
        return
    descriptors = [descriptor for descriptor, file in _descriptors().items() if file == files.database]
    if any(map(_is_pinned, descriptors)):
        raise BlockingIOError(
            "another process uses it with -wal and -shm files that are not in this folder: if they were deleted, "
            "this passes when that process next uses the file, or ends"
        )


def has_log_open(path: str) -> bool:
    """Whether this process has the file's log open, or a deleted one of that name."""
    links = []
    for descriptor in _descriptors():
        with suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return any(link.startswith(f"{path}-shm") for link in links)


@contextmanager
def as_another_user(path: str) -> Iterator[None]:
    """Make SQLite see another user of the file. Only for a child, which has no POSIX locks to drop."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _lock(descriptor, fcntl.F_RDLCK, _IN_USE[0], 1)
        yield
    finally:
        os.close(descriptor)


def _descriptors() -> dict[int, FileId]:
    return {number: file for number in map(int, os.listdir("/proc/self/fd")) if (file := file_id(number))}


def _is_pinned(descriptor: int) -> bool:
    try:
        answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, *_PINNED, 0))
    except OSError:  # another thread's, and closed by now
        return False
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def _lock(descriptor: int, kind: int, start: int, length: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
