"""Lets a decorated function be pickled whenever the plain one could be.

Pickle sends a function as its name. After `@decorator`, that name is the wrapper's, and all is well. After
`guarded = decorator(plain)` it is still the plain function's, so pickle refuses it; and a method would arrive
with no lease. Pickle lets no function say otherwise, so there the wrapper is an object.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from functools import partial, update_wrapper
from pkgutil import resolve_name
from types import FrameType, FunctionType, MethodType
from typing import Any, Self

from leaderlib.recipes.decorators import caller, is_being_defined


def picklable(wrapper: Any, rebuild: Callable[..., Any], *arguments: object) -> Any:
    """`wrapper`, in a form that pickle accepts. `rebuild(*arguments)` must make it again in another process."""
    function = wrapper.__wrapped__
    if isinstance(function, FunctionType) and "<" in function.__qualname__:  # the plain one has no name either
        return wrapper
    frame: FrameType | None = caller()
    while frame:  # ours may be applied by a decorator of the user's
        if is_being_defined(function, frame):
            return wrapper
        frame = frame.f_back
    made = Picklable(wrapper, rebuild, *arguments)
    made.__wrapped__ = function
    return made


class Picklable(partial[Any]):
    """A `partial`, since `inspect` sees through one to tell whether it is a coroutine function."""

    __slots__ = ("_made_in", "_recipe")  # `functools.wraps` would copy them from a `__dict__`
    _made_in: str
    _recipe: tuple[Callable[..., Any], tuple[object, ...]]
    __wrapped__: Any

    def __new__(cls, function: Callable[..., Any], rebuild: Callable[..., Any], *arguments: object) -> Self:
        self = super().__new__(cls, function)
        update_wrapper(self, function)
        self._recipe = rebuild, arguments
        self._made_in = caller().f_globals.get("__name__", "")
        return self

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:  # Celery needs one that is written in Python
        return self.func(*arguments, **keywords)

    def __repr__(self) -> str:
        return repr(self.func)

    def __get__(self, instance: object, owner: type | None = None) -> Picklable:
        if instance is None:
            return self
        return Picklable(MethodType(self.func, instance), Picklable.__get__, self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        if _lookup(name := _name_of(self)) is self:  # after `plain = decorator(plain)`
            return resolve_name, (name,)
        # A global is better sent by name, which keeps the URL out of the pickle. But another process may lack the
        # globals of `__main__`, so there the name is the last resort.
        functions = [each for each in self._recipe[1] if isinstance(each, FunctionType)]
        if self._made_in != "__main__" or any(_lookup(_name_of(each)) is not each for each in functions):
            for name, value in getattr(sys.modules.get(self._made_in), "__dict__", {}).copy().items():
                if value is self:
                    return resolve_name, (f"{self._made_in}:{name}",)
        return self._recipe


def _name_of(function: Any) -> str:
    return f"{function.__module__}:{function.__qualname__}"


def _lookup(name: str) -> object:
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        return resolve_name(name)
    return None
