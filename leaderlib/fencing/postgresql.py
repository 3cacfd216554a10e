"""SQL fences on PostgreSQL.

A resource has one fence in a database, whatever the `search_path`. 0.1.0 made a table wherever its own path showed
none, and may still be using them, so every table of that name counts and is raised. We make at most one. Any other
path gets a view of it, which 0.1.0 takes for its table.

Nothing is remembered between calls: a rollback takes a new table with it, and a pooler changes the session.
Nothing is tried that may fail, since an error would abort the caller's transaction.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from leaderlib.errors import ConfigError

from .table import COLUMNS, EXISTED, TABLE, Run, dropped, upsert

_CREATORS_LOCK = 7810756212696310894  # IF NOT EXISTS fails when two transactions say it at once
_KEEP = "leaderlib_fences_must_be_kept_so_exclude_it_from_migrations"  # a view, whose name a DROP's error shows
_TABLES_IN_A_STATEMENT = 50
_PROTECTED_IN_A_CALL = 10

# Only the schemas that need something done: there may be thousands with a view.
# A table with no index, such as a backup or a foreign table, cannot take the upsert, so it has never been a fence.
_SCHEMAS = f"""
    SELECT nspname, fences, existed AND NOT kept,
        NOT kept AND has_schema_privilege(namespace.oid, 'CREATE'),
        has_schema_privilege(namespace.oid, 'USAGE') AND has_table_privilege(fences, 'SELECT')
            AND has_table_privilege(fences, 'INSERT') AND has_table_privilege(fences, 'UPDATE')
    FROM (
        SELECT relnamespace,
            min(oid) FILTER (WHERE relname = '{TABLE}' AND relkind IN ('r', 'p') AND relhasindex) AS fences,
            bool_or(relname = '{EXISTED}') AS existed, bool_or(relname = '{_KEEP}') AS kept
        FROM pg_catalog.pg_class WHERE relname IN ('{TABLE}', '{EXISTED}', '{_KEEP}') AND relpersistence != 't'
        GROUP BY relnamespace
    ) AS found JOIN pg_catalog.pg_namespace AS namespace ON namespace.oid = relnamespace
    WHERE fences IS NOT NULL OR existed AND NOT kept"""

# A row with no name says that the path shows no fences, or ones that are newer than the transaction's snapshot.
_SURVEY = f"""{_SCHEMAS}
    UNION ALL SELECT NULL, NULL, false, false, false
    WHERE NOT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = to_regclass('{TABLE}'))
    ORDER BY 2"""

# Above READ COMMITTED, pg_class is as old as the snapshot. Looking a name up is always current.
_PROBE = f"""
    SELECT nspname FROM (
        SELECT nspname, CASE WHEN has_schema_privilege(oid, 'USAGE')
            THEN to_regclass(quote_ident(nspname) || '.{TABLE}')::oid END AS fences
        FROM pg_catalog.pg_namespace WHERE nspname !~ '^pg_'
    ) AS found WHERE pg_relation_filenode(fences) IS NOT NULL ORDER BY fences"""

# `public` comes first, since one view there serves every tenant whose path has it.
_HOME = """SELECT name FROM unnest(current_schemas(false)) WITH ORDINALITY AS path (name, position)
    WHERE name !~ '^pg_' AND has_schema_privilege(name, 'CREATE') ORDER BY name != 'public', position LIMIT 1"""

_MAY_CREATE_IN_PUBLIC = """SELECT 1 FROM pg_catalog.pg_namespace
    WHERE nspname = 'public' AND has_schema_privilege(oid, 'CREATE') AND has_schema_privilege(oid, 'USAGE')"""

# A session hears of others' new tables when it takes a lock that it does not hold. The rollback drops this one again.
_CATCH_UP = """DO $$BEGIN
    PERFORM FROM pg_catalog.pg_am; RAISE 'undo'; EXCEPTION WHEN raise_exception THEN END$$"""

_VIEW_ON_PATH = f"""SELECT nspname FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace AS namespace
    ON namespace.oid = relnamespace WHERE pg_class.oid = to_regclass('{TABLE}') AND relpersistence != 't'"""

_HIDDEN = """SELECT nspname FROM pg_catalog.pg_namespace
    WHERE nspname !~ '^pg_' AND NOT has_schema_privilege(oid, 'USAGE') LIMIT 1"""


class _Schema(NamedTuple):
    name: str
    table: int | None
    dropped: bool
    unprotected: bool
    """And this role could protect it."""
    usable: bool


def raise_fence(run: Run, resource: str, token: int) -> int:
    """Raise the resource's fence to `token`, lock it, and return the highest token that it has seen."""
    schemas, on_path = _survey(run)
    names = [schema.name for schema in schemas]
    if not (names and on_path):
        names = _set_up(run, names)
    elif unprotected := [schema.name for schema in schemas if schema.unprotected]:
        _protect_if_free(run, unprotected[:_PROTECTED_IN_A_CALL])
    highest = token
    for start in range(0, len(names), _TABLES_IN_A_STATEMENT):  # always in one order, so that writers cannot deadlock
        batch = names[start : start + _TABLES_IN_A_STATEMENT]
        steps = ", ".join(f"t{n} AS ({upsert(_quote(name))} RETURNING token)" for n, name in enumerate(batch))
        results = " UNION ALL ".join(f"SELECT token FROM t{n}" for n in range(len(batch)))
        highest = max(highest, *(row[0] for row in run(f"WITH {steps} {results}", (resource, token) * len(batch))))
    return highest


