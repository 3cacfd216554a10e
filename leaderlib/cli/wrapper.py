"""The side of `leaderlib run` that has the lease: it directs the supervisor, and passes signals on."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path

from leaderlib import guard, interpreter
from leaderlib.cli import supervisor
from leaderlib.cli.process_tree import ProcessTree
from leaderlib.cli.supervisor import Deadlines, Ended, Start
from leaderlib.operations import SupervisedLease

_ENDING = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
# SIGHUP asks a daemon to reload, and is sent to a whole fleet. So it must not end a standby.
_PASSED_ON = {*_ENDING, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80


def _original_environment() -> dict[str, str]:
    """Python gives itself an LC_CTYPE where there is no locale, as under cron."""
    environment = dict(os.environ)
    if "LC_CTYPE" in environment and "LANG" not in environment and not _was_started_with("LC_CTYPE"):
        del environment["LC_CTYPE"]
    return environment


def _was_started_with(variable: str) -> bool:
    if sys.platform == "linux":  # psutil needs more of /proc than `subset=pid` shows
        return f"\0{variable}=".encode() in b"\0" + Path("/proc/self/environ").read_bytes()
    import psutil

    return variable in psutil.Process().environ()


class Wrapper:
    """Make it before any thread starts, so that all of them block the signals that it passes on.

    Raises ConfigError where the command's tree could not be ended.
    """

    def __init__(self, command: list[str], stop: Callable[[], None], *, allow_setuid: bool) -> None:
        """`stop` is called for a signal that asks to end."""
        self.stopped_by = 0
        self._stop = stop
        self._command = command
        self._allow_setuid = allow_setuid
        self._tree = ProcessTree()
        self._environment = _original_environment()
        self._lock = threading.RLock()
        self._running: SupervisedLease | None = None
        self._signals = {number for number in _PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN}
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        self._start_supervisor()
        threading.Thread(target=self._pass_signals_on, name="leaderlib-signals", daemon=True).start()

    def _start_supervisor(self) -> None:
        # Started ahead of the wait for the name, so that a standby takes over without Python's start-up time.
        python = interpreter.required_for("supervising a command")
        pipe = guard.current().pin()
        self._connection, theirs = Pipe()
        with theirs:
            for descriptor in pipe, theirs.fileno():
                os.set_inheritable(descriptor, True)
            arguments, environment = interpreter.command(
                python, supervisor.__name__, theirs.fileno(), self._allow_setuid
            )
            self._supervisor = subprocess.Popen(arguments, env=environment, close_fds=False, process_group=0)

    def _pass_signals_on(self) -> None:
        while True:
            if sys.platform == "linux":
                info = signal.sigwaitinfo(self._signals)
                number = info.si_signo
                # Ctrl-C and Ctrl-\ go to the whole process group, so the command already has them.
                typed = info.si_code == _SI_KERNEL and number in {signal.SIGINT, signal.SIGQUIT}
            else:
                number, typed = signal.sigwait(self._signals), False
            with self._lock:
                if self._running and not typed:
                    self._send(number)
                if number in _ENDING:
                    self.stopped_by = number
                    self._stop()

    def _send(self, message: object) -> None:
        with self._lock, contextlib.suppress(OSError):  # `execute` finds out that the supervisor has died
            self._connection.send(message)

    def _send_deadlines(self, lease: SupervisedLease) -> None:
        with self._lock:
            if self._running is lease:  # late news of one lease's loss must not end the next one's command
                self._send(Deadlines(*lease.deadlines()))

    def execute(self, lease: SupervisedLease, variables: dict[str, str]) -> Ended:
        """Run the command to the end of its last descendant. Raises LeaseLost or Stopped if it is too late to start."""
        variables |= {"LEADERLIB_FENCING_TOKEN": str(lease.token), "LEADERLIB_NAME": lease.name}
        if self._supervisor.poll() is not None:
            self._start_supervisor()
        with self._lock:
            lease.check_start()
            self._send(Start(self._command, self._environment | variables, os.getpgrp(), Deadlines(*lease.deadlines())))
            self._running = lease
        lease.on_lost(lambda _: self._send_deadlines(lease))
        try:
            while not self._connection.poll(max(min(lease.renewal_interval, lease.remaining) / 2, 0.005)):
                self._send_deadlines(lease)
                if not lease.valid:
                    self._supervisor.send_signal(signal.SIGCONT)  # in case it alone is frozen
            ended: Ended = self._connection.recv()
        except (EOFError, ConnectionError):
            self._supervisor.wait()  # from now on its children are ours
            self._tree.kill(spare=guard.current().pid)
            lease.lose("the process that supervised its command was killed")
            return Ended(-signal.SIGKILL, cut_short=True)
        finally:
            self._running = None
        if ended.cut_short:
            lease.lose("it could not be renewed in time")
        return ended

    def close(self) -> None:
        self._connection.close()
        self._supervisor.kill()
        self._supervisor.wait()
        guard.current().stop()
