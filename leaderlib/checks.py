"""Checks of the options and the functions that users pass in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from types import AsyncGeneratorType, CoroutineType
from typing import TypeVar

from leaderlib.imports import ensure_imported

R = TypeVar("R")


def check_int(value: object, what: str) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")


def check_count(value: int, what: str) -> None:
    check_int(value, what)
    if value < 1:
        raise ValueError(f"{what} must be at least 1, not {value}")


def is_async(function: Callable[..., object]) -> bool:
    """Raises TypeError for what cannot be run under a lease at all."""
    ensure_imported("inspect")
    import inspect

    if not callable(function):
        raise TypeError(f"expected a function, not {type(function).__name__}")
    while isinstance(function, partial):
        function = function.func
    layers = function, inspect.unwrap(function), type(function).__call__
    if any(inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in layers):
        raise TypeError("a generator would run after its lease was released: use `with coordinator.lock()` inside it")
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def check_callback(callback: Callable[..., object], what: str) -> None:
    if not callable(callback):
        raise TypeError(f"{what} takes a function, not {type(callback).__name__}")
    if is_async(callback):
        raise TypeError(
            f"{what} takes a plain function, since it is called outside any event loop: to reach one, pass a function "
            "that calls asyncio.run_coroutine_threadsafe"
        )


def check_call(function: Callable[..., object], /, *arguments: object, **keywords: object) -> None:
    """Raises now the TypeError that a loop would otherwise log and retry for ever."""
    ensure_imported("inspect")
    import inspect

    with contextlib.suppress(ValueError):  # it has no signature to check
        inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)


def check_flag(value: object, what: str) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be True or False, not {type(value).__name__}")


def finished(result: R) -> R:
    """Refuses a result whose work has yet to run, as from a coroutine function behind a plain wrapper."""
    if isinstance(result, CoroutineType | AsyncGeneratorType):
        if isinstance(result, CoroutineType):
            result.close()
        raise TypeError(f"{result.__qualname__} would run after its lease was released: pass the async def itself")
    return result
