"""What becomes of every coordinator when its process forks or ends."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
from typing import Protocol
from weakref import WeakSet

from leaderlib import forks


class Resource(Protocol):
    def close(self) -> None: ...
    def forked(self) -> None: ...


resources: WeakSet[Resource] = WeakSet()
_inherited: list[Resource] = []  # kept, so that no finaliser speaks on one of the parent's sockets


def close_all() -> None:
    forks.check()
    for resource in list(resources):
        resource.close()


def _forked() -> None:
    parents = list(resources)
    resources.clear()
    _inherited.extend(parents)
    close_with_worker_process.cache_clear()
    for resource in parents:
        resource.forked()


@functools.cache
def close_with_worker_process() -> None:
    """A `multiprocessing` worker runs no exit handlers but its own."""
    if (parent_process := getattr(sys.modules.get("multiprocessing"), "parent_process", None)) and parent_process():
        from multiprocessing.util import Finalize

        def close_if_done() -> None:
            if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
                close_all()

        Finalize(None, close_if_done, exitpriority=0)


atexit.register(close_all)
forks.on_fork(_forked)
