"""What an exception means for the slot: the job's verdict on itself, or the end of the process that runs it."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from typing import Any

from leaderlib.core.runtime import Stopped
from leaderlib.interrupts import is_from_signal_handler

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
    # A handler's `sys.exit(0)` rises through the job just as the job's own does, but the work is not done.
    return isinstance(error, Stopped) or any(
        isinstance(each, KeyboardInterrupt)
        or (isinstance(each, SystemExit) and each.code in _ORDERLY and is_from_signal_handler(each))
        for each in _chain(error)
    )


def _is_cancellation(error: BaseException) -> bool:
    return isinstance(error, getattr(sys.modules.get("asyncio"), "CancelledError", ()))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """It and what it was raised in answer to: a `main` may catch Ctrl-C and exit with 0."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__
