"""Has the kernel kill other processes when this one dies, however it dies. Linux only.

A socket can be told to send a signal of our choice to a process of our choice when its peer closes. We hold both ends
of a pair, so whichever the kernel closes first at our death makes the other send SIGKILL.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence


class KillSwitch:
    def __init__(self) -> None:
        self._pairs: dict[int, tuple[socket.socket, socket.socket]] = {}
        # Listing the processes to kill needs descriptors too, and must never run out.
        self._capacity = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4

    def cover(self, pids: Sequence[int]) -> None:
        """From now on, these processes die with this one, and no others do."""
        for pid in self._pairs.keys() - set(pids):
            self._disarm(pid)
        for pid in pids:
            if pid not in self._pairs and len(self._pairs) < self._capacity:
                with contextlib.suppress(OSError):  # it has just ended
                    self._arm(pid)

    def _arm(self, pid: int) -> None:
        if sys.platform == "linux":
            self._pairs[pid] = socket.socketpair()
            for end in self._pairs[pid]:
                fcntl.fcntl(end, fcntl.F_SETOWN, pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def _disarm(self, pid: int) -> None:
        pair = self._pairs.pop(pid)
        for end in pair:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in pair:
            end.close()
