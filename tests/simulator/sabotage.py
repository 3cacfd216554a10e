"""Changes a few words of leaderlib's source in the running process, and puts them back."""

import contextlib
import functools
import importlib
import inspect
from types import CodeType


@contextlib.contextmanager
def replacing(module_name, old, new):
    """`old` must occur once, inside a function. So a guard that has been rewritten fails loudly here."""
    module = importlib.import_module(module_name)
    source = inspect.getsource(module)
    if source.count(old) != 1:
        raise LookupError(f"{module_name} has {old!r} {source.count(old)} times, not once: aim this guard again")
    line = source[: source.index(old)].count("\n") + 1
    *_, name = (
        name for name, code in _functions(compile(source, module.__file__, "exec")) if code.co_firstlineno <= line
    )
    broken = dict(_functions(compile(source.replace(old, new), module.__file__, "exec")))[name]
    function = functools.reduce(inspect.getattr_static, name.split("."), module)
    function = inspect.unwrap(getattr(function, "fget", function))
    original, function.__code__ = function.__code__, broken
    try:
        yield
    finally:
        function.__code__ = original


def _functions(code):
    """The functions and methods in the code of a module or a class, by qualified name."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            if constant.co_flags & inspect.CO_NEWLOCALS:
                yield constant.co_qualname, constant
            else:
                yield from _functions(constant)
