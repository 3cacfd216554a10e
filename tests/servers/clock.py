"""Steps the wall clock of chosen servers, and of nothing else on the machine."""

import mmap
import subprocess
import tempfile
from pathlib import Path

from tests.servers.base import program


class SteppedClock:
    """The clock of every command that is started with `prefix`. Its monotonic clock stays true.

    A server that runs as another user must be able to enter `folder`. Programs in Go (etcd, Consul, Kubernetes)
    do not ask the C library for the time, and so ignore this.
    """

    def __init__(self, folder):
        home = Path(tempfile.mkdtemp(prefix="clock-", dir=folder))
        library, offset = home / "clock.so", home / "offset"
        source = Path(__file__).with_suffix(".c")
        subprocess.run([program("gcc"), "-shared", "-fPIC", "-O2", "-o", library, source], check=True)
        offset.write_bytes(bytes(8))
        for path in (home, library, offset):
            path.chmod(0o755)
        with offset.open("r+b") as file:
            self._nanoseconds = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        self.prefix = ["env", f"LD_PRELOAD={library}", f"CLOCK_OFFSET_FILE={offset}"]

    def set(self, seconds):
        """Put the clock `seconds` ahead of true time, or behind it if negative, at once."""
        self._nanoseconds[0] = round(seconds * 1e9)
