"""Telling a signal handler's exception, such as a time limit's, from a failure of the code that it interrupted."""

from __future__ import annotations

import itertools
import traceback
from types import FrameType


def is_from_signal_handler(error: BaseException) -> bool:
    import signal

    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # One that is no plain function, or has uninstalled itself, is known by its argument: the frame it interrupted.
    return any(
        frame.f_code in handlers or any(argument is caller for argument in _arguments(frame))
        for caller, frame in itertools.pairwise(frames)
    )


def reraise_from_signal_handler(error: BaseException | None) -> None:
    """For code that is about to swallow `error`. A backend may have wrapped a handler's TimeoutError in its own."""
    while error is not None:
        if is_from_signal_handler(error):
            raise error from error.__cause__
        error = error.__cause__


def _arguments(frame: FrameType) -> list[object]:
    code, values = frame.f_code, frame.f_locals
    named = code.co_argcount + code.co_kwonlyargcount
    more = values.get(code.co_varnames[named]) if code.co_flags & _HAS_VARARGS else ()
    return [*(values.get(name) for name in code.co_varnames[:named]), *(more if isinstance(more, tuple) else ())]


_HAS_VARARGS = 0x04  # inspect.CO_VARARGS, without the time that it takes to import inspect
