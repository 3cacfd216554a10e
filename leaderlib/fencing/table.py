"""The table of SQL fences, as it is in every database."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from leaderlib.errors import ConfigError

Run = Callable[[str, tuple[object, ...]], Sequence[Sequence[Any]]]
"""Runs a statement in the caller's transaction, with `%s` for each parameter, and returns its rows."""

TABLE = "leaderlib_fences"
COLUMNS = "(resource TEXT PRIMARY KEY, token BIGINT NOT NULL)"
EXISTED = "leaderlib_fences_existed"
"""An object that is no table, so that a migration which drops the fences leaves evidence of them."""


def upsert(schema: str) -> str:
    """Raises one resource's token, and locks its row. Its parameters are the resource and the token."""
    return f"""INSERT INTO {schema}.{TABLE} AS fence (resource, token) VALUES (%s, %s) ON CONFLICT (resource)
        DO UPDATE SET token = CASE WHEN fence.token > excluded.token THEN fence.token ELSE excluded.token END"""


def dropped(schemas: Sequence[str], kind: str) -> ConfigError:
    evidence = ", ".join(f"{schema}.{EXISTED}" for schema in schemas[:20])
    return ConfigError(
        f"{schemas[0]}.{TABLE} was dropped, as by a migration, so a stale token would pass: hide the tables named "
        f"leaderlib_* from the migration tool, restore the rows or stop every holder, and run DROP {kind} {evidence}"
    )
