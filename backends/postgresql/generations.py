"""Noticing that the database may have forgotten a grant, and starting a new generation when it has.

One row records the current generation, and the server's *state* when that was last checked: when it started, which
tells it from any other server, and the file of the claims.

Every grant and renewal is conditional on that row and that state, on the server's side, since a pooler can lead an
open connection to another server. The first client to notice a change works out whether anything may have been lost.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import NamedTuple, Self

from psycopg import errors

from leaderlib import records
from leaderlib.contract import Silence
from leaderlib.errors import ConfigError, LeaderlibError

from . import schema
from .database import Database
from .pool import Priority

_TIMELINE = "left(pg_walfile_name('0/1'), 8)"
_STARTED = "(extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint"
_CLAIMS_FILE = "pg_relation_filepath('public.leaderlib_claims')"
_STATE = f"concat({_STARTED}, ' ', current_setting('fsync'), ' ', {_CLAIMS_FILE})"
_SEQUENCE = "pg_get_serial_sequence('public.leaderlib_claims', 'token')"
_RECORD = "public.leaderlib_values WHERE hash = 'generation'"

IS_CURRENT = f"EXISTS (SELECT FROM {_RECORD} AND key = concat(%(generation)s, ' ', {_STATE}))"
IS_UNCHANGED = f"EXISTS (SELECT FROM {_RECORD} AND key = %(era)s AND key = concat(%(generation)s, ' ', {_STATE}))"
CURRENT = f"SELECT value FROM {_RECORD} AND substr(key, strpos(key, ' ') + 1) = {_STATE}"
GUARD = f"(SELECT (value::jsonb ->> 'guard')::float8 FROM {_RECORD})"

RAISE_AGE = f"""
    UPDATE public.leaderlib_values SET value = jsonb_set(value::jsonb, '{{age}}', %(age)s)::text
    WHERE hash = 'generation' AND (value::jsonb ->> 'age')::float8 < %(age)s AND {IS_UNCHANGED};"""

RECORD_SILENCE = f"""
    UPDATE public.leaderlib_values SET value = jsonb_set(value::jsonb, '{{silence}}', %(silence)s)::text
    WHERE hash = 'generation' AND {IS_UNCHANGED};"""

# Without the right to read the sequence, the only way to learn where it stands is to draw from it.
_DRAW = """
    SAVEPOINT probe;
    INSERT INTO public.leaderlib_sessions VALUES (%(id)s, '0', now());
    INSERT INTO public.leaderlib_claims (hash, seat, namespace, key, id, session, data)
    VALUES (%(id)s, '', '', '', '', %(id)s, '')
    RETURNING token, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint;
    ROLLBACK TO probe;"""

_HISTORY = f"""
    'history', concat_ws(' ',
        (pg_control_system()).system_identifier, {_TIMELINE},
        CASE WHEN current_setting('fsync') = 'off' THEN {_STARTED} END),
    'steady_for', extract(epoch FROM clock_timestamp() - CASE
        WHEN {_TIMELINE} = '00000001' AND current_setting('fsync') = 'on' THEN NULL
        WHEN {_TIMELINE} = '00000001' OR pg_last_wal_replay_lsn() IS NULL THEN pg_postmaster_start_time()
        ELSE (
            SELECT CASE WHEN upper(lpad(to_hex(timeline_id), 8, '0')) = {_TIMELINE}
                THEN greatest(checkpoint_time + '1 s', pg_postmaster_start_time()) ELSE clock_timestamp() END
            FROM pg_control_checkpoint())
        END)"""

# Some hosted servers, such as Aurora, refuse those functions. Then every start counts as a loss.
_HIDDEN_HISTORY = f"'history', {_STARTED}::text, 'steady_for', 0"

_FACTS = f"""
    SELECT json_build_object(
        {{history}},
        'record', (SELECT value FROM {_RECORD}),
        'state', {_STATE},
        'tables', concat_ws(' ', (SELECT oid FROM pg_database WHERE datname = current_database()), {schema.TABLE_IDS}),
        'file', {_CLAIMS_FILE},
        'claimants', ARRAY(SELECT DISTINCT split_part(session, '.', 2) FROM public.leaderlib_claims),
        'unbound_ttl', (
            SELECT coalesce(max(extract(epoch FROM ttl)), 0) FROM public.leaderlib_sessions WHERE strpos(id, '.') = 0),
        'replaced', EXISTS (
            SELECT FROM pg_sequence WHERE seqrelid = to_regclass('{schema.MARKER}') AND seqstart <> {schema.TABLE_IDS}),
        'emptied', NOT EXISTS (SELECT FROM public.leaderlib_values) AND (
            SELECT relfilenode <> oid OR pg_stat_get_tuples_deleted(oid) > 0
            FROM pg_class WHERE oid = 'public.leaderlib_values'::regclass),
        'protected', to_regclass('{schema.VIEW}') IS NOT NULL AND to_regclass('{schema.MARKER}') IS NOT NULL,
        'may_create', has_schema_privilege((parse_ident('public.any'))[1], 'CREATE'),
        'may_advance', has_sequence_privilege({_SEQUENCE}, 'UPDATE'))"""

# The row's lock orders rivals, and only the one whose facts still hold moves the sequence.
_REPLACE = f"""
    INSERT INTO public.leaderlib_values AS old SELECT 'generation', '', %(era)s, %(record)s WHERE {_STATE} = %(state)s
    ON CONFLICT (hash) DO UPDATE SET key = excluded.key, value = excluded.value WHERE old.value = %(before)s
    RETURNING CASE WHEN %(floor)s > 0::bigint
        THEN setval({_SEQUENCE}, greatest(%(floor)s, nextval({_SEQUENCE}))) END;"""

_REFUSED_FUNCTION = (
    errors.InsufficientPrivilege,
    errors.FeatureNotSupported,
    errors.ObjectNotInPrerequisiteState,
    errors.UndefinedFunction,
)

_UNSEEN_TOKENS = 10**10
"""More than a lagging standby can have missed."""


class Facts(NamedTuple):
    """What the server shows to any user of the tables."""

    record: str | None
    state: str
    history: str
    """Differs after a promotion, a recovery to a point in time, or a restart with fsync off."""
    tables: str
    """Differs after a drop, or a restore from a dump."""
    file: str
    """Differs after TRUNCATE, and after the harmless VACUUM FULL."""
    claimants: list[str]
    """The generations of the sessions that have claims."""
    unbound_ttl: float
    """The longest among the sessions of leaderlib 0.1, which belong to no generation and have no restart guard."""
    replaced: bool
    emptied: bool
    steady_for: float | None
    """At least this long has passed since the server could last lose a commit. None if it never could."""
    protected: bool
    may_create: bool
    may_advance: bool


class Generation(NamedTuple):
    """A stretch of time in which the tables have lost nothing."""

    id: str
    state: str
    history: str
    tables: str
    file: str
    guard: float
    """The largest restart guard of its sessions. No lease outlasts that."""
    offset: int = 0
    """What its sessions add to the sequence's numbers, where the user may not move the sequence itself."""
    cause: str = ""
    wait: float = 0
    """It grants nothing until it has this age."""
    age: float = 0
    silence: Silence = Silence()

    @classmethod
    def parse(cls, record: str) -> Self:
        texts = dict.fromkeys(("id", "state", "history", "tables", "file", "cause"), str)
        numbers = dict.fromkeys(("guard", "wait", "age"), (int, float))
        try:
            fields = records.read(record, **texts, **numbers, offset=int, silence=[(int, float)])
        except records.Unreadable as error:
            raise ConfigError(
                f"the row 'generation' of leaderlib_values cannot be read ({error}): upgrade leaderlib, or if the row "
                "is damaged, stop every holder and delete it"
            ) from None
        fields["silence"] = Silence(*fields["silence"][:2])
        return cls(**fields)

    @property
    def era(self) -> str:
        """Also changes at a restart, after which transaction ids may be drawn again."""
        return f"{self.id} {self.state}"

    @property
    def wait_left(self) -> float:
        return max(self.wait - self.age, 0)

    def new_session(self) -> str:
        return f"{os.urandom(16).hex()}.{self.id}.{self.offset}"


