"""The tables, and what must happen before anyone uses them: after a reboot, and after they were lost."""

from __future__ import annotations

import os
import re
import sqlite3
from contextlib import closing

from leaderlib.clock import now
from leaderlib.errors import ConfigError

from .host import boot_id, clock_shift
from .markers import markers_of

_CHANGES_KEPT = 1024
_TOKENS_SKIPPED_AT_BOOT = 10**6  # more grants than the unsynced end of a write-ahead log holds
_CHANGED = "INSERT INTO leaderlib_changes (namespace, key, seat) VALUES"

_OBJECTS = f"""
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

CREATE TABLE IF NOT EXISTS leaderlib_file (one INTEGER PRIMARY KEY, inode TEXT NOT NULL)

CREATE TRIGGER IF NOT EXISTS leaderlib_claimed AFTER INSERT ON leaderlib_claims
BEGIN {_CHANGED} (new.namespace, new.key, ''); END

CREATE TRIGGER IF NOT EXISTS leaderlib_released AFTER DELETE ON leaderlib_claims
BEGIN {_CHANGED} (old.namespace, old.key, old.seat); END

CREATE TRIGGER IF NOT EXISTS leaderlib_stored AFTER INSERT ON leaderlib_values
BEGIN {_CHANGED} (new.namespace, new.key, ''); END

CREATE TRIGGER IF NOT EXISTS leaderlib_changed AFTER INSERT ON leaderlib_changes WHEN new.number % 64 = 0
BEGIN DELETE FROM leaderlib_changes WHERE number <= new.number - {_CHANGES_KEPT}; END
""".split("\n\n")
_NAMES = set(re.findall(r"EXISTS (\w+)", "".join(_OBJECTS)))

# A migration leaves the view alone, and the trigger goes with its table. So the view without the trigger means loss.
MARK_HISTORY = (
    "CREATE TRIGGER IF NOT EXISTS leaderlib_values_intact BEFORE DELETE ON leaderlib_values WHEN 0 BEGIN SELECT 1; END",
    "CREATE VIEW IF NOT EXISTS leaderlib_values_existed AS SELECT 1 AS existed",
)
HISTORY_MARKS = """SELECT total(name = 'leaderlib_values_existed'), total(name = 'leaderlib_values_intact')
    FROM sqlite_master"""

# Tokens keep up with the wall clock's microseconds, so that they rise even if the counter is lost or restored.
RAISE_TOKENS = """UPDATE sqlite_sequence
    SET seq = max(seq + :skip, CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER) * 1000)
    WHERE name = 'leaderlib_claims'"""

# `expires` is on the clock of the session's process, whose shift follows the @ in its id. A session of 0.1.0 has no
# shift on record: it is on our clock or on the machine's, whichever keeps it alive. If it is no number, it never comes.
SECONDS_LEFT = """(session.expires - :now + CASE
    WHEN typeof(session.expires) != 'real' THEN 1e12
    WHEN instr(session.id, '@') THEN :shift - substr(session.id, instr(session.id, '@') + 1)
    WHEN :shift > 0 AND session.expires - :now + :shift <= session.ttl + 1 THEN :shift
    ELSE 0 END)"""

# After a loss, a row among the sessions stands for all the leases that were forgotten. Real ids sort before it.
RECOVERY_LEFT = f"""(SELECT max({SECONDS_LEFT}) FROM leaderlib_sessions AS session WHERE session.id > 'recovery')"""


def session_id(prefix: str = "") -> str:
    return f"{prefix}{os.urandom(16).hex()}@{clock_shift():.3f}"


def prepare(database: sqlite3.Connection, path: str, inode: int) -> None:
    """Make the tables fit for use, durably and all at once. It writes only if something has changed."""
    boot = boot_id()
    if _is_intact(database, inode) and _is_current(database, boot) and not _has_unmarked_history(database):
        return
    database.executescript("PRAGMA synchronous = FULL; BEGIN IMMEDIATE")
    if not _is_intact(database, inode):
        _rebuild(database, path, inode)
    if not _is_current(database, boot):
        _follow_reboot(database, boot)
    if _has_unmarked_history(database):
        for statement in MARK_HISTORY:
            database.execute(statement)
    database.execute("COMMIT")
    database.execute("PRAGMA synchronous = NORMAL")


