"""The things that faults happen to: servers and clients, each on a host."""

import contextlib
import json
import shutil
import signal
import time

import psutil

from tests.servers import postgresql
from tests.servers.base import ROOT, Daemon


class Process:
    def __init__(self, name, host, daemon, clock=None):
        self.name, self.host, self.daemon, self.clock = name, host, daemon, clock
        self.state = "running"

    def become(self, state):
        """Be "running", "frozen" or "dead"."""
        before, self.state = self.state, state
        if state == before:
            return
        if state == "dead":
            self.kill()
            return
        if before == "dead":
            self.start()
        self.signal(signal.SIGSTOP if state == "frozen" else signal.SIGCONT)

    def start(self):
        self.daemon.start()

    def signal(self, number):
        self.daemon.signal(number)

    def kill(self):
        self.daemon.kill()


class RedisProcess(Process):
    def wipe(self):
        folder = self.daemon.command[-1].removesuffix("/redis.conf")
        shutil.rmtree(f"{folder}/appendonlydir", ignore_errors=True)


class PostgreSQLProcess(Process):
    def signal(self, number):
        self.daemon.signal(number)
        for process in postgresql.family(self.daemon):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        postgresql.crash(self.daemon)


class ClientClock:
    """A file that the client follows."""

    def __init__(self, path):
        self._path, self._seconds = path, None
        self.set(0)

    def set(self, seconds):
        if seconds != self._seconds:
            self._seconds = seconds
            draft = self._path.with_suffix(".new")
            draft.write_text(str(seconds))
            draft.replace(self._path)


class ClientProcess(Process):
    """`orders` is a folder, through whose files the client is told what to do. `python` has its leaderlib."""

    def __init__(self, name, host, history, log, *, fast_failover, orders, python, **options):
        super().__init__(name, host, Daemon([], log, cwd=orders), ClientClock(orders / f"{name}.clock"))
        self._history = history
        self._options = {"name": name, "orders": orders, **options}
        self._fast_failover = fast_failover
        self._fork_order = orders / f"{name}.fork"
        self._python = python
        with contextlib.suppress(FileExistsError):
            (orders / "tests").symlink_to(ROOT / "tests")  # to be imported without the leaderlib that is beside it
        self.start()

    @property
    def pid(self):
        return self.daemon.process.pid

    def start(self):
        options = json.dumps(self._options | {"fast_failover": self._fast_failover}, default=str)
        self.daemon.command = [*self.host.prefix, self._python, "-m", "tests.faults.client", options]
        self._fast_failover = not self._fast_failover  # every other life has a guard
        super().start()

    def kill(self):
        if (status := self.daemon.process.poll()) is not None:
            self._history.add("error", client=self.name, text=f"it ended by itself with status {status}")
        self._history.add("died", client=self.name, pid=self.pid)  # first: its guard may free the names at once
        super().kill()

    def fork(self):
        """Have it fork without Python's hooks. Whichever of the two removes the order decides whether it does."""
        self._fork_order.touch()
        for _ in range(25):
            time.sleep(0.02)
            if not self._fork_order.exists():
                return
        with contextlib.suppress(FileNotFoundError):
            self._fork_order.unlink()
            raise TimeoutError(f"{self.name} is still starting")
