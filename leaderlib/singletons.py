"""The decorator that lets a function run in one place at a time."""

from __future__ import annotations

import enum
import functools
import re
import sys
from collections.abc import Callable, Coroutine
from types import FunctionType
from typing import Any, Final, ParamSpec, Protocol, TypeVar, overload

from leaderlib.checks import check_flag, finished, is_coroutine_function
from leaderlib.clock import now
from leaderlib.core.engine import Engine
from leaderlib.durations import Duration
from leaderlib.errors import Busy
from leaderlib.events import Event, log
from leaderlib.lock import Lock, key_of, terms_of

P = ParamSpec("P")
R = TypeVar("R")

_ADDRESS = " object at 0x"


class Skipped(enum.Enum):
    """The type of `SKIPPED`."""

    SKIPPED = "SKIPPED"

    def __repr__(self) -> str:
        return "SKIPPED"

    __str__ = __repr__

    def __bool__(self) -> bool:
        return False


SKIPPED: Final = Skipped.SKIPPED
"""What a call returns when another has the job. Test for it with `is`."""


class Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Callable[P, Coroutine[Any, Any, R | Skipped]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R | Skipped]: ...


class Singleton:
    """`@singleton`, with or without arguments: runs a function, method or coroutine under a lock.

    `name` is a template over the arguments, such as "sync/{account_id}", or a callable that takes them; by default,
    the function's module and qualified name. While another runs it, a call returns SKIPPED; with `wait=True` it
    waits, and raises Busy after `timeout`. An outage raises Unavailable, and a lease lost meanwhile LeaseLost.
    """

    def __init__(self, engine: Callable[[], Engine]) -> None:
        self._engine = engine

    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Callable[P, Coroutine[Any, Any, R | Skipped]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R | Skipped]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(
        self,
        name: str | Callable[..., str] | None = None,
        *,
        wait: bool = False,
        timeout: Duration | None = None,
        max_hold: Duration | None = None,
    ) -> Decorator: ...

    def __call__(self, *first: Any, **options: Any) -> Any:
        # A lone callable is the function to decorate, unless it is a lambda: that could not name itself.
        if len(first) == 1 and not options and callable(first[0]) and getattr(first[0], "__name__", "") != "<lambda>":
            return self._decorator()(first[0])
        return self._decorator(*first, **options)

    def _decorator(
        self,
        name: str | Callable[..., str] | None = None,
        *,
        wait: bool = False,
        timeout: Duration | None = None,
        max_hold: Duration | None = None,
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        check_flag(wait, "wait")
        if name is not None and not callable(name):
            key_of(name)
        if timeout is not None and not wait:
            raise ValueError("timeout bounds the wait for another holder: pass wait=True with it")
        terms = terms_of(timeout if wait else 0, max_hold)

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            is_async = is_coroutine_function(function)
            name_for = name if callable(name) else _template(name, function)

            def lock_for(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[str, Lock]:
                text = name_for(*arguments, **keywords)
                return text, Lock(self._engine, text, terms)

            @functools.wraps(function)
            def call(*arguments: Any, **keywords: Any) -> Any:
                if name is None and len(arguments) == 1 and _same_parameters(function, arguments[0]):
                    return self._decorator(function)(arguments[0])  # it was `@singleton(name_for)` after all
                (text, lock), started, granted = lock_for(arguments, keywords), now(), False
                try:
                    with lock:
                        granted = True
                        return finished(function(*arguments, **keywords))
                except Busy as busy:
                    if granted or wait:
                        raise
                    return skip(self._engine(), text, started, str(busy))

            @functools.wraps(function)
            async def acall(*arguments: Any, **keywords: Any) -> Any:
                (text, lock), started, granted = lock_for(arguments, keywords), now(), False
                try:
                    async with lock:
                        granted = True
                        return await function(*arguments, **keywords)
                except Busy as busy:
                    if granted or wait:
                        raise
                    return skip(self._engine(), text, started, str(busy))

            return acall if is_async else call

        return decorate


def skip(engine: Engine, name: str, started: float, reason: str) -> Skipped:
    log.debug("skipped: %s", reason)
    engine.emit(Event("skipped", name, None, now() - started, reason))
    return SKIPPED


def _same_parameters(function: object, other: object) -> bool:
    if type(other) is not FunctionType or type(function) is not FunctionType:
        return False
    from inspect import signature

    return list(signature(function).parameters) == list(signature(other).parameters)


def _template(name: str | None, function: Callable[..., object]) -> Callable[..., str]:
    import inspect
    import string

    if name is None:
        default = _qualified_name(function)
        return lambda *_, **__: default
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(name) if field is not None]
    except ValueError as error:
        raise ValueError(f"the name {name!r} is not a template ({error}): write a literal brace twice") from None
    if not fields:
        fixed = name.format()
        return lambda *_, **__: fixed
    signature = inspect.signature(function)
    for field in fields:
        if re.split(r"[.\[]", field)[0] not in signature.parameters:
            valid = ", ".join(signature.parameters) or "none"
            raise ValueError(f"the name {name!r} uses {{{field}}}, which is not a parameter; the function has: {valid}")

    def fill(*arguments: object, **keywords: object) -> str:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        text = name.format_map(bound.arguments)
        if _ADDRESS in text and not any(_ADDRESS in v for v in bound.arguments.values() if isinstance(v, str)):
            raise ValueError(f"the name {text!r} holds an address, which no other process shares: use an id instead")
        return text

    return fill


def _qualified_name(function: Callable[..., object]) -> str:
    name = getattr(function, "__qualname__", "<lambda>")
    if name.endswith("<lambda>"):
        raise ValueError("this callable has no name of its own: give one, as in singleton('report')")
    module = function.__module__
    if module in {"__main__", "__mp_main__"}:
        module = _importable_name(sys.modules[module]) or module
    return f"{module}.{name}"


def _importable_name(main: Any) -> str | None:
    """What the running script would be called if it were imported."""
    from pathlib import Path

    if getattr(main, "__spec__", None):
        return str(main.__spec__.name)
    if not hasattr(main, "__file__"):
        return None
    path = Path(main.__file__).absolute()
    parts = [path.stem]
    while ((path := path.parent) / "__init__.py").exists():
        parts.insert(0, path.name)
    return ".".join(parts)
