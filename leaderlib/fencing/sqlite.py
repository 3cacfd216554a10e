"""SQL fences on SQLite.

The write may go to any attached database, and another connection may have that one as its `main`. So each has a fence
table, and all of them count. `temp` has none, since nobody else can see it.
"""

from __future__ import annotations

from .table import COLUMNS, EXISTED, TABLE, Run, dropped, upsert
from .tokens import unreadable

_INTACT = "leaderlib_fences_intact"  # a trigger, which goes when its table does
_MARKS = EXISTED, _INTACT


def raise_fence(run: Run, resource: str, token: int) -> int:
    """Raise the resource's fence to `token`, lock it, and return the highest token that it has seen."""
    names = [name for _, name, _ in run("PRAGMA database_list", ()) if name != "temp"]
    highest = token
    read_only = []
    for name in names:
        schema = '"{}"'.format(name.replace('"', '""').replace("%", "%%"))
        try:
            _raise_in(run, schema, resource, token)
        except Exception as error:
            read_only.append(name)  # nothing can be written there, so it needs no fence
            if "readonly database" not in str(error) or read_only == names:
                raise
        else:
            _check_not_dropped(run, schema)
            ((found,),) = run(f"SELECT token FROM {schema}.{TABLE} WHERE resource = %s", (resource,))
            if not isinstance(found, int):  # SQLite lets any column hold text, which the upsert ranks above a number
                raise unreadable(resource, found)
            highest = max(highest, found)
    return highest


def _raise_in(run: Run, schema: str, resource: str, token: int) -> None:
    # Write first: a transaction that has read is refused the write lock at once, without waiting for it.
    try:
        run(upsert(schema), (resource, token))
    except Exception as error:
        if "no such table" not in str(error):
            raise
        run(f"CREATE TABLE IF NOT EXISTS {schema}.{TABLE} {COLUMNS}", ())
        run(upsert(schema), (resource, token))


def _check_not_dropped(run: Run, schema: str) -> None:
    """SQLite cannot refuse a DROP TABLE. But a view without the trigger shows that there was one."""
    marks = {name for (name,) in run(f"SELECT name FROM {schema}.sqlite_master WHERE name IN (%s, %s)", _MARKS)}
    if EXISTED not in marks:
        trigger = f"{schema}.{_INTACT} BEFORE DELETE ON {TABLE} WHEN 0 BEGIN SELECT 1; END"
        run(f"CREATE TRIGGER IF NOT EXISTS {trigger}", ())
        run(f"CREATE VIEW {schema}.{EXISTED} AS SELECT 1 AS existed", ())
    elif _INTACT not in marks:
        raise dropped([schema], "VIEW")
