"""The connections that a child inherits when it is forked without Python's hooks, as by uWSGI.

New connections would share their record of locks that only the parent has, so they must be closed first. But the last
user to close a file merges and deletes its log, and by now theirs may be an old one.
"""

from __future__ import annotations

import gc
import sqlite3
import threading
from contextlib import suppress
from typing import NamedTuple

from leaderlib.errors import ConfigError

from ..transport.syscalls import file_id
from . import file_locks
from .file_locks import FileId

_PY_TP_CLEAR = 51  # in Python's stable ABI


class _Inherited(NamedTuple):
    database: sqlite3.Connection | None
    """None if it was half opened or half closed, and so must not be touched."""
    file: FileId | None
    busy: bool


_inherited: list[_Inherited] = []
_closing: set[FileId | None] = set()


def keep(database: sqlite3.Connection, file: FileId | None, *, busy: bool, whole: bool) -> None:
    """Keep Python from closing a parent's connection, even at exit. `busy` says that a thread was using it."""
    import ctypes  # not every build of Python has it

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(database))
    _inherited.append(_Inherited(database if whole else None, file, busy))


def close(path: str) -> None:
    """Close those to this file. Raises ConfigError if that cannot be done, and BlockingIOError if not just now."""
    file = file_id(path)
    if not (parents := [parent for parent in _inherited if parent.file == file]):
        return
    if file_locks.CAN_PIN and all(parent.database for parent in parents):
        if not any(parent.busy for parent in parents):
            _close(path, parents)
        elif file not in _closing:
            # If the parent's thread was inside SQLite, and not just waiting for the GIL, its mutex is held for ever.
            _closing.add(file)
            closer = threading.Thread(target=_try_to_close, args=(path, parents), name="leaderlib-fork", daemon=True)
            closer.start()
            closer.join(1)
        if not any(parent.file == file for parent in _inherited):
            return
    raise ConfigError(
        f"this process was forked while its parent was using the SQLite file {path}: restart it, and either "
        "use leaderlib only after the fork (uWSGI: --lazy-apps) or let the host run Python's fork hooks"
    )


def _close(path: str, parents: list[_Inherited]) -> None:
    with file_locks.as_another_user(path):
        for parent in parents:
            if parent.database:
                if parent.busy:
                    _abandon_statements(parent.database)
                parent.database.close()
    # Only a closed log proves that SQLite has forgotten the locks of an unfinished statement.
    if not (any(parent.busy for parent in parents) and file_locks.has_log_open(path)):
        for parent in parents:
            _inherited.remove(parent)


def _try_to_close(path: str, parents: list[_Inherited]) -> None:
    with suppress(OSError):
        _close(path, parents)
    _closing.remove(parents[0].file)


def _abandon_statements(database: sqlite3.Connection) -> None:
    """A cursor in mid-call refuses `close`, and its thread is gone. So clear it, as the garbage collector would."""
    import ctypes

    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    clear = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(get_slot(sqlite3.Cursor, _PY_TP_CLEAR))
    for cursor in gc.get_referrers(database):
        if type(cursor) is sqlite3.Cursor:
            clear(cursor)
