"""Which mount holds a file. File locks, shared memory and folder listings are coherent only within one kernel."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

# A list of what is known to be local, since a file system that we have never heard of may be shared.
_LOCAL = re.compile(
    r"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|jfs|reiserfs|nilfs2|ubifs|jffs2|yaffs2?|ecryptfs|vfat|exfat|msdos|ntfs3?"
    r"|(dev)?tmpfs|ramfs|rootfs|overlay|aufs|fuse\.fuse-overlayfs|fuseblk|wslfs|lxfs|apfs|hfs(plus)?|ufs|ffs|hammer2?"
)


class Mount(NamedTuple):
    point: str
    kind: str

    @property
    def local(self) -> bool:
        return bool(_LOCAL.fullmatch(self.kind))


UNKNOWN = Mount("", "a file system that cannot be identified (is /proc mounted?)")


def mount_of(path: str) -> Mount:
    """The mount of a resolved path, or of its folder if there is no such file yet. Raises OSError without a folder."""
    if not os.path.exists(path):
        path = os.path.dirname(path)
        os.stat(path)
    try:
        if sys.platform == "linux":
            mounts = _mounts_on_linux(path)
        else:
            import psutil

            mounts = [Mount(disk.mountpoint, disk.fstype) for disk in psutil.disk_partitions(all=True)]
    except (FileNotFoundError, PermissionError):
        return UNKNOWN
    above = [mount for mount in reversed(mounts) if Path(path).is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point), default=UNKNOWN)


def _mounts_on_linux(path: str) -> list[Mount]:
    """Only the path's own if the kernel says which that is: a mount may be hidden under a later one."""
    descriptor = os.open(path, os.O_PATH)  # closing any other kind would drop this process's locks on the file
    try:
        own = re.search(rb"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{descriptor}").read_bytes())
    except OSError:  # older kernels hide it from a process that has changed its user
        own = None
    finally:
        os.close(descriptor)
    rows = (line.split(b" ") for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [
        Mount(_unescape(row[4]), _unescape(row[row.index(b"-", 6) + 1])) for row in rows if not own or row[0] == own[1]
    ]


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))
