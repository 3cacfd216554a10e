"""Finds the decorators that were put below one of ours and belong above it, since they would go around the lease."""

from __future__ import annotations

import gc
import re
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from types import CellType, FrameType, FunctionType

_MOST_LAYERS = 100  # a remote proxy has a `__wrapped__`, as it has every attribute, without end
_TASK_METHODS = {
    "apply_async": "a Celery task",
    "send_with_options": "a Dramatiq actor",
    "call_local": "a Huey task",
    "kiq": "a Taskiq task",
    "defer_async": "a Procrastinate task",
    "aenqueue": "a Django task",
    "make_context": "a click command",
}
"""Objects that run their function by another way than a call, each known by a method that only its class has."""


def caller() -> FrameType:
    """The frame of the user's code that called leaderlib."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("leaderlib."):
        frame = frame.f_back
    return frame


def is_being_defined(function: object, frame: FrameType) -> bool:
    """Whether `frame` is applying a decorator to the `def` of `function`, or of a function that it wraps."""
    return any(_is_decorating(frame, layer) for layer in _layers(function))


def check_order(function: object) -> None:
    """Raises TypeError, with the right order, if `function` could run other than through a wrapper around it."""
    if isinstance(function, type) and function.__module__ != "builtins":  # `dict` and its like serve as functions
        raise TypeError(f"{function.__name__} is a class, and a lease guards a function: decorate one of its methods")
    if isinstance(function, staticmethod) or (not callable(function) and hasattr(type(function), "__get__")):
        name = type(function).__name__
        raise TypeError(f"expected a function, not a {name}: put @{name} above leaderlib's decorator")
    for layer in _layers(function):
        if kind := _task_kind(layer):
            raise TypeError(
                f"{kind} would run its function with no lease: "
                "put its decorator above leaderlib's, and leaderlib's directly above the def"
            )
    if registrar := _registrar(function):
        raise TypeError(
            f"{registrar} has kept the function, and would run it with no lease: put that above leaderlib's decorator"
        )


def _layers(function: object) -> Iterator[object]:
    """The callable, and then each that it wraps."""
    for _ in range(_MOST_LAYERS):
        if function is None:
            return
        yield function
        function = getattr(function, "__wrapped__", None)


def _task_kind(layer: object) -> str | None:
    if isinstance(layer, FunctionType | partial):
        return "a scheduled job's serve()" if hasattr(layer, "aserve") else None
    # Not `type`: Celery hands out a proxy. Not the object itself: a mock has every attribute.
    return next((kind for method, kind in _TASK_METHODS.items() if hasattr(layer.__class__, method)), None)


def _is_decorating(frame: FrameType, function: object) -> bool:
    """A frame is on the lines of a `def` that it contains only while it runs that statement."""
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    last_line = max(line or 0 for _, _, line in code.co_lines())
    return code.co_firstlineno <= frame.f_lineno < last_line and any(each is code for each in frame.f_code.co_consts)


def _registrar(function: object) -> str | None:
    """The decorators below ours, if they returned the function unchanged but kept it, as a web route does.

    A function has no name until its last decorator has returned. So whatever refers to it now got it from one of them.
    """
    import linecache

    frame = caller()
    if not _is_decorating(frame, function):
        return None
    source = map(str.strip, linecache.getlines(frame.f_code.co_filename, frame.f_globals)[frame.f_lineno :])
    header = takewhile(lambda line: not re.match(r"(async\s+)?def\s", line), source)
    below = [match[0] for line in header if (match := re.match(r"@[\w.]+", line))]
    if not below or not _is_kept(function):
        return None
    gc.collect()  # garbage keeps nothing
    return " or ".join(below) if _is_kept(function) else None


def _is_kept(function: object) -> bool:
    # Frames, cells and tuples are how the function was passed to us.
    return bool(weakref.getweakrefcount(function)) or any(
        not isinstance(holder, FrameType | CellType | tuple) and not type(holder).__module__.startswith("leaderlib.")
        for holder in gc.get_referrers(function)
    )