def _is_intact(database: sqlite3.Connection, inode: int) -> bool:
    """False for a new file, a copy of another, and one from which something was dropped."""
    names = database.execute("SELECT coalesce(group_concat(name, ' '), '') FROM sqlite_master").fetchall()[0][0]
    if not _NAMES.issubset(names.split()) or not _counts_tokens(database):
        return False
    return database.execute("SELECT inode FROM leaderlib_file").fetchall() == [(str(inode),)]


def _counts_tokens(database: sqlite3.Connection) -> bool:
    """False for the table of claims that Alembic's downgrade makes, in which every token would be 1."""
    query = "SELECT 1 FROM sqlite_master WHERE name = 'leaderlib_claims' AND sql LIKE '%AUTOINCREMENT%'"
    return bool(database.execute(query).fetchall())


def _is_current(database: sqlite3.Connection, boot: str) -> bool:
    return database.execute("SELECT id FROM leaderlib_boot").fetchall() == [(boot,)]


def _has_unmarked_history(database: sqlite3.Connection) -> bool:
    ((existed, _),) = database.execute(HISTORY_MARKS)
    return not existed and bool(database.execute("SELECT 1 FROM leaderlib_values LIMIT 1").fetchall())


def _check_layout(database: sqlite3.Connection, path: str) -> None:
    """Tables with other columns are not ours to mend."""
    with closing(sqlite3.connect(":memory:")) as model:
        model.executescript(";".join(_OBJECTS))
        for name in sorted(_NAMES):
            found, ours = ({row[1] for row in each.execute(f"PRAGMA table_info({name})")} for each in (database, model))
            if found and found != ours:
                raise ConfigError(
                    f"the table {name} in {path} has columns that this release does not know: upgrade leaderlib, "
                    "or use another file"
                )


def _rebuild(database: sqlite3.Connection, path: str, inode: int) -> None:
    _check_layout(database, path)
    if not _counts_tokens(database):
        database.execute("DROP TABLE IF EXISTS leaderlib_claims")
    for statement in _OBJECTS:
        database.execute(statement)
    database.execute("REPLACE INTO leaderlib_file VALUES (1, ?)", (str(inode),))
    _raise_tokens(database, 0)
    # Our sessions may have lost claims, so none may be renewed. Those of 0.1.0 have no markers, and must stay.
    database.execute("DELETE FROM leaderlib_sessions WHERE instr(id, '@') AND id < 'recovery'")
    if ttl := max((marker.ttl for marker in markers_of(path)), default=0):
        database.execute("INSERT INTO leaderlib_sessions VALUES (?, ?, ?)", (session_id("recovery-"), ttl, now() + ttl))


def _follow_reboot(database: sqlite3.Connection, boot: str) -> None:
    # The clock has started again. Sessions are cut to one TTL and not deleted, as a container may fake a boot id.
    database.execute(
        f"UPDATE leaderlib_sessions AS session SET expires = expires - max(0, {SECONDS_LEFT} - ttl - 1)",
        {"now": now(), "shift": clock_shift()},
    )
    # Grants are not synced, so a power cut may have forgotten the last tokens.
    if database.execute("SELECT 1 FROM leaderlib_boot").fetchall():
        _raise_tokens(database, _TOKENS_SKIPPED_AT_BOOT)
    database.execute("REPLACE INTO leaderlib_boot VALUES (1, ?)", (boot,))


def _raise_tokens(database: sqlite3.Connection, skip: int) -> None:
    database.execute(
        """INSERT INTO sqlite_sequence SELECT 'leaderlib_claims', 0
        WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = 'leaderlib_claims')"""
    )
    database.execute(RAISE_TOKENS, {"skip": skip})
