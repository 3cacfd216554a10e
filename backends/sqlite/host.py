"""What contenders must share besides the file: one kernel, one write-ahead log and one clock."""

from __future__ import annotations

import functools
import os
import sys
import time
from pathlib import Path

from leaderlib import forks
from leaderlib.clock import now
from leaderlib.errors import ConfigError
from leaderlib.mounts import mount_of


def check_location(path: str, *, single_host: bool) -> None:
    """Refuse a resolved path if another process could use the same file with other locks or another log."""
    mount = mount_of(path)
    # SQLite finds the log by the file's name. Whoever has another log sees none of our claims.
    if mount.point == path and os.path.isfile(path):
        raise ConfigError(
            f"the SQLite file {path} is mounted by itself, so each container would keep its own write-ahead log "
            "and exclude nobody: mount its folder instead"
        )
    if os.path.isfile(path) and os.stat(path).st_nlink > 1:
        raise ConfigError(
            f"the SQLite file {path} has another hard link, whose users would keep their own write-ahead log: "
            "remove the other link, or make it a symbolic one"
        )
    if not mount.local and not single_host:
        raise ConfigError(
            f"the SQLite file {path} is on {mount.kind}, which other machines may share without sharing its locks: "
            "move it to a local disk, or add ?single_host=true if no other machine or VM ever opens it"
        )


@functools.cache
def clock_shift() -> float:
    """How far a time namespace has set this process's boot clock ahead of the machine's, in seconds."""
    if sys.platform != "linux":
        return 0.0
    process = Path("/proc/self")
    if not (process / "ns").exists():
        raise ConfigError("SQLite's contenders must share a clock, and this process cannot see its own: mount /proc")
    if not (process / "ns/time").exists():  # this kernel has no time namespaces
        return 0.0
    if (process / "ns/time").readlink() != (process / "ns/time_for_children").readlink():
        raise ConfigError(
            "SQLite's contenders must share a clock, and /proc shows only that of this process's children: "
            "start it inside its time namespace, as `unshare --time --fork` does"
        )
    seconds, nanoseconds = (process / "timens_offsets").read_text().split()[-2:]
    return int(seconds) + int(nanoseconds) / 1e9


forks.on_fork(clock_shift.cache_clear)


def boot_id() -> str:
    """Changes at every boot. It does no harm if it also changes in between."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(round(time.time() - now() + clock_shift()))
