"""The contract in SQL. Sessions expire by the boot clock, which the processes of one machine share.

A process that freezes inside a write blocks every other. So each write is one statement that returns no rows:
SQLite then takes and drops its write lock within a single call, and never waits for the GIL in between.
"""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from leaderlib.clock import now
from leaderlib.contract import Backend, Claim, Evidence, Finding, Grant, NotYet, Record, Refused, SessionGone, Survey
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.mounts import mount_of
from leaderlib.url import Url

from ..transport.watcher import Watcher
from .connection import Connection, Result, close_outdated, translate
from .markers import Marker, marker_for, markers_of
from .schema import HISTORY_MARKS, MARK_HISTORY, RAISE_TOKENS, RECOVERY_LEFT, SECONDS_LEFT, session_id

_POLL = 0.002

_STANDING = f"""leaderlib_claims AS claim JOIN leaderlib_sessions AS session ON session.id = claim.session
    WHERE {SECONDS_LEFT} > 0 AND namespace = :namespace"""

# An exclusive claim sits on the seat '' of its key, and a shared one on a seat named by its id.
_CLAIM = f"""
    INSERT INTO leaderlib_claims (namespace, key, seat, id, session, data)
    SELECT :namespace, :key, :seat, :id, id, :data FROM leaderlib_sessions WHERE id = :session AND expires > :now
    AND NOT EXISTS (SELECT 1 FROM leaderlib_claims WHERE namespace = :namespace AND key = :key AND seat = :seat)
    AND NOT EXISTS (SELECT 1 FROM {_STANDING} AND key = :unless AND seat = '')
    AND (:seat != '' OR coalesce({RECOVERY_LEFT}, 0) <= 0)"""

_WHY_NOT = f"""
    SELECT claim.id, token, data, {SECONDS_LEFT}, {RECOVERY_LEFT} FROM leaderlib_sessions AS own
    LEFT JOIN leaderlib_claims AS claim ON namespace = :namespace AND key = :key AND seat = :seat
    LEFT JOIN leaderlib_sessions AS session ON session.id = claim.session
    WHERE own.id = :session AND own.expires > :now"""

_EXTEND = "UPDATE leaderlib_sessions SET expires = max(expires, :now + ttl) WHERE id = :id AND expires > :now"
_EXTEND_IF_AS_EXPECTED = f"""{_EXTEND} AND :expected = (
    SELECT coalesce(group_concat(id, ' '), '')
    FROM (SELECT id FROM leaderlib_claims WHERE session = :id ORDER BY id))"""


