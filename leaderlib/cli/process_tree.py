"""Finding and signalling a process's descendants, and making sure beforehand that all of them can be reached.

On Linux the process adopts every orphan. So it is enough to be able to list and kill its own children, again and
again: whatever `/proc` hides further down becomes a child once its parent is dead.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from pathlib import Path

from leaderlib.cli import linux
from leaderlib.errors import ConfigError

_CAP_KILL = 1 << 5
_CAP_SETUID = 1 << 7


class ProcessTree:
    """This process's descendants. Making one raises ConfigError if it could not end them all."""

    def __init__(self) -> None:
        self._proc: int | None = None
        self._kills_any_user = True
        if sys.platform != "linux":
            return
        status = _own_status()
        capabilities = int(status["CapEff"][0], 16)
        self._kills_any_user = bool(capabilities & _CAP_KILL)
        if capabilities & _CAP_SETUID and not self._kills_any_user:
            raise _refusal(
                "it may become another user, whom leaderlib may not kill", "add CAP_KILL, or drop CAP_SETUID"
            )
        try:
            linux.adopt_orphans()
        except OSError as error:
            cure = "allow prctl(PR_SET_CHILD_SUBREAPER)"
            raise _refusal(f"leaderlib cannot adopt its orphans ({error.strerror})", cure) from None
        if Path("/proc/thread-self/children").exists():
            self._proc = os.open("/proc", os.O_RDONLY)  # held, since something may be mounted over it later
        elif not (Path("/proc/stat").exists() and Path("/proc/1/stat").exists()) or _hides_processes():
            raise _refusal(
                "this kernel lists no children, and /proc is restricted", "mount it with no subset or hidepid"
            )

    def confine(self) -> None:
        """Keep future descendants from becoming a user whom this process may not kill, as they could through sudo."""
        if not self._kills_any_user:
            linux.forbid_new_privileges()

    def descendants(self) -> list[int]:
        """Those that can be seen now, parents first."""
        found = self._children(os.getpid())
        for pid in found:
            found += self._children(pid)
        return found

    def signal(self, number: int) -> None:
        for pid in self.descendants():
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    def kill(self, *, spare: int) -> None:
        """Kill every descendant but one child, and return when they are gone."""
        while children := set(self._children(os.getpid())) - {spare}:
            for pid in children:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            for pid in children:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, 0)

    def _children(self, pid: int) -> list[int]:
        if self._proc is None:
            import psutil

            with contextlib.suppress(psutil.Error):
                return [child.pid for child in psutil.Process(pid).children()]
            return []
        children: list[int] = []
        with contextlib.suppress(OSError):  # it has ended, or is hidden
            for thread in self._threads(pid):
                with contextlib.suppress(OSError), open(f"{pid}/task/{thread}/children", opener=self._open) as listing:
                    children += map(int, listing.read().split())
        return children

    def _threads(self, pid: int) -> list[str]:
        folder = self._open(f"{pid}/task", os.O_RDONLY)
        try:
            return os.listdir(folder)
        finally:
            os.close(folder)

    def _open(self, path: str, flags: int) -> int:
        return os.open(path, flags, dir_fd=self._proc)


def _own_status() -> dict[str, list[str]]:
    """Raises ConfigError unless `/proc` numbers processes as this one does."""
    with contextlib.suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/self/status").read_text("latin-1").split("\n"))
        status = {field: values.split() for field, _, values in lines}
        # NSpid has a number for each pid namespace, from that of /proc down to ours.
        if status.get("NSpid", status["Pid"]) == [str(os.getpid())]:
            return status
    raise _refusal(
        "/proc is missing, or belongs to another pid namespace",
        "mount this namespace's own, as `unshare --mount-proc` does",
    )


def _hides_processes() -> bool:
    return "hidepid=" in Path("/proc/self/mounts").read_text("latin-1")


def _refusal(cause: str, cure: str) -> ConfigError:
    return ConfigError(f"the command could outlive its lease, because {cause}: {cure}")
