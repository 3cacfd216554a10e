"""What becomes of every coordinator when its process forks or ends."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
from typing import TYPE_CHECKING
from weakref import WeakSet

from leaderlib import forks

if TYPE_CHECKING:
    from leaderlib.core.engine import Engine

engines: WeakSet[Engine] = WeakSet()
_inherited: list[Engine] = []  # kept, so that no finaliser speaks on one of the parent's sockets


def close_all() -> None:
    forks.check()
    for engine in list(engines):
        engine.close()


def _forked() -> None:
    parents = list(engines)
    engines.clear()
    _inherited.extend(parents)
    close_with_worker_process.cache_clear()
    for engine in parents:
        engine.disown()


@functools.cache
def close_with_worker_process() -> None:
    """A `multiprocessing` worker runs no exit handlers but its own."""
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        def close_if_done() -> None:
            if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
                close_all()

        Finalize(None, close_if_done, exitpriority=0)


atexit.register(close_all)
forks.on_fork(_forked)
