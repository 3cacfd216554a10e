"""The process between `leaderlib run` and its command. It ends the command's whole tree on time, come what may.

The wrapper only keeps moving two deadlines, so a frozen wrapper lets them pass. A killed one closes the connection.
The supervisor has its own process group, so that a signal to the wrapper's spares it, and it adopts every orphan, so
that no descendant escapes. If it is frozen itself, a kernel timer wakes it; if it is killed, the kernel kills every
descendant that it has seen. It holds the guard's pipe, so the name is not freed before it has finished.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import subprocess
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from leaderlib.cli import linux
from leaderlib.cli.kill_switch import KillSwitch
from leaderlib.cli.process_tree import ProcessTree
from leaderlib.clock import now

LEFTOVER_SECONDS = 1.0
"""From SIGTERM to SIGKILL, for what the command leaves behind."""

_SHORTEST_WAIT = 0.002
_LOOK_INTERVAL = 0.25
"""How often new descendants are put on the kill switch."""


class Start(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    group: int
    deadlines: Deadlines


class Deadlines(NamedTuple):
    terminate_at: float
    kill_at: float


class Ended(NamedTuple):
    status: int
    """Negative for a signal."""
    cut_short: bool = False
    complaint: str = ""


def _prepare_command() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    linux.die_with_parent()


def _launch(start: Start) -> subprocess.Popen[Any]:
    # The wrapper's process group is the one that has the terminal.
    launch = partial(
        subprocess.Popen, env=start.environment, close_fds=False, process_group=start.group, preexec_fn=_prepare_command
    )
    try:
        return launch(start.command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        return launch(["/bin/sh", "-c", 'exec "$0" "$@"', *start.command])  # a script with no #! line


def _supervise(
    wrapper: Connection, children_changed: int, tree: ProcessTree, wake_up: linux.WakeUp, start: Start
) -> Ended:
    wake_up.set(max(start.deadlines.terminate_at - now(), _SHORTEST_WAIT))
    try:
        command = _launch(start)
    except OSError as error:
        return Ended(127 if isinstance(error, FileNotFoundError) else 126, complaint=error.strerror or str(error))
    terminate_at, kill_at = start.deadlines
    terminating = cut_short = False
    kill_switch, look_at = KillSwitch(), now() + _LOOK_INTERVAL
    while True:
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == command.pid:
                    command.returncode = os.waitstatus_to_exitcode(child[1])
                    terminate_at, kill_at = 0, min(kill_at, now() + LEFTOVER_SECONDS)
        except ChildProcessError:  # the only proof that the whole tree is gone
            kill_switch.cover([])
            return Ended(command.returncode, cut_short)
        if now() >= kill_at or (now() >= terminate_at and not terminating):
            terminating, cut_short = True, cut_short or command.returncode is None
            tree.signal(signal.SIGKILL if now() >= kill_at else signal.SIGTERM)
        if now() >= look_at:
            kill_switch.cover(tree.descendants())
            look_at = now() + _LOOK_INTERVAL
        wait = max(min(look_at, kill_at if terminating else terminate_at) - now(), _SHORTEST_WAIT)
        wake_up.set(wait)
        ready, _, _ = select.select([children_changed, *([] if wrapper.closed else [wrapper.fileno()])], [], [], wait)
        if children_changed in ready:
            os.read(children_changed, 4096)
        while not wrapper.closed and wrapper.poll():  # all of them: after a freeze, only the last deadlines are true
            try:
                message = wrapper.recv()
            except (EOFError, ConnectionError):
                wrapper.close()
                message = Deadlines(0, 0)
            if isinstance(message, Deadlines):
                terminate_at, kill_at = (
                    message.terminate_at,
                    min(kill_at, message.kill_at) if terminating else message.kill_at,
                )
            elif command.returncode is None:
                os.kill(command.pid, message)


def main(descriptor: str, allow_setuid: str) -> None:
    os.set_inheritable(int(descriptor), False)
    wrapper = Connection(int(descriptor))
    tree, wake_up = ProcessTree(), linux.WakeUp()
    if allow_setuid != "True":
        tree.confine()
    children_changed, notifier = os.pipe()
    os.set_blocking(notifier, False)
    signal.set_wakeup_fd(notifier, warn_on_full_buffer=False)
    for number in signal.SIGCHLD, signal.SIGCONT:
        signal.signal(number, lambda *_: None)
    with contextlib.suppress(EOFError, OSError):
        while True:
            if isinstance(message := wrapper.recv(), Start):
                ended = _supervise(wrapper, children_changed, tree, wake_up, message)
                wake_up.set(0)
                wrapper.send(ended)
    os._exit(0)