def generation_of(session: str) -> str:
    return session.partition(".")[2].partition(".")[0]


def offset_of(session: str) -> int:
    return int(session.partition(".")[2].partition(".")[2] or 0)


class Generations:
    """One client's view of the record."""

    def __init__(self, database: Database, guard: float) -> None:
        self._database = database
        self.guard = guard
        self.latest: Generation | None = None
        """Perhaps outdated."""

    def current(self, deadline: float, priority: Priority = Priority.ORDINARY) -> Generation:
        """Brings the record up to date, if the server's state has changed or our guard is not in it."""
        while True:
            for (record,) in self._database.read(CURRENT, {}, deadline, priority=priority):
                if (generation := Generation.parse(record)).guard >= self.guard:
                    self.latest = generation
                    return generation
            self._update(deadline, priority)

    def facts(self, deadline: float, priority: Priority = Priority.ORDINARY) -> Facts:
        try:
            rows = self._database.read(_FACTS.format(history=_HISTORY), {}, deadline, priority=priority)
        except LeaderlibError as error:
            if not isinstance(error.__cause__, _REFUSED_FUNCTION):
                raise
            rows = self._database.read(_FACTS.format(history=_HIDDEN_HISTORY), {}, deadline, priority=priority)
        return Facts(**json.loads(rows[0][0]))

    def _update(self, deadline: float, priority: Priority) -> None:
        facts = self.facts(deadline, priority)
        if not facts.protected and facts.may_create:
            with suppress(ConfigError):  # half of it is another user's, which `doctor` reports
                self._database.write(schema.PROTECT, {}, deadline, priority=priority)
        ((row,),) = self._database.write(_DRAW, {"id": os.urandom(16).hex()}, deadline, priority=priority)
        drawn, microseconds = map(int, row)
        old = Generation.parse(facts.record) if facts.record else None
        # Tokens are drawn far more slowly than microseconds pass, so the clock is ahead of any that were lost.
        last_token = drawn + (old.offset if old else 0)
        floor = microseconds if microseconds > last_token else last_token + _UNSEEN_TOKENS
        new = self._successor(old, facts, floor - drawn)
        if old and old.id == new.id:  # even a plain restart may have been from a copy of the files
            floor = 0 if old.state == new.state else microseconds
        fields = {
            "era": new.era,
            "state": new.state,
            "record": json.dumps({"v": 1} | new._asdict()),
            "before": facts.record,
            "floor": floor - new.offset if facts.may_advance else 0,
        }
        self._database.write(_REPLACE, fields, deadline, priority=priority)

    def _successor(self, old: Generation | None, facts: Facts, jump: int) -> Generation:
        cause = _loss_since(old, facts) if old else self._loss_of_record(facts)
        if old and not cause:
            return old._replace(state=facts.state, file=facts.file, guard=max(old.guard, self.guard), silence=Silence())
        new = Generation(os.urandom(8).hex(), facts.state, facts.history, facts.tables, facts.file, self.guard)
        if not cause:
            return new
        earlier = old or self.latest or new
        # Leaderlib 0.1 adds no offset, so beside it a first one would make tokens fall at every other grant.
        needs_offset = not facts.may_advance and (earlier.offset or not facts.unbound_ttl)
        wait = max(self.guard, earlier.guard, earlier.wait_left, facts.unbound_ttl)
        return new._replace(cause=cause, wait=wait, offset=jump if needs_offset else 0)

    def _loss_of_record(self, facts: Facts) -> str:
        """Why tables with no record may be in use all the same, or "" for a first use."""
        if facts.replaced:
            return _REPLACED
        if facts.emptied:
            return _EMPTIED
        if facts.steady_for is not None and facts.steady_for < self.guard:
            return _REWOUND
        return "leaderlib's tables have lost their contents, with any job history" if self.latest else ""


_REWOUND = "PostgreSQL may have lost commits, by a promotion, a recovery or a restart with fsync off"
_REPLACED = "leaderlib's tables were dropped or restored, with any job history (exclude them from migrations)"
_EMPTIED = "leaderlib's tables were emptied, perhaps with their job history"


def _loss_since(old: Generation, facts: Facts) -> str:
    if facts.state != old.state and facts.history != old.history:
        return _REWOUND
    if facts.tables != old.tables:
        return _REPLACED
    # The generation has claimed nothing since the file changed, so any claim of its own has survived the change.
    return _EMPTIED if facts.file != old.file and old.id not in facts.claimants else ""
