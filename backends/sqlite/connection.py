"""One connection to the file: opening it safely, running statements, and what becomes of it at a fork."""

from __future__ import annotations

import fcntl
import os
import re
import sqlite3
import time
import weakref
from _thread import RLock  # native even under gevent or eventlet, since a thread that forks takes these too
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from leaderlib import forks
from leaderlib.clock import now
from leaderlib.contract import Refused
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable

from ..transport.syscalls import file_id
from . import file_locks, inherited, schema
from .file_locks import Files
from .host import check_location, clock_shift

_BUSY = "SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL"
_SETTINGS = """PRAGMA foreign_keys = ON; PRAGMA fullfsync = ON; PRAGMA synchronous = NORMAL;
    SELECT count(*) FROM sqlite_master -- the first read opens the log"""


class Result(NamedTuple):
    rows: list[Any]
    changed: bool
    rowid: int


class Connection:
    """A connection that is opened on demand, and used by one thread at a time."""

    def __init__(self, path: str, *, single_host: bool) -> None:
        self.path = path
        self.lock = RLock()
        self.files: Files | None = None
        """What it has open."""
        self._single_host = single_host
        self._database: sqlite3.Connection | None = None
        self._ready = False
        self._process = os.getpid()
        self._busy = False  # whether a thread may be inside SQLite
        forks.check()
        _adopt()  # `Backend.forked` may get here before our own callback has run
        with _forking, _census:
            _connections.add(self)

    def run(
        self,
        statement: str,
        deadline: float,
        *,
        durable: bool = False,
        check: Callable[[], None] | None = None,
        as_script: bool = False,
        **parameters: Any,
    ) -> Result:
        """Run one statement, with `:now` and `:shift` bound. `check` may raise just before each attempt.

        `as_script` gives no rows, and releases the GIL once, where a bound statement does so for each parameter too.
        """
        # SQLite's own busy handler backs off to 100 ms between tries, which starves a renewal under contention.
        pause = 0.0001
        while True:
            try:
                with self.lock:
                    if check:
                        check()
                    return self._execute(statement, parameters, durable, as_script)
            except (sqlite3.Error, OSError) as error:
                if not isinstance(error, BlockingIOError) and not _name(error).startswith(_BUSY):
                    self.close()
                    if "no such table" not in str(error) or now() >= deadline:  # else opening makes it again
                        raise translate(error, self.path) from error
                elif now() + pause >= deadline:
                    frozen = "another process is frozen or slow inside a write"
                    cause = error if isinstance(error, BlockingIOError) and not error.errno else frozen
                    raise Unavailable(f"cannot write to SQLite at {self.path} ({cause})") from error
            time.sleep(pause)
            pause = min(pause * 1.5, 0.003)

    def close(self) -> None:
        with self.lock, _opening:
            if not self._database:
                return
            self._busy, self._ready = True, False
            files, self.files = self.files, None
            if files and not _is_open(files):
                with suppress(OSError):
                    file_locks.unpin(files)
            self._database.close()
            self._database, self._busy = None, False

    def disown(self) -> None:
        """In a forked child."""
        if self._database:
            file = self.files.database if self.files else file_id(self.path)
            inherited.keep(self._database, file, busy=self._busy, whole=bool(self.files))
        self._database, self.files, self.lock = None, None, RLock()
        self._process, self._busy = os.getpid(), False

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self._process != getpid():
            self.disown()

    def _execute(self, statement: str, parameters: dict[str, Any], durable: bool, as_script: bool) -> Result:
        self._busy = True
        try:
            database = self._database if self._database and self._ready else self._connect()
            try:
                if durable:
                    database.execute("PRAGMA synchronous = FULL")
                parameters["shift"], parameters["now"] = clock_shift(), now()
                if as_script:
                    changes = database.total_changes
                    database.executescript(re.sub(r":(\w+)", lambda name: _literal(parameters[name[1]]), statement))
                    return Result([], database.total_changes != changes, 0)
                cursor = database.execute(statement, parameters)
                return Result(cursor.fetchall(), cursor.rowcount > 0, cursor.lastrowid or 0)
            finally:
                if durable:
                    database.execute("PRAGMA synchronous = NORMAL")
        finally:
            self._busy = False

    def _connect(self) -> sqlite3.Connection:
        path = os.path.realpath(self.path)
        check_location(path, single_host=self._single_host)
        with _opening:
            self.close()  # one whose opening was interrupted
            self._busy, self._ready = True, False
            inherited.close(path)
            file = file_id(path)
            self._database = database = _open(path) if file else _create(path)
            try:
                file = file or file_id(path)
                file_locks.check_log(path)
                if database.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
                    raise ConfigError(f"SQLite cannot keep a write-ahead log at {path}: use a file on a local disk")
                database.executescript(_SETTINGS)
                files = Files.at(path)
                if not file or files.database != file:
                    raise BlockingIOError("the file is being replaced")
                pinned, self.files = _is_open(files), files
                if not pinned:
                    file_locks.pin(path, files)
                schema.prepare(database, path, inode=file[1])
            except BaseException:
                self.close()
                raise
            self._ready = True
        return database


