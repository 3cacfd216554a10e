"""Fences make a resource refuse a holder that has been replaced, even one that does not know it yet.

Each remembers the highest token seen for a resource, atomically with the write, and raises `StaleToken` for a lower
one. An equal token passes. The clients are the caller's own: this module imports none of their libraries.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from leaderlib.errors import ConfigError, StaleToken

__all__ = ["FileFence", "RedisFence", "fence_sql"]

_CREATE = "CREATE TABLE IF NOT EXISTS leaderlib_fences (resource TEXT PRIMARY KEY, token BIGINT NOT NULL)"
_RAISE = """INSERT INTO leaderlib_fences AS fence (resource, token) VALUES (%s, %s) ON CONFLICT (resource)
    DO UPDATE SET token = CASE WHEN fence.token > excluded.token THEN fence.token ELSE excluded.token END"""

_Run = Callable[[str, tuple[object, ...]], Sequence[Sequence[Any]]]


def fence_sql(connection: Any, resource: str, token: int) -> None:
    """Raise StaleToken if `resource` has seen a larger token; else hold its fence until the transaction ends.

    Call it inside the transaction that makes the write, and let StaleToken roll that back. `connection` is one of
    sqlite3, psycopg, SQLAlchemy (or a Session) or Django, on SQLite or PostgreSQL. Raises ConfigError in autocommit
    mode outside a transaction, where another holder could come between the check and the write.
    """
    _check_resource(resource)
    _check_token(token)
    driver, run = _unwrap(connection)
    highest = (_raise_on_sqlite if _is(driver, "sqlite3.Connection") else _raise_on_postgresql)(
        driver, run, (resource, token)
    )
    if highest > token:
        raise _stale(resource, token, highest)


def _unwrap(connection: Any) -> tuple[Any, _Run]:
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
            statement = statement.replace("%s", "?")
        if _is(connection, "sqlalchemy.Connection"):
            result = connection.exec_driver_sql(statement, parameters)
            return list(result) if result.returns_rows else []
        cursor = connection.cursor()
        try:
            if not wrapped and not _is(driver, "psycopg2.connection"):  # the caller's may make anything of a row
                cursor.row_factory = None if _is(driver, "sqlite3.Connection") else lambda _: tuple
            cursor.execute(statement, parameters)
            rows = cursor.fetchall() if re.search("^SELECT|RETURNING", statement) else []
            return [tuple(row.values()) if isinstance(row, dict) else row for row in rows]
        finally:
            cursor.close()

    return driver, run


def _raise_on_sqlite(driver: Any, run: _Run, fence: tuple[str, int]) -> int:
    if not driver.in_transaction and (driver.isolation_level is None or getattr(driver, "autocommit", None) is True):
        raise _no_transaction()
    # Write first: a transaction that has read is refused the write lock at once, without waiting for it.
    try:
        run(_RAISE, fence)
    except Exception as error:
        if "no such table" not in str(error):
            raise
        run(_CREATE, ())
        run(_RAISE, fence)
    return int(run("SELECT token FROM leaderlib_fences WHERE resource = %s", fence[:1])[0][0])


def _raise_on_postgresql(driver: Any, run: _Run, fence: tuple[str, int]) -> int:
    if driver.autocommit and driver.info.transaction_status == 0:  # idle
        raise _no_transaction()
    # Asked every time, since a rollback takes a new table with it, and an error would abort the caller's work.
    # The lock is for creators only: IF NOT EXISTS fails when two transactions say it at once.
    if run("SELECT pg_advisory_xact_lock(7810756212696310894) WHERE to_regclass('leaderlib_fences') IS NULL", ()):
        run(_CREATE, ())
    return int(run(f"{_RAISE} RETURNING token", fence)[0][0])


def _no_transaction() -> ConfigError:
    return ConfigError(
        "fence_sql was called in autocommit mode, where the check and the write are not atomic: "
        "put both in one transaction"
    )


class RedisFence:
    """Guards commands on a blocking redis-py client. On a cluster, give `resource` the hash tag of their keys."""

    # Lua's numbers are doubles, which confuse tokens above 2**53. So compare the digits.
    _SCRIPT = """
        local highest, token = redis.call('GET', KEYS[1]), ARGV[1]
        if highest and (#highest > #token or (#highest == #token and highest > token)) then return {0, highest} end
        if highest ~= token then redis.call('SET', KEYS[1], token) end
        return {1, redis.call(unpack(ARGV, 2))}"""

    def __init__(self, client: Any, resource: str) -> None:
        _check_resource(resource)
        if ".asyncio." in type(client).__module__ or hasattr(client, "execute") or not hasattr(client, "evalsha"):
            raise TypeError("RedisFence needs a blocking Redis client: an asyncio one or a pipeline defers the answer")
        self.resource = resource
        self._script = client.register_script(self._SCRIPT)

    def execute(self, token: int, *command: str | bytes | float) -> Any:
        """Run one command and return the server's raw reply, or raise StaleToken and run nothing."""
        _check_token(token)
        if not command:
            raise ValueError('give a command, as in execute(token, "SET", "key", "value")')
        passed, reply = self._script(keys=[f"leaderlib-fence:{self.resource}"], args=[str(token), *command])
        if not passed:
            raise _stale(self.resource, token, int(reply))
        return reply


class FileFence:
    """Guards the replacement of one file. It takes no lock, so a frozen writer cannot block its successor.

    Beside the file is a folder with an empty *mark* named by the highest token, and each writer's *draft*. A writer
    makes its draft and its mark, looks for a higher mark, deletes lower drafts, and renames its own into place. Of
    two writers, then, either the lower sees the higher's mark, or the higher deletes its draft before writing.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()  # so that every symbolic link to the file meets the same fence
        self._folder = self.path.with_name(f".{self.path.name}.fence")

    def write(self, data: bytes | str, token: int) -> None:
        """Replace the file with `data` (text as UTF-8), atomically and durably, or raise StaleToken."""
        _check_token(token)
        if not isinstance(data, str | bytes | bytearray | memoryview):
            raise TypeError(f"the data must be bytes or str, not {type(data).__name__}")
        content = data.encode() if isinstance(data, str) else memoryview(data)
        self._folder.mkdir(exist_ok=True)
        self._entries(token)
        draft = self._folder / f"{token}.{os.urandom(8).hex()}"
        try:
            with draft.open("xb") as file:
                with suppress(FileNotFoundError):
                    os.fchmod(file.fileno(), stat.S_IMODE(self.path.stat().st_mode))
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.close(os.open(self._folder / str(token), os.O_CREAT | os.O_RDONLY, 0o666))
            _sync(self._folder)  # the mark must reach the disk before the data that it protects
            _sync(self.path.parent)
            lower = [name for name, number in self._entries(token).items() if number < token]
            # Drafts go before marks: a listing that is under way may miss both the old mark and the new one.
            for name in sorted(lower, key=str.isdigit):
                (self._folder / name).unlink(missing_ok=True)
            try:
                os.replace(draft, self.path)
            except FileNotFoundError:
                self._entries(token)
                raise
        finally:
            draft.unlink(missing_ok=True)
        _sync(self.path.parent)

    def _entries(self, token: int) -> dict[str, int]:
        """The token of each mark and draft. Raises StaleToken if a mark is above `token`."""
        names = (name for name in os.listdir(self._folder) if re.fullmatch(r"[0-9]+(\.\w+)?", name))
        entries = {name: int(name.partition(".")[0]) for name in names}
        highest = max((number for name, number in entries.items() if name.isdigit()), default=0)
        if highest > token:
            raise _stale(str(self.path), token, highest)
        return entries


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is(value: object, *classes: str) -> bool:
    """`isinstance` for classes named `package.Class`, without importing the package."""
    return any(f"{base.__module__.partition('.')[0]}.{base.__name__}" in classes for base in type(value).__mro__)


def _check_resource(resource: str) -> None:
    if not isinstance(resource, str):
        raise TypeError(f"a resource is named by text, not {type(resource).__name__}")
    if not 0 < len(resource.encode()) <= 1024:
        raise ValueError("a resource's name must have from 1 to 1,024 bytes")


def _check_token(token: int) -> None:
    if isinstance(token, bool) or not isinstance(token, int):
        raise TypeError(f"a token is an int, such as lease.token, not {type(token).__name__}")
    if not 0 < token < 2**63:
        raise ValueError(f"a token is between 1 and 2**63 - 1, not {token}")


def _stale(resource: str, token: int, highest: int) -> StaleToken:
    return StaleToken(f"{resource!r} refused token {token}, having seen {highest}: another holder has taken over")
