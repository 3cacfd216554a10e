"""The things that faults happen to: servers and clients, each on a host."""

import contextlib
import json
import shutil
import signal
import sys

import psutil

from tests.servers import postgresql
from tests.servers.base import ROOT, Daemon


class Process:
    def __init__(self, name, host, daemon):
        self.name, self.host, self.daemon = name, host, daemon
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


class ClientProcess(Process):
    def __init__(self, name, host, history, log, *, fast_failover, **options):
        super().__init__(name, host, Daemon([], log, cwd=ROOT))
        self._history = history
        self._options = {"name": name, **options}
        self._fast_failover = fast_failover
        self._clock = options["clock"]
        self.skew(0)
        self.start()

    @property
    def pid(self):
        return self.daemon.process.pid

    def start(self):
        options = json.dumps(self._options | {"fast_failover": self._fast_failover}, default=str)
        self.daemon.command = [*self.host.prefix, sys.executable, "-m", "tests.faults.client", options]
        self._fast_failover = not self._fast_failover  # every other life has a guard
        super().start()

    def kill(self):
        if (status := self.daemon.process.poll()) is not None:
            self._history.add("error", client=self.name, text=f"it ended by itself with status {status}")
        self._history.add("died", client=self.name, pid=self.pid)  # first: its guard may free the names at once
        super().kill()

    def skew(self, seconds):
        draft = self._clock.with_suffix(".new")
        draft.write_text(str(seconds))
        draft.replace(self._clock)
