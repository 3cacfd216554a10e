"""The fence for SQL databases, through whichever layer the application uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from leaderlib.errors import ConfigError

from . import postgresql, sqlite
from .table import Run
from .tokens import check_resource, check_token, stale


def fence_sql(connection: Any, resource: str, token: int) -> None:
    """Raise StaleToken if `resource` has seen a larger token; else hold its fence until the transaction ends.

    Call it inside the transaction that makes the write, and let StaleToken roll that back. `connection` is one of
    sqlite3, psycopg, SQLAlchemy (or a Session) or Django, on SQLite or PostgreSQL. Raises ConfigError in autocommit
    mode outside a transaction, where another holder could come between the check and the write; if the fences were
    dropped; and if the connection may not use every fence table in the database.
    """
    check_resource(resource)
    check_token(token)
    driver, run = _unwrap(connection)
    if _is(driver, "sqlite3.Connection"):
        raise_fence = sqlite.raise_fence
        autocommit = driver.isolation_level is None or getattr(driver, "autocommit", None) is True
        atomic = driver.in_transaction or not autocommit
    else:
        raise_fence = postgresql.raise_fence
        atomic = not driver.autocommit or driver.info.transaction_status != 0  # idle
    if not atomic:
        raise ConfigError(
            "fence_sql was called in autocommit mode, where the check and the write are not atomic: "
            "put both in one transaction"
        )
    highest = raise_fence(run, resource, token)
    if highest > token:
        raise stale(resource, token, highest)


def _unwrap(connection: Any) -> tuple[Any, Run]:
    """The driver's own connection, and a way to run SQL through the caller's layer, with its errors and its hooks."""
    if _is(connection, "sqlalchemy.Session", "sqlalchemy.scoped_session"):
        connection = connection.connection()
    if _is(connection, "sqlalchemy.Connection"):
        driver = connection.connection.driver_connection
    elif _is(connection, "django.BaseDatabaseWrapper", "django.ConnectionProxy"):
        connection.ensure_connection()
        driver = connection.connection
    else:
        driver = connection
    wrapped = driver is not connection
    if not _is(driver, "sqlite3.Connection", "psycopg.Connection", "psycopg2.connection") and not (
        wrapped and _is(driver, "psycopg.AsyncConnection")  # under SQLAlchemy's run_sync
    ):
        raise TypeError(
            "fence_sql needs a blocking sqlite3, psycopg, SQLAlchemy or Django connection to SQLite or PostgreSQL, "
            f"not {type(driver).__module__}.{type(driver).__name__}"
        )

    def run(statement: str, parameters: tuple[object, ...]) -> Sequence[Sequence[Any]]:
        if _is(driver, "sqlite3.Connection") and not hasattr(connection, "vendor"):  # Django translates by itself
            statement = statement % (("?",) * len(parameters))
        if _is(connection, "sqlalchemy.Connection"):
            result = connection.exec_driver_sql(statement, parameters)
            return list(result) if result.returns_rows else []
        cursor = connection.cursor()
        try:
            if not wrapped and not _is(driver, "psycopg2.connection"):  # the caller's may make anything of a row
                cursor.row_factory = None if _is(driver, "sqlite3.Connection") else lambda _: tuple
            cursor.execute(statement, parameters)
            rows = cursor.fetchall() if cursor.description else []
            return [tuple(row.values()) if isinstance(row, dict) else row for row in rows]
        finally:
            cursor.close()

    return driver, run


def _is(value: object, *classes: str) -> bool:
    """`isinstance` for classes named `package.Class`, without importing the package."""
    return any(f"{base.__module__.partition('.')[0]}.{base.__name__}" in classes for base in type(value).__mro__)
