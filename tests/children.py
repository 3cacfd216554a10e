"""Real processes for tests to direct, read from, freeze and kill."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading

import psutil

LEADERLIB = [sys.executable, "-m", "leaderlib"]

_PRELUDE = """
import json, os, sys, time
import leaderlib
from leaderlib.clock import now

def say(*values):
    os.write(1, json.dumps(values[0] if len(values) == 1 else values).encode() + b"\\n")

coordinator = leaderlib.connect(**json.loads(os.environ["OPTIONS"]))
"""


class Child:
    """A process in a session of its own, whose output is read line by line."""

    def __init__(self, command, **variables):
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | variables,
            start_new_session=True,
            text=True,
        )
        self.pid = self.process.pid
        self.lines = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    @classmethod
    def python(cls, code, **options):
        """Runs `code` with a `coordinator` made from the options, `say(...)` and `now()`."""
        return cls([sys.executable, "-c", _PRELUDE + textwrap.dedent(code)], OPTIONS=json.dumps(options))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.signal(signal.SIGSTOP)  # or a server would replace its workers as they are killed
            for process in self.descendants():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.kill()
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        self._errors.close()

    def _listen(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self.lines.put(line.rstrip("\n"))
        self.lines.put(None)

    @property
    def errors(self):
        return os.pread(self._errors.fileno(), 1 << 20, 0).decode()

    def line(self, timeout=90):
        try:
            line = self.lines.get(timeout=timeout)
        except queue.Empty:
            line = None
        assert line is not None, f"the process said no more; its errors:\n{self.errors}"
        return line

    def hear(self, timeout=90):
        """What it said next with `say`."""
        return json.loads(self.line(timeout))

    def tell(self, line=""):
        print(line, file=self.process.stdin, flush=True)

    def descendants(self):
        try:
            return psutil.Process(self.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def wait(self, timeout=90):
        return self.process.wait(timeout)


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True
