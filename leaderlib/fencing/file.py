"""The fence for a file."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from leaderlib.errors import ConfigError
from leaderlib.mounts import mount_of

from .tokens import check_token, stale, unreadable


class FileFence:
    """Guards the replacement of one file. It takes no lock, so a frozen writer cannot block its successor.

    Beside the file is a folder with an empty *mark* named by the highest token, and each writer's *draft*. A writer
    makes its draft and its mark, looks for a higher mark, deletes lower drafts, and renames its own into place. Of
    two writers, then, either the lower sees the higher's mark, or the higher deletes its draft before writing.

    That needs a local file system. `single_host=True` accepts any, and promises that all writers share one machine.
    """

    def __init__(self, path: str | os.PathLike[str], *, single_host: bool = False) -> None:
        self.path = Path(path).resolve()  # so that every symbolic link to the file meets the same fence
        self._folder = self.path.with_name(f".{self.path.name}.fence")
        self._single_host = single_host

    def write(self, data: bytes | str, token: int) -> None:
        """Replace the file with `data` (text as UTF-8), atomically and durably, or raise StaleToken.

        Raises ConfigError if other writers could reach the file without meeting this fence.
        """
        check_token(token)
        if not isinstance(data, str | bytes | bytearray | memoryview):
            raise TypeError(f"the data must be bytes or str, not {type(data).__name__}")
        content = data.encode() if isinstance(data, str) else memoryview(data)
        self._check_location()
        self._folder.mkdir(exist_ok=True)
        self._entries(token)
        draft = self._folder / f"{token}.{os.urandom(8).hex()}"
        try:
            with draft.open("xb") as file:
                with suppress(FileNotFoundError):
                    os.fchmod(file.fileno(), stat.S_IMODE(self.path.stat().st_mode))
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.close(os.open(self._folder / str(token), os.O_CREAT | os.O_RDONLY, 0o666))
            _sync(self._folder)  # the mark must reach the disk before the data that it protects
            _sync(self.path.parent)
            lower = [name for name, number in self._entries(token).items() if number < token]
            # Drafts go before marks: a listing that is under way may miss both the old mark and the new one.
            for name in sorted(lower, key=str.isdigit):
                (self._folder / name).unlink(missing_ok=True)
            try:
                os.replace(draft, self.path)
            except FileNotFoundError:
                self._entries(token)
                raise
        finally:
            draft.unlink(missing_ok=True)
        _sync(self.path.parent)

    def _check_location(self) -> None:
        mount = mount_of(str(self.path))
        if mount.point == str(self.path):
            raise ConfigError(
                f"{self.path} is mounted by itself, without the fence beside it: mount its folder instead"
            )
        if not mount.local and not self._single_host:
            raise ConfigError(
                f"{self.path} is on {mount.kind}, where a writer may not see another machine's token in time: "
                "move it to a local disk, or pass single_host=True if no other machine or VM ever writes it"
            )

    def _entries(self, token: int) -> dict[str, int]:
        """The token of each mark and draft. Raises StaleToken if a mark is above `token`."""
        names = [name for name in os.listdir(self._folder) if name[0] not in ".@"]  # those are the file system's own
        if unknown := [name for name in names if not re.fullmatch(r"[0-9]+(\.\w+)?", name)]:
            raise unreadable(str(self.path), f"{self._folder.name}/{unknown[0]}")
        entries = {name: int(name.partition(".")[0]) for name in names}
        highest = max((number for name, number in entries.items() if name.isdigit()), default=0)
        if highest > token:
            raise stale(str(self.path), token, highest)
        return entries


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
