"""What an exception means for the slot: the job's verdict on itself, or the end of the process that runs it."""

from __future__ import annotations

import inspect
import itertools
import signal
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from leaderlib.core.runtime import Stopped

_ORDERLY = (None, 0, 128 + signal.SIGINT, 128 + signal.SIGTERM)
"""A handler that exits with another status, as those of Celery's and gunicorn's time limits do, reports a failure."""


def is_success(error: BaseException) -> bool:
    """A click command, like many a `main`, ends with SystemExit(0)."""
    return isinstance(error, SystemExit) and error.code in (None, 0)


def is_failure(error: BaseException) -> bool:
    """Whether a job may report its failure with it. Anything else belongs to the host, such as a gevent timeout."""
    return isinstance(error, Exception | SystemExit) or _is_cancellation(error)


def is_shutdown(error: BaseException, task: Any) -> bool:
    """Whether the job was cut short from outside: by Ctrl-C, by a signal handler's exit, or by cancelling its task."""
    if _is_cancellation(error):
        return bool(task and task.cancelling())  # otherwise the job has only awaited something that was cancelled
    return isinstance(error, Stopped) or any(
        isinstance(each, KeyboardInterrupt)
        or (isinstance(each, SystemExit) and each.code in _ORDERLY and _is_from_signal_handler(each))
        for each in _chain(error)
    )


def _is_cancellation(error: BaseException) -> bool:
    asyncio = sys.modules.get("asyncio")
    return bool(asyncio and isinstance(error, asyncio.CancelledError))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """It and what it was raised in answer to: a `main` may catch Ctrl-C and exit with 0."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__


def _is_from_signal_handler(error: SystemExit) -> bool:
    """A handler's `sys.exit(0)` rises through the job just as the job's own does, but the work is not done."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # One that is no plain function, or has uninstalled itself, is known by its argument: the frame it interrupted.
    return any(
        frame.f_code in handlers or any(argument is caller for argument in _arguments(frame))
        for caller, frame in itertools.pairwise(frames)
    )


def _arguments(frame: FrameType) -> list[object]:
    names, starred, _, values = inspect.getargvalues(frame)
    more = values.get(starred or "")
    return [*(values.get(name) for name in names), *(more if isinstance(more, tuple) else ())]
