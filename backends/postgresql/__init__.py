"""PostgreSQL: sessions and claims are rows, and a session expires by the server's clock.

Advisory locks would die with a connection that the holder may still believe in. Here they only order transactions.
"""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Self

import psycopg
from psycopg import errors

from leaderlib.clock import now
from leaderlib.contract import Backend, Claim, Finding, Grant, Record, SessionGone
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Url

from ..transport.watcher import Watcher
from .connection import Connection, Row
from .pool import Pool

_POLL = 0.025

# A key may be too long for a btree, so rows are found by `hash`, which is also the channel of their notifications.
# An exclusive claim sits on the seat '' of its key, and a shared one on a seat named by its id.
SCHEMA = """\
CREATE TABLE IF NOT EXISTS public.leaderlib_sessions (
    id text PRIMARY KEY, ttl interval NOT NULL, expires timestamptz NOT NULL);
CREATE TABLE IF NOT EXISTS public.leaderlib_claims (
    hash text, seat text, namespace text NOT NULL, key text NOT NULL, id text NOT NULL,
    token bigint GENERATED ALWAYS AS IDENTITY (CACHE 1),
    session text NOT NULL REFERENCES public.leaderlib_sessions ON DELETE CASCADE,
    data text NOT NULL, PRIMARY KEY (hash, seat));
CREATE INDEX IF NOT EXISTS leaderlib_claims_by_session ON public.leaderlib_claims (session);
CREATE TABLE IF NOT EXISTS public.leaderlib_values (
    hash text PRIMARY KEY, namespace text NOT NULL, key text NOT NULL, value text NOT NULL);
"""

# Behind someone's table lock, requests that we have given up on would pile up until no connection is left.
_IMPATIENT = "SET LOCAL lock_timeout = '2s';"

# Whatever the server's defaults: each statement must see the latest commits, and a reply must mean "on disk".
# Rows are selected only after the COMMIT, since a client that stops reading them would keep the locks.
_BEGIN = f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; {_IMPATIENT}"
_CLAIMS = "public.leaderlib_claims AS claim JOIN public.leaderlib_sessions AS session ON session.id = claim.session"
_LIVE = "expires > clock_timestamp()"
_RECORD = "claim.id, token, data, extract(epoch FROM session.expires - clock_timestamp())"

# Deleting a session is what frees its keys. It locks the row and tests it again, so it cannot cross a renewal.
_END_SESSIONS = """
    WITH ended AS (DELETE FROM public.leaderlib_sessions WHERE {} RETURNING id)
    SELECT count(pg_notify(hash, seat)) FROM public.leaderlib_claims WHERE session IN (SELECT id FROM ended);"""
_SWEEP = _END_SESSIONS.format(
    f"id IN (SELECT id FROM public.leaderlib_sessions WHERE NOT {_LIVE} FOR UPDATE SKIP LOCKED)"
)
_END_EXPIRED_HOLDER = _END_SESSIONS.format(
    f"NOT {_LIVE} AND id = (SELECT session FROM public.leaderlib_claims WHERE hash = %(hash)s AND seat = %(seat)s)"
)

# The token is drawn under the key's lock: one drawn earlier could be overtaken by a rival's whole tenure.
_CLAIM = f"""{_BEGIN}
    SELECT pg_advisory_xact_lock(hashtextextended(%(hash)s, 0));
    INSERT INTO public.leaderlib_claims (hash, seat, namespace, key, id, session, data)
    SELECT %(hash)s, %(seat)s, %(namespace)s, %(key)s, %(id)s, id, %(data)s
    FROM public.leaderlib_sessions WHERE id = %(session)s AND {_LIVE} AND NOT EXISTS (
        SELECT FROM public.leaderlib_claims AS claim WHERE hash = %(unless)s AND seat = ''
        AND (SELECT {_LIVE} FROM public.leaderlib_sessions WHERE id = claim.session))
    ON CONFLICT DO NOTHING RETURNING pg_notify(hash, '');
    COMMIT;
    SELECT id, token, data, (
        SELECT extract(epoch FROM expires - clock_timestamp()) FROM public.leaderlib_sessions WHERE id = session)
    FROM public.leaderlib_claims WHERE hash = %(hash)s AND seat = %(seat)s
    UNION ALL SELECT NULL, NULL, NULL, NULL FROM public.leaderlib_sessions WHERE id = %(session)s AND {_LIVE}"""


