"""SQLite, for the processes of one machine. Sessions expire by the boot clock, which they all share.

A process that freezes inside a write blocks every other. So each write is one statement that returns no rows:
SQLite then takes and drops its write lock within a single call, and never waits for the GIL in between.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from leaderlib.clock import now
from leaderlib.contract import Backend, Claim, Finding, Grant, Record, SessionGone
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable
from leaderlib.url import Url

from .transport.watcher import Watcher

_POLL = 0.002
_CHANGES_KEPT = 1024
_TOKENS_SKIPPED_AT_BOOT = 10**9  # far more grants than the unsynced end of a write-ahead log can hold
_CHANGED = "INSERT INTO leaderlib_changes (namespace, key, seat) VALUES"

# Every statement is idempotent and commits alone, so any number of processes may run them at once.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS leaderlib_sessions (
    id TEXT PRIMARY KEY, ttl REAL NOT NULL, expires REAL NOT NULL) WITHOUT ROWID

CREATE TABLE IF NOT EXISTS leaderlib_claims (
    token INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, key TEXT NOT NULL, seat TEXT NOT NULL,
    id TEXT NOT NULL, session TEXT NOT NULL REFERENCES leaderlib_sessions ON DELETE CASCADE, data TEXT NOT NULL,
    UNIQUE (namespace, key, seat))

CREATE INDEX IF NOT EXISTS leaderlib_claims_by_session ON leaderlib_claims (session, id)

CREATE TABLE IF NOT EXISTS leaderlib_values (
    namespace TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (namespace, key))

CREATE TABLE IF NOT EXISTS leaderlib_changes (
    number INTEGER PRIMARY KEY, namespace TEXT NOT NULL, key TEXT NOT NULL, seat TEXT NOT NULL)

CREATE TABLE IF NOT EXISTS leaderlib_boot (one INTEGER PRIMARY KEY, id TEXT NOT NULL)

CREATE TRIGGER IF NOT EXISTS leaderlib_claimed AFTER INSERT ON leaderlib_claims
BEGIN {_CHANGED} (new.namespace, new.key, ''); END

CREATE TRIGGER IF NOT EXISTS leaderlib_released AFTER DELETE ON leaderlib_claims
BEGIN {_CHANGED} (old.namespace, old.key, old.seat); END

CREATE TRIGGER IF NOT EXISTS leaderlib_stored AFTER INSERT ON leaderlib_values
BEGIN {_CHANGED} (new.namespace, new.key, ''); END

CREATE TRIGGER IF NOT EXISTS leaderlib_changed AFTER INSERT ON leaderlib_changes WHEN new.number % 64 = 0
BEGIN DELETE FROM leaderlib_changes WHERE number <= new.number - {_CHANGES_KEPT}; END

CREATE TRIGGER IF NOT EXISTS leaderlib_rebooted AFTER UPDATE ON leaderlib_boot
BEGIN
    INSERT INTO sqlite_sequence SELECT 'leaderlib_claims', 0
    WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = 'leaderlib_claims');
    UPDATE sqlite_sequence SET seq = seq + {_TOKENS_SKIPPED_AT_BOOT} WHERE name = 'leaderlib_claims';
END
""".split("\n\n")

_STANDING = """leaderlib_claims AS claim JOIN leaderlib_sessions AS session ON session.id = claim.session
    WHERE session.expires > :now AND namespace = :namespace"""

# An exclusive claim sits on the seat '' of its key, and a shared one on a seat named by its id.
_CLAIM = f"""
    INSERT INTO leaderlib_claims (namespace, key, seat, id, session, data)
    SELECT :namespace, :key, :seat, :id, id, :data FROM leaderlib_sessions WHERE id = :session AND expires > :now
    AND NOT EXISTS (SELECT 1 FROM leaderlib_claims WHERE namespace = :namespace AND key = :key AND seat = :seat)
    AND NOT EXISTS (SELECT 1 FROM {_STANDING} AND key = :unless AND seat = '')"""

_WHY_NOT = """
    SELECT claim.id, token, data, holder.expires - :now FROM leaderlib_sessions AS own
    LEFT JOIN leaderlib_claims AS claim ON namespace = :namespace AND key = :key AND seat = :seat
    LEFT JOIN leaderlib_sessions AS holder ON holder.id = claim.session
    WHERE own.id = :session AND own.expires > :now"""


