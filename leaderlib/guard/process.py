"""The guard's process, as its parent sees it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import posix
import signal

from leaderlib import interpreter

SURVIVED_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
"""A service manager sends these to every process of a unit."""


def open_pipe() -> tuple[int, int]:
    """A pipe whose writer never blocks. It avoids descriptors 0 to 2: a daemon closes those, and then reuses them."""
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_error:
        low, ends = posix.pipe(), []
        for end in low:
            always.callback(posix.close, end)
        for end in low:
            ends.append(fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3))
            on_error.callback(posix.close, ends[-1])
        os.set_blocking(ends[1], False)
        on_error.pop_all()
    return ends[0], ends[1]


class GuardProcess:
    """It calls `posix` directly, because gevent's `subprocess` and `os` can start children only on the main thread."""

    def __init__(self, python: str, requests: int) -> None:
        self.python = python
        arguments, environment = interpreter.command(python, "leaderlib.guard", os.getpid())
        self.replies, output = open_pipe()
        """Its standard output and error. Whoever reads this closes it."""
        streams = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate((requests, output, output))]
        try:
            self.pid = posix.posix_spawn(
                python,
                arguments,
                environment,
                file_actions=streams,
                setsid=True,  # a signal to this process's group must not reach it
                setsigmask=SURVIVED_SIGNALS,  # until it has got far enough to ignore them
                setsigdef=[signal.SIGCHLD],
            )
        except BaseException:
            posix.close(self.replies)
            raise
        finally:
            posix.close(output)
        self._reaped = False

    def is_running(self) -> bool:
        try:
            self._reaped = self._reaped or posix.waitpid(self.pid, os.WNOHANG)[0] != 0
        except ChildProcessError:  # the host ignores SIGCHLD, or reaps every child
            self._reaped = True
        return not self._reaped

    def kill(self) -> None:
        if self.is_running():  # or its id may be another's by now
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
                posix.waitpid(self.pid, 0)
            self._reaped = True