def _survey(run: Run) -> tuple[list[_Schema], bool]:
    """The schemas that have a fence table, and whether the search path shows fences. Raises ConfigError."""
    rows = run(_SURVEY, ())
    schemas = [_Schema(*row) for row in rows if row[0] is not None]
    if lost := [_quote(schema.name) for schema in schemas if schema.dropped]:
        raise dropped(lost, "SEQUENCE")
    if closed := [_quote(schema.name) for schema in schemas if not schema.usable]:
        role = _quote(run("SELECT current_user", ())[0][0])
        raise ConfigError(
            f"this role may not use {len(closed)} of the database's fence tables, where a higher token may be: run "
            f"GRANT USAGE ON SCHEMA {closed[0]} TO {role}; "
            f"GRANT SELECT, INSERT, UPDATE ON {closed[0]}.{TABLE} TO {role}"
        )
    return schemas, len(schemas) == len(rows)


def _set_up(run: Run, known: list[str]) -> list[str]:
    """Make the table, or a view of it on the search path. Returns the schemas that have a table."""
    home = next((row[0] for row in run(_HOME, ())), None)
    if known and not home and not _is_visible(run):  # nor could 0.1.0 make a table of its own here
        return known
    run(f"SELECT pg_advisory_xact_lock({_CREATORS_LOCK})", ())
    run(_CATCH_UP, ())
    names = [schema.name for schema in _survey(run)[0]]
    if run("SELECT current_setting('transaction_isolation') IN ('repeatable read', 'serializable')", ())[0][0]:
        names += [name for (name,) in run(_PROBE, ()) if name not in names]
        if not names:
            _check_all_were_probed(run)
    if not names:  # what the path shows may be the application's own view
        names = [name for (name,) in run(_VIEW_ON_PATH, ())] or [_create_table(run, home)]
    if home and not _is_visible(run):
        run(f"CREATE VIEW {_quote(home)}.{TABLE} AS SELECT resource, token FROM {_quote(names[0])}.{TABLE}", ())
        _protect(run, home)
    return names


def _create_table(run: Run, home: str | None) -> str:
    """In `public` if possible, even off the path: a tenant's schema would take everyone's fences when it is dropped."""
    schema = "public" if run(_MAY_CREATE_IN_PUBLIC, ()) else home
    if not schema:
        raise ConfigError(
            f"the database has no table {TABLE}, and this role may create none on its search_path. If a migration "
            f"dropped it, restore it or stop every holder. Else run CREATE TABLE {TABLE} {COLUMNS}, "
            "and grant SELECT, INSERT and UPDATE on it"
        )
    run(f"CREATE TABLE IF NOT EXISTS {_quote(schema)}.{TABLE} {COLUMNS}", ())
    _protect(run, schema)
    return schema


def _is_visible(run: Run) -> bool:
    return bool(run(f"SELECT to_regclass('{TABLE}') IS NOT NULL", ())[0][0])


def _check_all_were_probed(run: Run) -> None:
    if rows := run(_HIDDEN, ()):
        raise ConfigError(
            f"above READ COMMITTED this role cannot see whether the schema {_quote(rows[0][0])} has just been given "
            f"fences: call fence_sql once at READ COMMITTED, or run CREATE TABLE {TABLE} {COLUMNS}"
        )


def _protect_if_free(run: Run, names: list[str]) -> None:
    if run(f"SELECT pg_try_advisory_xact_lock({_CREATORS_LOCK})", ())[0][0]:
        for name in names:
            _protect(run, name)


def _protect(run: Run, name: str) -> None:
    """Make a DROP of the schema's fences fail, and one with CASCADE leave evidence."""
    schema = _quote(name)
    run(
        f"""DO $$BEGIN
            CREATE VIEW {schema}.{_KEEP} AS SELECT 1 AS kept FROM {schema}.{TABLE} WHERE false;
            CREATE SEQUENCE {schema}.{EXISTED};
        EXCEPTION WHEN duplicate_table OR insufficient_privilege THEN END$$""",
        (),
    )


def _quote(name: str) -> str:
    """An identifier with no % for a driver to read, and no $$."""
    escaped = re.sub(r"[%$\\]", lambda match: f"\\{ord(match[0]):04x}", name)
    return ("U&" if escaped != name else "") + '"{}"'.format(escaped.replace('"', '""'))