class SQLiteBackend(Backend):
    _watcher: Watcher

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)  # now, so that a later chdir cannot choose another file
        self._start()

    @classmethod
    def from_url(cls, url: Url) -> Self:
        path = url.path[1:]
        if "memory" in url.options.values() or path.startswith((":memory:", "file:")) or url.host == ":memory:":
            raise ConfigError(
                "an in-memory or file: database may be private to one process, so it would exclude nobody: "
                "write sqlite:///locks.db, or memory://name in tests"
            )
        if url.host or url.username or url.password or not path:
            raise ConfigError(
                "sqlite:// takes a file and no host: write sqlite:///relative.db or sqlite:////absolute.db"
            )
        url.allow()
        return cls(path)

    def open(self, deadline: float) -> Grant:
        session = os.urandom(16).hex()
        self._follow_path()
        self._sweep(self._renewals, deadline)
        self._renewals.run(
            "INSERT INTO leaderlib_sessions VALUES (:id, :ttl, :now + :ttl)", deadline, id=session, ttl=self.ttl
        )
        return Grant(session, self.ttl)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        self._follow_path()
        extend = "UPDATE leaderlib_sessions SET expires = max(expires, :now + ttl) WHERE id = :id AND expires > :now"
        if not self._renewals.run(extend, deadline, id=session).changed:
            raise SessionGone
        self._sweep(self._renewals, deadline)
        standing = "SELECT coalesce(group_concat(id, ' '), '') FROM leaderlib_claims WHERE session = :id"
        return set(self._renewals.run(standing, deadline, id=session).rows[0][0].split())

    def close(self, session: str, deadline: float) -> None:
        self._calls.run("DELETE FROM leaderlib_sessions WHERE id = :id", deadline, id=session)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        place = {"key": claim.key, "seat": claim.id if claim.shared else "", "session": claim.session}
        while True:
            result = self._run(_CLAIM, deadline, id=claim.id, data=claim.data, unless=unless, **place)
            if result.changed:
                return Record(claim.id, result.rowid, claim.data)
            rows = self._run(_WHY_NOT, deadline, **place).rows
            if not rows:
                raise SessionGone
            holder, token, data, expires_in = rows[0]
            if holder is None:
                return None
            if expires_in is not None and expires_in > 0:
                return Record(holder, token, data, expires_in)
            self._sweep(self._calls, deadline)
            # The sqlite3 shell enforces no foreign keys, so a session deleted there leaves its claims.
            self._run("DELETE FROM leaderlib_claims WHERE session NOT IN (SELECT id FROM leaderlib_sessions)", deadline)

    def release(self, claim: Claim, deadline: float) -> None:
        self._run(
            "DELETE FROM leaderlib_claims WHERE namespace = :namespace AND key = :key AND seat = :seat AND id = :id",
            deadline,
            key=claim.key,
            seat=claim.id if claim.shared else "",
            id=claim.id,
        )

    def read(self, key: str, deadline: float) -> list[Record]:
        query = f"SELECT claim.id, token, data, expires - :now FROM {_STANDING} AND key = :key"
        return [Record(*row) for row in self._run(query, deadline, key=key).rows]

    def load(self, key: str, deadline: float) -> str | None:
        query = "SELECT value FROM leaderlib_values WHERE namespace = :namespace AND key = :key"
        return next((value for (value,) in self._run(query, deadline, key=key).rows), None)

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        write = f"""REPLACE INTO leaderlib_values
            SELECT namespace, key, :value FROM {_STANDING} AND key = :key AND seat = '' AND claim.id = :id"""
        return self._run(write, deadline, durable=True, key=guard.key, id=guard.id, value=value).changed

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        match = "WHERE namespace = :namespace AND key GLOB :pattern"
        query = f"SELECT key FROM leaderlib_claims {match} UNION SELECT key FROM leaderlib_values {match}"
        return [key for (key,) in self._run(query, deadline, pattern=f"{kind}/*").rows]

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._watcher.add(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._watcher.remove(topic)

    def diagnose(self, deadline: float) -> list[Finding]:
        import psutil

        self._run("SELECT 1", deadline)
        path = Path(self.path).resolve()
        mounts = {disk.mountpoint: disk.fstype for disk in psutil.disk_partitions(all=True)}
        kind = next((mounts[str(folder)] for folder in path.parents if str(folder) in mounts), "unknown")
        remote = kind.startswith(("nfs", "cifs", "smb", "fuse", "9p", "ceph", "lustre", "afp", "virtiofs"))
        cure = "move it to a local disk: SQLite's locks and shared memory do not cross machines" if remote else ""
        return [Finding("version", f"SQLite {sqlite3.sqlite_version}"), Finding("file", f"{path} on {kind}", cure)]

    def disconnect(self) -> None:
        watcher, self._watcher = self._watcher, Watcher(self._poll)
        watcher.stop()
        for connection in self._calls, self._renewals, self._polls:
            connection.close()

    def forked(self) -> None:
        self._watcher.abandon()
        self._start()

    def _start(self) -> None:
        # Renewals have a connection of their own, so that they never queue behind this process's other calls.
        self._calls, self._renewals, self._polls = (_Connection(self.path) for _ in range(3))
        self._watcher = Watcher(self._poll)

    def _run(self, statement: str, deadline: float, **parameters: Any) -> _Result:
        return self._calls.run(statement, deadline, namespace=self.namespace, **parameters)

    def _sweep(self, connection: _Connection, deadline: float) -> None:
        connection.run("DELETE FROM leaderlib_sessions WHERE expires <= :now", deadline)

    def _follow_path(self) -> None:
        """A holder that went on renewing in a deleted file would lead beside whoever made a new one."""
        inode = _inode(self.path)
        for connection in self._calls, self._renewals, self._polls:
            if connection.inode != inode:
                connection.close()

    def _poll(self, watcher: Watcher) -> None:
        """Follow the log of changes. Comparing snapshots would miss a claim that came and went between two."""
        seen = None
        while not watcher.stopped:
            if not watcher.topics:
                seen = None
                watcher.sleep(None)
                continue
            fresh = watcher.take_fresh()
            query = """SELECT number, namespace, key, seat FROM leaderlib_changes
                WHERE number >= coalesce(:seen, (SELECT max(number) FROM leaderlib_changes)) ORDER BY number"""
            rows = self._polls.run(query, now() + 1, seen=seen).rows
            if seen and (not rows or rows[0][0] != seen):  # trimmed past what we saw, or another file
                fresh.update(watcher.topics.copy())
            for number, namespace, key, seat in rows:
                if seen is not None and number > seen and namespace == self.namespace:
                    fresh.update((key, f"{key}/{seat}"))
            seen = rows[-1][0] if rows else 0
            watcher.wake(fresh)
            watcher.sleep(_POLL)


class _Result(NamedTuple):
    rows: list[Any]
    changed: bool
    rowid: int


class _Connection:
    """A connection that is opened on demand, used by one thread at a time, and closed before every fork."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.inode: int | None = None
        self.lock = threading.RLock()
        self._database: sqlite3.Connection | None = None
        with _census:
            _connections.add(self)

    def run(self, statement: str, deadline: float, *, durable: bool = False, **parameters: Any) -> _Result:
        # SQLite's own busy handler backs off to 100 ms between tries, which starves a renewal under contention.
        pause = 0.0001
        while True:
            try:
                with self.lock:
                    return self._execute(statement, parameters, durable)
            except sqlite3.Error as error:
                if not _name(error).startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")):
                    self.close()
                    raise self._translate(error) from error
                if now() + pause >= deadline:
                    raise Unavailable(
                        f"cannot write to SQLite at {self.path} (another process is frozen or slow inside a write)"
                    ) from error
            time.sleep(pause)
            pause = min(pause * 1.5, 0.003)

    def close(self) -> None:
        with self.lock:
            database, self._database = self._database, None
            if database:
                database.close()

    def _execute(self, statement: str, parameters: dict[str, Any], durable: bool) -> _Result:
        database = self._database or self._connect()
        try:
            if durable:
                database.execute("PRAGMA synchronous = FULL")
            parameters["now"] = now()
            cursor = database.execute(statement, parameters)
            return _Result(cursor.fetchall(), cursor.rowcount > 0, cursor.lastrowid or 0)
        finally:
            if durable:
                database.execute("PRAGMA synchronous = NORMAL")

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            self.inode = _inode(self.path)
            if database.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                raise ConfigError(f"SQLite cannot keep a write-ahead log at {self.path}: use a file on a local disk")
            database.executescript("PRAGMA foreign_keys = ON; PRAGMA fullfsync = ON; PRAGMA synchronous = NORMAL")
            for statement in _SCHEMA:
                database.execute(statement)
            _notice_reboot(database)
        except BaseException:
            database.close()
            raise
        self._database = database
        return database

    def _translate(self, error: sqlite3.Error) -> LeaderlibError:
        if _name(error).startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")):
            cure = "make sure that its folder exists, and that this user may write to the folder and the file"
        elif _name(error).startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            cure = "name another file, or stop the holders and delete this one"
        else:
            return Unavailable(f"cannot reach SQLite at {self.path} ({error})")
        return ConfigError(f"cannot use the SQLite file {self.path} ({error}): {cure}")


def _notice_reboot(database: sqlite3.Connection) -> None:
    """Grants are not synced, so a power cut may forget the last tokens. Skip past them, durably, once a boot."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        import psutil

        boot = str(round(psutil.boot_time()))
    if database.execute("SELECT id FROM leaderlib_boot").fetchall() == [(boot,)]:
        return
    database.execute("PRAGMA synchronous = FULL")
    # The clock has started again. Sessions are cut to one TTL and not deleted, as a container may fake a boot id.
    database.execute("UPDATE leaderlib_sessions SET expires = min(expires, ? + ttl)", (now() + 1,))
    database.execute(
        "INSERT INTO leaderlib_boot VALUES (1, ?) ON CONFLICT (one) DO UPDATE SET id = excluded.id", (boot,)
    )
    database.execute("PRAGMA synchronous = NORMAL")


def _name(error: sqlite3.Error) -> str:
    return getattr(error, "sqlite_errorname", "")


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


# SQLite records its file locks in process memory. A child would inherit the record without the locks, and then
# write unprotected even through a new connection. So no connection may be open at the moment of a fork.
_connections: weakref.WeakSet[_Connection] = weakref.WeakSet()
_census = threading.RLock()
_paused: list[_Connection] = []


def _before_fork() -> None:
    _census.acquire()
    for connection in list(_connections):
        connection.lock.acquire()
        _paused.append(connection)
        connection.close()


def _after_fork() -> None:
    while _paused:
        _paused.pop().lock.release()
    _census.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
