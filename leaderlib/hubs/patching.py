"""Whether gevent or eventlet has patched this program, and how to get an OS thread all the same."""

from __future__ import annotations

import logging
import sys
import threading
from _queue import SimpleQueue
from _thread import RLock
from collections.abc import Callable
from functools import cache
from typing import cast

Job = Callable[[], object]

_PATCHERS = (
    ("gevent", "gevent.monkey", "is_module_patched", "threading"),
    ("eventlet", "eventlet.patcher", "is_monkey_patched", "thread"),
)


def patched_by(*, sockets: bool = True) -> str:
    """The library that has replaced the standard threads, or with `sockets` either those or the sockets. Else ""."""
    modules = sys.modules
    if "greenlet" in modules:
        for library, patcher, check, threads in _PATCHERS:
            is_patched = getattr(modules.get(patcher), check, None)
            if is_patched and (is_patched(threads) or (sockets and is_patched("socket"))):
                return library
    return ""


def threads_are_green() -> bool:
    return bool(patched_by(sockets=False))


def native_mutex() -> threading.RLock:
    """An RLock that stays native. Eventlet's patch replaces each one that it finds, but does not look in methods."""
    lock = RLock()
    methods = {name: getattr(lock, name) for name in ("__enter__", "__exit__", "acquire", "release", "_is_owned")}
    return cast("threading.RLock", type("Mutex", (), methods)())


def across_patch(target: Job) -> Job:
    """A thread's target. `threading` loses track of a thread that a patch overtakes, and fails noisily at its end."""
    if threads_are_green():
        return target

    def serve() -> None:
        target()
        if threads_are_green():
            SimpleQueue().get()  # so it never ends

    return serve


def start_native_thread(target: Job, name: str = "") -> None:
    """An OS thread that does not keep the program from ending, whether the patch came earlier, or comes later."""
    if not (library := sys.modules.get(patched_by())):
        threading.Thread(target=across_patch(target), name=name, daemon=True).start()
    elif library.__name__ == "gevent":
        library.monkey.get_original("_thread", "start_new_thread")(target, ())
    else:
        library.patcher.original("_thread").start_new_thread(target, ())


@cache
def warn_of_late_patch() -> None:
    logging.getLogger("leaderlib").warning(
        "%s patched this program while a lease or a campaign was in use, so until those have ended, a wait in that "
        "coordinator blocks every greenlet: patch before taking a lease",
        patched_by(),
    )
