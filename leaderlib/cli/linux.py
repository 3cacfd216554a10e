"""The system calls that `leaderlib run` needs and Python lacks. Elsewhere than on Linux, they do nothing."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _check(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def forbid_new_privileges() -> None:
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


class _SignalEvent(ctypes.Structure):
    _fields_ = (("value", ctypes.c_void_p), ("number", ctypes.c_int), ("rest", ctypes.c_int * 16))


class WakeUp:
    """A kernel timer that sends this process SIGCONT, and so ends a SIGSTOP. It counts suspend, as deadlines do."""

    def __init__(self) -> None:
        self._timer = ctypes.c_void_p()
        if sys.platform == "linux":
            self._library = _libc if hasattr(_libc, "timer_create") else ctypes.CDLL("librt.so.1", use_errno=True)
            event = _SignalEvent(number=signal.SIGCONT)
            _check(self._library.timer_create(time.CLOCK_BOOTTIME, ctypes.byref(event), ctypes.byref(self._timer)))

    def set(self, seconds: float) -> None:
        """Fire after `seconds`, and then often, in case the process is stopped again. 0 turns it off."""
        if sys.platform == "linux":
            interval_and_delay = (ctypes.c_long * 4)(0, 10_000_000, *divmod(int(seconds * 1e9), 10**9))
            _check(self._library.timer_settime(self._timer, 0, interval_and_delay, None))
