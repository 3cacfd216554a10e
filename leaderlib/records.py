"""The stored format: how names become keys, and what a record holds. Two releases must agree on it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote

from leaderlib.contract import Record
from leaderlib.holder import Holder

FORMAT = 1
MAX_NAME_BYTES = 1024
MAX_VALUE_BYTES = 16 * 1024

_is_plain = re.compile(r"[\w-][\w.-]{0,1023}", re.ASCII).fullmatch


def check_text(text: str, what: str, most_bytes: int) -> str:
    """Returns `text`. Raises TypeError or ValueError, naming `what`."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"{what} must be valid Unicode, but has a lone surrogate at index {error.start}") from None
    if size > most_bytes:
        raise ValueError(f"{what} must be at most {most_bytes:,} bytes as UTF-8, not {size:,}")
    return text


def encode(name: str, what: str = "a name") -> str:
    """The key segment for `name`. No two names share one, and no service reads one as a path."""
    if type(name) is str and _is_plain(name):
        return name
    if not check_text(name, what, MAX_NAME_BYTES):
        raise ValueError(f"{what} must not be empty")
    segment = quote(name, safe="").replace("~", "%7E")
    return "%2E" + segment[1:] if segment[0] == "." else segment


def name_of(key: str) -> str:
    return unquote(key.partition("/")[2])


def dump(**fields: object) -> str:
    """Versioned ASCII JSON."""
    return json.dumps({"v": FORMAT, **fields}, separators=(",", ":"))


def parse(data: str | None) -> dict[str, Any]:
    """The fields of a record or a value; none if something else wrote it."""
    try:
        fields = json.loads(data or "{}")
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}


def alive(found: Iterable[Record]) -> list[Record]:
    """Those to report. With no witness about, a dead process's would otherwise be listed for ever."""
    return [record for record in found if not record.overdue]


def holder_of(record: Record) -> Holder:
    fields = parse(record.data)
    return Holder(str(fields.get("identity", "unknown")), record.token, str(fields.get("value", "")))