class SQLiteBackend(Backend):
    _watcher: Watcher

    def __init__(self, path: str | os.PathLike[str], *, single_host: bool = False) -> None:
        self.path = os.path.abspath(path)  # now, so that a later chdir cannot choose another file
        self.single_host = single_host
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
        url.allow("single_host")
        return cls(path, single_host=url.flag("single_host"))

    def open(self, deadline: float) -> Grant:
        session = session_id()
        close_outdated(self.path)
        self._renewals.close()  # opening checks the tables, which someone else may have dropped and made again
        self._sweep(self._renewals, deadline)
        self._sweep_markers(deadline)
        self._renewals.run(
            "INSERT INTO leaderlib_sessions VALUES (:id, :ttl, :now + :ttl)", deadline, id=session, ttl=self.ttl
        )
        self._renewals.run(RAISE_TOKENS, deadline, skip=0)
        marker = self._marker(session)
        try:
            marker.path.touch()
        except OSError as error:
            raise translate(error, self.path) from error
        # Whoever finds the file or its tables gone after this check will also find the marker.
        if close_outdated(self.path):
            marker.remove()
            raise Unavailable(f"the SQLite file {self.path} was replaced just now")
        return Grant(session, self.ttl)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        close_outdated(self.path)  # or we would go on renewing in a deleted file, beside whoever made a new one
        # Reading rows releases the GIL several times, so the usual case takes one statement that returns none.
        expected = sorted(claim.id for claim in claims if claim.token)
        listed = " ".join(expected)
        if self._renewals.run(_EXTEND_IF_AS_EXPECTED, deadline, as_script=True, id=session, expected=listed).changed:
            return expected
        if not self._renewals.run(_EXTEND, deadline, id=session).changed:
            raise SessionGone
        standing = "SELECT coalesce(group_concat(id, ' '), '') FROM leaderlib_claims WHERE session = :id"
        return set(self._renewals.run(standing, deadline, id=session).rows[0][0].split())

    def survey(self, evidence: Mapping[str, Evidence], deadline: float) -> Sequence[Survey]:
        self._sweep(self._calls, deadline)
        return ()

    def close(self, session: str, deadline: float) -> None:
        self._marker(session).remove()
        self._calls.run("DELETE FROM leaderlib_sessions WHERE id = :id", deadline, id=session)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        row = {"key": claim.key, "seat": claim.id if claim.shared else "", "session": claim.session}
        while True:
            result = self._run(_CLAIM, deadline, id=claim.id, data=claim.data, unless=unless, **row)
            if result.changed:
                return Record(claim.id, result.rowid, claim.data)
            rows = self._run(_WHY_NOT, deadline, **row).rows
            if not rows:
                raise SessionGone
            holder, token, data, expires_in, recovery = rows[0]
            if holder is None and recovery and recovery > 0:
                raise NotYet(f"{self.path} or its tables were lost, and earlier leases may still be valid", recovery)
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
        close_outdated(self.path)
        query = f"SELECT claim.id, token, data, {SECONDS_LEFT} FROM {_STANDING} AND key = :key"
        return [Record(*row) for row in self._run(query, deadline, key=key).rows]

    def load(self, key: str, deadline: float) -> str | None:
        close_outdated(self.path)
        query = "SELECT value FROM leaderlib_values WHERE namespace = :namespace AND key = :key"
        rows = self._run(query, deadline, key=key).rows
        self._check_history(deadline)
        return next((value for (value,) in rows), None)

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        with self._storing_lock:
            self._storing[guard.id] = call = object()

        def check() -> None:
            if self._storing.get(guard.id) is not call:
                raise Unavailable(f"a later write to {self.path} overtook this one")

        write = f"""REPLACE INTO leaderlib_values
            SELECT namespace, key, :value FROM {_STANDING} AND key = :key AND seat = '' AND claim.id = :id"""
        try:
            close_outdated(self.path)
            if not self._check_history(deadline):
                for statement in MARK_HISTORY:
                    self._run(statement, deadline)
            stored = self._run(write, deadline, durable=True, check=check, key=guard.key, id=guard.id, value=value)
            return stored.changed
        finally:
            with self._storing_lock:
                if self._storing.get(guard.id) is call:
                    del self._storing[guard.id]

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        match = "WHERE namespace = :namespace AND key GLOB :pattern"
        query = f"SELECT key FROM leaderlib_claims {match} UNION SELECT key FROM leaderlib_values {match}"
        return [key for (key,) in self._run(query, deadline, pattern=f"{kind}/*").rows]

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._watcher.add(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._watcher.remove(topic)

    def resume_watches(self) -> None:
        self._watcher.resume()

    def diagnose(self, deadline: float) -> list[Finding]:
        self._run("SELECT 1", deadline)
        path = os.path.realpath(self.path)
        mount = mount_of(path)
        cure = "" if mount.local else "move it to a local disk: nothing here can see whether another machine opens it"
        findings = [
            Finding("version", f"SQLite {sqlite3.sqlite_version}"),
            Finding("file", f"{path} on {mount.kind}", cure),
        ]
        try:
            self._check_history(deadline)
        except Refused as error:
            findings.append(Finding("history", "lost", str(error)))
        return findings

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
        self._calls, self._renewals, self._polls = (
            Connection(self.path, single_host=self.single_host) for _ in range(3)
        )
        self._watcher = Watcher(self._poll)
        self._storing: dict[str, object] = {}  # by guard, the latest call: only that one may write
        self._storing_lock = threading.RLock()

    def _run(self, statement: str, deadline: float, **parameters: Any) -> Result:
        return self._calls.run(statement, deadline, namespace=self.namespace, **parameters)

    def _sweep(self, connection: Connection, deadline: float) -> None:
        connection.run(f"DELETE FROM leaderlib_sessions AS session WHERE {SECONDS_LEFT} <= 0", deadline)

    def _marker(self, session: str) -> Marker:
        return marker_for(os.path.realpath(self.path), session, self.ttl)

    def _sweep_markers(self, deadline: float) -> None:
        """Remove those of sessions that have expired. During a recovery, a missing session proves nothing."""
        with suppress(OSError):
            if markers := markers_of(os.path.realpath(self.path)):
                query = f"SELECT coalesce(group_concat(id, ' '), ''), {RECOVERY_LEFT} FROM leaderlib_sessions"
                ((sessions, recovery),) = self._renewals.run(query, deadline).rows
                if recovery is None and not close_outdated(self.path):
                    for marker in markers:
                        if marker.session not in sessions:
                            marker.remove()

    def _check_history(self, deadline: float) -> bool:
        """Raise Refused if durable values were dropped. Says whether there have ever been any."""
        ((existed, intact),) = self._run(HISTORY_MARKS, deadline).rows
        if existed and not intact:
            raise Refused(
                f"the table leaderlib_values was dropped from {self.path}, as by a migration, and the history of jobs "
                "and partitions with it: copy its rows back from a backup, or accept that a slot may run again, "
                "and then run DROP VIEW leaderlib_values_existed"
            )
        return bool(existed)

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
