"""Names that are made from a function's arguments. Every process must make the same name of the same arguments."""

from __future__ import annotations

import gc
import re
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType

_ADDRESS = re.compile(r"<.*?( at 0x[0-9a-fA-F]+)", re.DOTALL)
_is_suspect = re.compile(r"0x|[0-9a-fA-F]{8}|\{").search
_DEPTH = 6


def from_template(template: str, function: Callable[..., object]) -> Callable[..., str]:
    """What fills in `template` from a call's arguments. Raises ValueError if it does not suit `function`."""
    import inspect
    import string

    formatter = string.Formatter()
    try:
        fields = [field for _, field, _, _ in formatter.parse(template) if field is not None]
    except ValueError as error:
        raise ValueError(f"the name {template!r} is not a template ({error}): write a literal brace twice") from None
    if not fields:
        fixed = template.format()
        _check(fixed, [])
        return lambda *_, **__: fixed
    signature = inspect.signature(function)
    for field in fields:
        if re.split(r"[.\[]", field)[0] not in signature.parameters:
            valid = ", ".join(signature.parameters) or "none"
            raise ValueError(
                f"the name {template!r} uses {{{field}}}, which is not a parameter; the function has: {valid}"
            )

    def fill(*arguments: object, **keywords: object) -> str:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        name = template.format_map(bound.arguments)
        if _is_suspect(name):
            _check(name, [formatter.get_field(field, (), bound.arguments)[0] for field in fields])
        return name

    return fill


def from_function(name_for: Callable[..., str]) -> Callable[..., str]:
    """`name_for`, with its names checked as a template's are."""

    def checked(*arguments: object, **keywords: object) -> str:
        name = name_for(*arguments, **keywords)
        if isinstance(name, str) and _is_suspect(name):  # the lock refuses anything but text
            _check(name, [*arguments, *keywords.values()])
        return name

    return checked


def _check(name: str, values: list[object]) -> None:
    """Raises ValueError if another process would print these values differently."""
    parts = list(_parts(values)) if "0x" in name or ("{" in name and ", " in name) else values
    texts = [part for part in parts if isinstance(part, str)]  # the same everywhere, whatever they look like
    lowered = name.lower()
    if any(f"{id(part):x}" in lowered or str(id(part)) in name for part in parts) or any(
        not any(address in text for text in texts) for address in _ADDRESS.findall(name)
    ):
        raise ValueError(f"the name {name!r} holds an address, which no other process shares: use an id instead")
    for part in parts:
        if isinstance(part, set | frozenset) and 1 < len(part) < len(name) and _shows(name, part):
            raise ValueError(f"the name {name!r} holds a set, whose order differs between processes: sort it")


def _shows(name: str, members: Iterable[object]) -> bool:
    return "{" + ", ".join(map(repr, members)) + "}" in name


def _parts(values: list[object]) -> Iterator[object]:
    """The values, their items and attributes, and so on, as far down as a name is likely to print."""
    seen: set[int] = set()
    for _ in range(_DEPTH):
        level = {id(value): value for value in values if id(value) not in seen}
        seen.update(level)
        yield from level.values()
        values = gc.get_referents(*(v for v in level.values() if not isinstance(v, type | ModuleType | FunctionType)))
