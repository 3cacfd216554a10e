"""Noticing that this process is a forked child. uWSGI and other hosts fork from C, where Python's hooks do not run."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable

_process = os.getpid()
_callbacks: list[Callable[[], object]] = []
_locks: dict[int, threading.RLock] = {}  # one for each process, since an inherited lock may be held for ever
_adopting = 0


def on_fork(callback: Callable[[], object]) -> None:
    """Call `callback` once in each forked child: at the fork, or else at the child's first `check`."""
    check()
    _callbacks.append(callback)


def check() -> None:
    """Call this before using anything that a child may have inherited."""
    global _process, _adopting
    if (process := os.getpid()) == _process:
        return
    with _locks.setdefault(process, threading.RLock()):
        if _adopting != process:  # else another thread has done it, or a callback is calling
            _adopting = process
            for callback in _callbacks:
                callback()
            _process = process


def check_may_run_in_background() -> None:
    """Raises RuntimeError where uWSGI has yet to fork: a worker hangs if a thread wants the GIL at that moment."""
    uwsgi = sys.modules.get("uwsgi")
    if not uwsgi or not hasattr(uwsgi, "masterpid") or uwsgi.worker_id() or "py-call-uwsgi-fork-hooks" in uwsgi.opt:
        return
    if uwsgi.masterpid() == os.getpid() or (not uwsgi.masterpid() and uwsgi.numproc > 1):
        raise RuntimeError(
            "uWSGI has yet to fork its workers, which would not take part, and which a busy thread can hang: "
            "start this from uwsgi.post_fork_hook, or run uWSGI with --lazy-apps"
        )


def _forked() -> None:
    """The first process of a new pid namespace may have its parent's id."""
    global _process, _adopting
    _process = _adopting = 0
    _locks.clear()
    check()


os.register_at_fork(after_in_child=_forked)
