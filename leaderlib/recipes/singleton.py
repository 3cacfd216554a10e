"""The decorator that lets a function run in one place at a time."""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Callable, Coroutine
from types import FunctionType
from typing import Any, Final, ParamSpec, Protocol, TypeVar, overload

from leaderlib.checks import check_flag, finished, is_async
from leaderlib.core.engine import Engine
from leaderlib.durations import Duration
from leaderlib.errors import Busy
from leaderlib.events import Event, log
from leaderlib.recipes import templates
from leaderlib.recipes.decorators import caller, check_order, is_being_defined
from leaderlib.recipes.lock import Lock, key_of, options_of
from leaderlib.recipes.picklable import picklable

P = ParamSpec("P")
R = TypeVar("R")

_MAY_SKIP = "_leaderlib_may_skip"


class Skipped(enum.StrEnum):
    """The type of `SKIPPED`. It is text so that JSON can encode it, as for the result of a task."""

    SKIPPED = "SKIPPED"

    def __repr__(self) -> str:
        return "SKIPPED"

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

    `name` is a template over the arguments, such as "sync/{account_id}", or a function that takes them, which is
    passed as `name=` unless it is a lambda; by default, the function's module and qualified name. While another runs
    it, a call returns SKIPPED; with `wait=True` it waits, and raises Busy after `timeout`. An outage raises
    Unavailable, and a lease lost meanwhile LeaseLost.

    It goes directly above the `def`. Above a task, a command or a route, which would go around it, it raises TypeError.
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
        # A lambda could not name itself as a job, so it computes the name.
        if first and not _is_lambda(first[0]) and (callable(first[0]) or hasattr(type(first[0]), "__get__")):
            if len(first) > 1 or options:
                raise _not_a_name(first[0])
            return self._decorator()(first[0], _misuse_check(first[0]))
        return self._decorator(*first, **options)

    def _decorator(
        self,
        name: str | Callable[..., str] | None = None,
        *,
        wait: bool = False,
        timeout: Duration | None = None,
        max_hold: Duration | None = None,
    ) -> Callable[..., Callable[..., Any]]:
        check_flag(wait, "wait")
        if name is not None and not callable(name):
            key_of(name)
        if timeout is not None and not wait:
            raise ValueError("timeout bounds the wait for another holder: pass wait=True with it")
        options = options_of(timeout if wait else 0, max_hold)

        def decorate(function: Callable[..., Any], check: Callable[[object], None] | None = None) -> Any:
            check_order(function)
            is_coroutine = is_async(function)
            name_for = _namer(name, function)

            def lock_for(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[str, Lock]:
                text = name_for(*arguments, **keywords)
                return text, Lock(self._engine, text, options)

            @functools.wraps(function)
            def call(*arguments: Any, **keywords: Any) -> Any:
                if check and len(arguments) == 1 and not keywords:
                    check(arguments[0])
                (text, lock), started, granted = lock_for(arguments, keywords), self._engine().runtime.now(), False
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
                (text, lock), started, granted = lock_for(arguments, keywords), self._engine().runtime.now(), False
                try:
                    async with lock:
                        granted = True
                        return await function(*arguments, **keywords)
                except Busy as busy:
                    if granted or wait:
                        raise
                    return skip(self._engine(), text, started, str(busy))

            guarded = acall if is_coroutine else call
            if not wait:
                setattr(guarded, _MAY_SKIP, True)  # functools.wraps passes it on
            settings = {"wait": wait, "timeout": timeout, "max_hold": max_hold}
            # The default name is sent along, since `__main__` is another module in a worker.
            sent_name = _qualified_name(function) if name is None else name
            return picklable(guarded, _redecorate, self, function, sent_name, settings)

        return decorate


def _redecorate(singleton: Singleton, function: Callable[..., Any], name: Any, settings: dict[str, Any]) -> Any:
    return singleton(name=name, **settings)(function)


def skip(engine: Engine, name: str, started: float, reason: str) -> Skipped:
    log.debug("skipped: %s", reason)
    engine.reporter.emit(Event("skipped", name, None, engine.runtime.now() - started, reason))
    return SKIPPED


def may_skip(function: object) -> bool:
    """Whether it is a singleton that returns without running while another has its name."""
    return getattr(function, _MAY_SKIP, False) is True


def _is_lambda(function: object) -> bool:
    return isinstance(function, FunctionType) and function.__name__ == "<lambda>"


def _not_a_name(function: object) -> TypeError:
    name = getattr(function, "__name__", "function")
    return TypeError(
        f"singleton({name}, ...) does not say whether {name} computes the name or is the job: "
        f"write singleton(name={name}) for the first, or singleton()({name}) for the second"
    )


def _misuse_check(function: object) -> Callable[[object], None]:
    """`singleton(f)` guards `f`. If `f` was meant to compute the name, the result is next applied to the real job.

    The arguments cannot tell that from a call of `f` with a callback, but the place of the call can: it is in the
    same expression, or it is a decorator.
    """
    frame = caller()
    if is_being_defined(function, frame):  # a plain `@singleton`
        return lambda _: None
    made_at = frame.f_code, frame.f_lineno

    def check(argument: object) -> None:
        if callable(argument) or hasattr(type(argument), "__get__"):
            frame = caller()
            if (frame.f_code, frame.f_lineno) == made_at or is_being_defined(argument, frame):
                raise _not_a_name(function)

    return check


def _namer(name: str | Callable[..., str] | None, function: Callable[..., object]) -> Callable[..., str]:
    if name is None:
        default = _qualified_name(function)
        return lambda *_, **__: default
    return templates.from_function(name) if callable(name) else templates.from_template(name, function)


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
