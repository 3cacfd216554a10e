"""The stored format: how names become keys, and what a record holds. Two releases must agree on it."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote

from leaderlib.contract import Record
from leaderlib.errors import ConfigError
from leaderlib.holder import Holder

FORMAT = 1
MAX_NAME_BYTES = 1024
MAX_VALUE_BYTES = 16 * 1024

KEY = re.compile(r"[\w-]+/[\w%-][\w%.-]{0,3200}", re.ASCII)

_is_plain = re.compile(r"[\w-][\w.-]{0,1023}", re.ASCII).fullmatch


class Unreadable(ConfigError):
    """Stored data that this release does not understand. It is never overwritten, nor taken for absent."""


class LaterFormat(Unreadable):
    """A later release wrote it, and may still be using it."""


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


def read(data: str, **shapes: object) -> dict[str, Any]:
    """The fields that `shapes` names, and no others. Raises Unreadable, whose text is only the cause.

    A shape is a JSON type, `[shape]`, `{shape: shape}`, a pattern for a string, or a tuple of alternatives.
    A field whose alternatives include None may be absent or null, and is then left out.
    """
    fields = _load(data)
    if type(version := fields.get("v")) is not int or version < FORMAT:
        raise Unreadable("leaderlib did not write it")
    if version > FORMAT:
        raise LaterFormat(f"a later release of leaderlib wrote it, in version {version} of the format")
    for name, shape in shapes.items():
        if not _fits(fields.get(name), shape):
            raise Unreadable(f"it has no valid {name}")
    return {name: fields[name] for name in shapes if fields.get(name) is not None}


def parse(data: str, **shapes: object) -> dict[str, Any]:
    """Like `read`, with no fields for what is unreadable. Only for a reader that then does nothing."""
    try:
        return read(data, **shapes)
    except Unreadable:
        return {}


def _load(data: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(data), dict):
            return fields
    return {}


def _fits(value: Any, shape: object) -> bool:
    if type(value) is shape or value is shape:
        return True
    if isinstance(shape, tuple):
        return any(_fits(value, each) for each in shape)
    if isinstance(shape, re.Pattern):
        return isinstance(value, str) and bool(shape.fullmatch(value))
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if isinstance(shape, dict) and isinstance(value, dict):
        return _fits(list(value), list(shape)) and _fits(list(value.values()), list(shape.values()))
    return False


def alive(found: Iterable[Record]) -> list[Record]:
    """Those to report. With no witness about, a dead process's would otherwise be listed for ever."""
    return [record for record in found if not record.overdue]


def holder_of(record: Record) -> Holder:
    """An identity is only a label, so that of any format will do. Programs act on a value."""
    identity = _load(record.data).get("identity")
    value = parse(record.data, value=str).get("value", "")
    return Holder(identity if isinstance(identity, str) else "unknown", record.token, value)