def close_outdated(path: str) -> bool:
    """Close this process's connections to a file that no longer has the name. Says whether there were any.

    All go together, since SQLite shares one index of the log among them.
    """
    current = Files.at(path)
    outdated = [
        connection
        for connection in _all()
        if (files := connection.files) not in (None, current)
        and (connection.path == path or (files and files.database == current.database))
    ]
    for connection in outdated:
        connection.close()
    return bool(outdated)


def translate(error: Exception, path: str) -> LeaderlibError:
    problem, name = f"cannot use the SQLite file {path} ({error})", _name(error)
    if not os.path.exists(os.path.dirname(path)) or os.path.isdir(path):
        return ConfigError(f"{problem}: name a file, and make sure that its folder exists")
    if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
        return ConfigError(f"{problem}: name another file, or stop the holders and delete this one")
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_WRITE")):
        return Refused(f"{problem}: free some space on its disk")
    if name.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")) or isinstance(error, OSError):
        return Refused(f"{problem}: let this user write to the file and its folder, on a disk that has space")
    return Unavailable(f"cannot reach SQLite at {path} ({error})")


def _open(path: str) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)


def _create(path: str) -> sqlite3.Connection:
    """The users of a deleted file still write to its log, so a new file must not adopt that."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        leftovers = [name for name in (f"{path}-wal", f"{path}-shm") if os.path.exists(name)]
        if not os.path.exists(path):
            for name in leftovers:
                with suppress(FileNotFoundError):
                    os.unlink(name)
        return _open(path)
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


def _literal(value: str | float) -> str:
    return "'{}'".format(value.replace("'", "''")) if isinstance(value, str) else repr(value)


def _name(error: Exception) -> str:
    return getattr(error, "sqlite_errorname", "")


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
_census = RLock()  # for `_connections`
_opening = RLock()  # for opening and closing. Taken after a connection's own lock, and before `_census`
_forking = RLock()  # keeps new connections from being made during a fork
_paused: list[Connection] = []
_owner = os.getpid()


def _all() -> list[Connection]:
    with _census:
        return list(_connections)


def _is_open(files: Files) -> bool:
    return any(connection.files == files for connection in _all())


def _before_fork() -> None:
    """Where Python's hooks run, no thread is inside SQLite at the fork, and the child inherits no connection."""
    forks.check()
    _forking.acquire()
    for connection in _all():
        connection.lock.acquire()
        _paused.append(connection)
        connection.close()


def _in_parent() -> None:
    while _paused:
        _paused.pop().lock.release()
    _forking.release()


def _adopt() -> None:
    """In a forked child, once: replace the locks that the parent's threads may hold, and disown its connections."""
    global _census, _opening, _forking, _owner
    if _owner == os.getpid():
        return
    _owner = os.getpid()
    _census, _opening, _forking = RLock(), RLock(), RLock()
    _paused.clear()
    for connection in _all():
        connection.disown()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent)
forks.on_fork(_adopt)