class PostgreSQLBackend(Backend):
    _watcher: Watcher

    def __init__(self, url: Url) -> None:
        self._pool = Pool(url, "schema")
        # Not the search path, by which two users could find two sets of tables and exclude nobody.
        self._schema = url.options.get("schema", "public")
        if not re.fullmatch(r"[\w-]{1,63}", self._schema, re.ASCII):
            raise ConfigError("the option 'schema' must be up to 63 letters, digits, underscores and dashes")
        self._start()

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def open(self, deadline: float) -> Grant:
        session = os.urandom(16).hex()
        script = f"""{_BEGIN} {_SWEEP}
            INSERT INTO public.leaderlib_sessions VALUES (%(id)s, %(ttl)s, clock_timestamp() + %(ttl)s); COMMIT"""
        self._run(script, deadline, urgent=True, id=session, ttl=f"{self.ttl:f} seconds")
        return Grant(session, self.ttl)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        script = f"""{_BEGIN}
            UPDATE public.leaderlib_sessions SET expires = clock_timestamp() + ttl WHERE id = %(id)s AND {_LIVE};
            {_SWEEP} COMMIT;
            SELECT (SELECT string_agg(id, ' ') FROM public.leaderlib_claims WHERE session = %(id)s)
            FROM public.leaderlib_sessions WHERE id = %(id)s AND {_LIVE}"""
        if not (rows := self._run(script, deadline, urgent=True, id=session)):
            raise SessionGone
        return set(rows[0][0].split())

    def close(self, session: str, deadline: float) -> None:
        self._run(f"{_BEGIN} {_END_SESSIONS.format('id = %(id)s')} COMMIT", deadline, urgent=True, id=session)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        place = {"hash": self._hash(claim.key), "seat": claim.id if claim.shared else "", "id": claim.id}
        content = {"namespace": self.namespace, "key": claim.key, "session": claim.session, "data": claim.data}
        script = _CLAIM
        while True:
            rows = self._run(script, deadline, urgent=False, unless=unless and self._hash(unless), **place, **content)
            if all(row[0] for row in rows):  # the row of nulls stands for our own session
                raise SessionGone
            holder = next((_record(row) for row in rows if row[0]), None)
            if not holder or (holder.expires_in or 0) > 0:
                self._learn(claim.key, [holder.id] if holder else [])
                return holder
            script = f"{_BEGIN} {_END_EXPIRED_HOLDER} COMMIT; {_CLAIM}"

    def release(self, claim: Claim, deadline: float) -> None:
        script = f"""{_BEGIN}
            DELETE FROM public.leaderlib_claims WHERE hash = %(hash)s AND seat = %(seat)s AND id = %(id)s
            RETURNING pg_notify(hash, seat); COMMIT"""
        self._run(script, deadline, hash=self._hash(claim.key), seat=claim.id if claim.shared else "", id=claim.id)

    def read(self, key: str, deadline: float) -> list[Record]:
        query = f"SELECT {_RECORD} FROM {_CLAIMS} WHERE hash = %(hash)s AND {_LIVE}"
        records = [_record(row) for row in self._run(query, deadline, hash=self._hash(key))]
        self._learn(key, (record.id for record in records))
        return records

    def load(self, key: str, deadline: float) -> str | None:
        rows = self._run("SELECT value FROM public.leaderlib_values WHERE hash = %(h)s", deadline, h=self._hash(key))
        return rows[0][0] if rows else None

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        # FOR SHARE keeps the guard standing until the commit.
        guarded = f"{_CLAIMS} WHERE hash = %(hash)s AND seat = '' AND claim.id = %(id)s AND {_LIVE}"
        script = f"""{_BEGIN}
            INSERT INTO public.leaderlib_values SELECT hash, namespace, key, %(value)s FROM {guarded} FOR SHARE OF claim
            ON CONFLICT (hash) DO UPDATE SET value = excluded.value RETURNING 'stored', pg_notify(hash, ''); COMMIT"""
        return bool(self._run(script, deadline, hash=self._hash(guard.key), id=guard.id, value=value))

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        match = "WHERE namespace = %(namespace)s AND starts_with(key, %(prefix)s)"
        query = f"SELECT key FROM public.leaderlib_claims {match} UNION SELECT key FROM public.leaderlib_values {match}"
        return [key for (key,) in self._run(query, deadline, namespace=self.namespace, prefix=f"{kind}/")]

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._watcher.add(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._watcher.remove(topic)

    def diagnose(self, deadline: float) -> list[Finding]:
        query = """SELECT current_setting('server_version'), current_setting('fsync'),
            current_setting('synchronous_standby_names'), (SELECT count(*) FROM pg_stat_replication)"""
        connection = self._pool.connect(deadline)
        ((version, fsync, synchronous, replicas),) = self._pool.run_on(connection, query, deadline)
        self._pool.discard(connection)
        lossy = int(replicas) and not synchronous
        return [
            Finding("version", f"PostgreSQL {version}"),
            Finding("fsync", fsync, "" if fsync == "on" else "turn it on: a power cut could repeat a token"),
            Finding(
                "replication",
                f"{replicas} standbys, {'synchronous' if synchronous else 'none synchronous'}",
                "set synchronous_standby_names, or never promote one: it could forget a grant" if lossy else "",
            ),
            Finding("waiters", "poll, because of a pooler" if connection.pooled else "are notified"),
        ]

    def disconnect(self) -> None:
        watcher = self._watcher
        self._start()
        watcher.stop()
        self._pool.disconnect()

    def forked(self) -> None:
        self._pool.forked()
        self._watcher.abandon()
        self._start()

    def _start(self) -> None:
        self._watcher = Watcher(self._keep_watches)
        self._known: dict[str, set[str]] = {}
        self._knowing = threading.Lock()

    def _hash(self, key: str) -> str:
        return hashlib.sha256(f"{self.namespace}/{key}".encode()).hexdigest()[:40]

    def _run(self, script: str, deadline: float, *, urgent: bool = False, **parameters: object) -> list[Row]:
        schema = f'"{self._schema}".'
        script = (script if script.startswith(_BEGIN) else _IMPATIENT + script).replace("public.", schema)
        try:
            try:
                return self._pool.run(script, deadline, urgent=urgent, **parameters)
            except (errors.UndefinedTable, errors.InvalidSchemaName):
                # IF NOT EXISTS fails when two transactions say it at once, and takes table locks even when they do.
                create = f"""{_BEGIN} SELECT pg_advisory_xact_lock(hashtextextended('leaderlib', 0));
                    DO $$ BEGIN IF NOT EXISTS (
                        SELECT FROM pg_tables WHERE schemaname = '{self._schema}' AND tablename LIKE 'leaderlib%'
                        HAVING count(*) FILTER (WHERE tablename ~ '_(sessions|claims|values)$') = 3)
                    THEN {SCHEMA} END IF; END $$; COMMIT"""
                self._pool.run(create.replace("public.", schema), deadline, urgent=urgent)
                return self._pool.run(script, deadline, urgent=urgent, **parameters)
        except errors.ForeignKeyViolation:
            raise SessionGone from None
        except (psycopg.ProgrammingError, psycopg.NotSupportedError) as error:
            raise ConfigError(
                f"cannot use leaderlib's tables in the PostgreSQL schema {self._schema} ({error}): let this user "
                "create them there, choose another with ?schema=, or run the SQL in docs/backends/postgresql.md"
            ) from error
        except psycopg.Error as error:
            raise Unavailable(f"PostgreSQL failed a request ({error})") from error

    def _keep_watches(self, watcher: Watcher) -> None:
        connection = self._pool.connect(now() + 5)
        try:
            # A pooler would leave the LISTEN on a server connection that it then lends to others.
            if not connection.pooled:
                return self._listen(watcher, connection)
        except psycopg.Error as error:
            raise Unavailable(f"PostgreSQL stopped notifying ({error})") from error
        finally:
            self._pool.discard(connection)
        return self._poll(watcher)

    def _listen(self, watcher: Watcher, connection: Connection) -> None:
        channels: dict[str, str] = {}
        beat, next_beat = max(self.ttl / 5, 1), 0.0
        while not watcher.stopped:
            fresh = watcher.take_fresh()
            new = {self._hash(key): key for key in map(_key, fresh)}
            script = "".join(f'LISTEN "{channel}";' for channel in new.keys() - channels.keys())
            channels |= new
            if now() >= next_beat:  # channels linger until then, as a contended key is watched again and again
                wanted = set(map(_key, watcher.topics.copy()))
                for channel in [channel for channel, key in channels.items() if key not in wanted]:
                    script += f'UNLISTEN "{channel}";'
                    del channels[channel]
                script += "SELECT"  # finds out a silent server
                next_beat = now() + beat
            if script:
                self._pool.run_on(connection, script, now() + beat)
            for channel, seat in connection.notifications():
                if key := channels.get(channel):
                    fresh.update((key, f"{key}/{seat}"))
            watcher.wake(fresh)
            watcher.sleep(next_beat - now() if channels else None, connection.socket)

    def _poll(self, watcher: Watcher) -> None:
        """One query for all topics. It wakes those that differ from what this process last learned of them."""
        query = """SELECT hash, id FROM public.leaderlib_claims WHERE hash = ANY (%(hashes)s)
            UNION ALL SELECT hash, 'value ' || xmin FROM public.leaderlib_values WHERE hash = ANY (%(hashes)s)"""
        while not watcher.stopped:
            started = now()
            changed = watcher.take_fresh()
            keys = {self._hash(key): key for key in map(_key, watcher.topics.copy())}
            with self._knowing:
                before, self._known = self._known, {key: set() for key in keys.values()}
            found: dict[str, set[str]] = {key: set() for key in keys.values()}
            for hashed, name in self._run(query, now() + 2, hashes=f"{{{','.join(keys)}}}") if keys else ():
                found[keys[hashed]].add(name)
            for key, names in found.items():
                self._learn(key, names)
                if names != (earlier := before.get(key, set())):
                    changed.update([key], (f"{key}/{name}" for name in earlier - names))
            watcher.wake(changed)
            watcher.sleep(max(_POLL, 10 * (now() - started)) if keys else None)

    def _learn(self, key: str, names: Iterable[str]) -> None:
        """Note records that a caller is shown. One that came and went between two polls would else wake nobody."""
        with self._knowing:
            if key in self._known:
                self._known[key].update(names)


def _record(row: Row) -> Record:
    return Record(row[0], int(row[1]), row[2], float(row[3]))


def _key(topic: str) -> str:
    return "/".join(topic.split("/")[:2])
