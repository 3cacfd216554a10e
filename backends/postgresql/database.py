"""Requests to leaderlib's schema: how a transaction is framed, and what the server's errors mean."""

from __future__ import annotations

import re
from collections.abc import Mapping

import psycopg
from psycopg import errors

from leaderlib.clock import seconds_left
from leaderlib.contract import Refused, SessionGone
from leaderlib.errors import ConfigError, Unavailable

from . import schema
from .connection import Row
from .pool import Pool, Priority

Parameters = Mapping[str, object]

_LONGEST_LOCK_WAIT = 2.0

# A server process that waits for a lock does not notice that its client has given up.
_IMPATIENT = "SET LOCAL lock_timeout = %(patience)s;"

# Nor does one that waits for a synchronous standby, and that wait has no timeout. So a writer first takes one of a
# few permits, which all clients share and which it keeps through its commit. The rest time out waiting for one.
_PERMITS = "greatest(current_setting('max_connections')::int / 10, 2)"
_PERMIT_CLASS = 0x6C656164  # "lead"
_TAKE_PERMIT = f"SELECT pg_advisory_xact_lock({_PERMIT_CLASS}, floor(random() * {_PERMITS})::int);"

# Whatever the server's defaults: each statement must see the latest commits, a reply must mean "on disk", and the
# warning that a standby did not confirm the commit must reach us.
_BEGIN = f"""BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL synchronous_commit = on; SET LOCAL client_min_messages = warning; {_IMPATIENT} {_TAKE_PERMIT}"""


class Database:
    """Creates the tables when they are missing. Raises only what the backend contract allows."""

    def __init__(self, pool: Pool, schema: str) -> None:
        if not re.fullmatch(r"[\w-]{1,63}", schema, re.ASCII):
            raise ConfigError("the option 'schema' must be up to 63 letters, digits, underscores and dashes")
        self._pool = pool
        self._schema = schema

    def read(
        self, query: str, parameters: Parameters, deadline: float, *, priority: Priority = Priority.ORDINARY
    ) -> list[Row]:
        """The rows of the last statement."""
        return self._run(_IMPATIENT + query, deadline, priority, parameters)[-1]

    def write(
        self,
        statements: str,
        parameters: Parameters,
        deadline: float,
        *,
        then: str = "",
        priority: Priority = Priority.ORDINARY,
    ) -> list[list[Row]]:
        """Commit the statements, and give the rows of each that has any, followed by those of the query `then`.

        Anything large belongs in `then`, since a client that stopped reading before the commit would keep the locks.
        """
        return self._run(f"{_BEGIN} {statements} COMMIT; {then}", deadline, priority, parameters)[1:]

    def _qualify(self, sql: str) -> str:
        # Not the search path, by which two users could find two sets of tables and exclude nobody.
        return sql.replace("public.", f'"{self._schema}".')

    def _run(self, script: str, deadline: float, priority: Priority, parameters: Parameters) -> list[list[Row]]:
        def run(script: str) -> list[list[Row]]:
            patience = f"{max(min(seconds_left(deadline), _LONGEST_LOCK_WAIT) * 1000, 1):.0f}ms"
            return self._pool.run(self._qualify(script), deadline, priority, patience=patience, **parameters)

        try:
            try:
                return run(script)
            except (errors.UndefinedTable, errors.InvalidSchemaName):
                run(f"{_BEGIN} {schema.CREATE} COMMIT")
                return run(script)
        except errors.ForeignKeyViolation:
            raise SessionGone from None
        except (psycopg.ProgrammingError, psycopg.NotSupportedError) as error:
            raise ConfigError(
                f"cannot use leaderlib's tables in the PostgreSQL schema {self._schema} ({error}): let this user "
                "create them there, choose another with ?schema=, or run the SQL in docs/backends/postgresql.md"
            ) from error
        except errors.DiskFull as error:
            raise Refused(f"PostgreSQL cannot write ({error}): free some of its disk") from error
        except psycopg.Error as error:
            raise Unavailable(f"PostgreSQL failed a request ({error})") from error
