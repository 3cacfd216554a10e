"""The earlier releases, taken from this repository's history."""

import fcntl
import functools
import io
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path
from typing import NamedTuple

import leaderlib
from tests.servers.base import ROOT


class Installation(NamedTuple):
    version: str
    python: str

    def command(self, *arguments):
        return [self.python, "-P", *arguments]  # without -P, the checkout in the working directory would be imported


class Release(NamedTuple):
    version: str
    commit: str

    def __str__(self):
        return self.version

    def read(self, path):
        return _files(self.commit)[path].decode()

    def blocks(self, kind, pages=r"README\.md|docs/.*\.md"):
        """The code blocks of one kind in the pages whose paths match, by page and number."""
        block = re.compile(rf"^```{re.escape(kind)}\n(.*?)^```", re.MULTILINE | re.DOTALL)
        return {
            f"{Path(path).stem}-{number}": code
            for path in _files(self.commit)
            if re.fullmatch(pages, path)
            for number, code in enumerate(block.findall(self.read(path)))
        }

    def block(self, kind, page):
        (code,) = self.blocks(kind, re.escape(page)).values()
        return code

    def install(self, folder):
        """Into a virtual environment in `folder`, unless another test process has done so."""
        folder.mkdir(exist_ok=True)
        source, python, done = folder / "source", folder / "env/bin/python", folder / "done"
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                for path, content in _files(self.commit).items():
                    (source / path).parent.mkdir(parents=True, exist_ok=True)
                    (source / path).write_bytes(content)
                _run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
                # It shares our packages, so pip adds only those that the release had and we no longer have. A folder
                # that a .pth file names has its own .pth files ignored, which keeps the editable checkout out.
                (packages,) = folder.glob("env/lib/*/site-packages")
                (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
                _run(python, "-m", "pip", "install", "--constraint", source / "requirements-dev.lock", f"{source}[all]")
                done.touch()
        return Installation(self.version, str(python))


RELEASES = [
    Release("0.1.0", "10bb27cb6b9fd6aaa5f7f495de043f1a53c1e4fc"),
]

CHECKOUT = Installation(leaderlib.__version__, sys.executable)


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True, cwd="/")
    assert result.returncode == 0, result.stdout + result.stderr


@functools.cache
def _files(commit):
    result = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    assert result.returncode == 0, f"{result.stderr.decode()}these tests need the history: run `git fetch --unshallow`"
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}
