"""What every test server has in common: a folder, ports, processes, and a URL."""

import contextlib
import fcntl
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.servers.proxy import Proxy
from tests.waiting import until

ROOT = Path(__file__).parents[2]
_port_locks = []


def program(name, environment=None):
    """The path of a server program: from `.servers/<environment>` if one is named, else the system's."""
    path = ROOT / ".servers" / environment / "bin" if environment else f"{os.environ['PATH']}:/usr/sbin"
    found = shutil.which(name, path=path)
    assert found, f"{name} is not installed: run scripts/setup"
    return found


def free_port():
    """A port that is this process's until it ends, so that a server can restart on it."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)  # below the range of outgoing connections
        lock = os.open(Path(tempfile.gettempdir(), f"leaderlib-ports-{os.getuid()}-{port}"), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            os.close(lock)
        else:
            _port_locks.append(lock)
            return port


class Daemon:
    """One server process with its children, which can be killed, frozen and started again."""

    def __init__(self, command, log, *, prefix=(), **popen):
        self.command = [*prefix, *map(str, command)]  # the prefix may enter a network namespace
        self.log = Path(log)
        self.popen = popen
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **self.popen
            )
        return self

    def signal(self, number):
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, number)
            if number == signal.SIGSTOP:
                until(self._is_frozen)  # on a busy machine its threads run on for a while, and may answer a request

    def _is_frozen(self):
        try:
            threads = [psutil.Process(thread.id) for thread in psutil.Process(self.process.pid).threads()]
            return all(thread.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE) for thread in threads)
        except psutil.NoSuchProcess:
            return self.process.poll() is not None

    def kill(self):
        self.signal(signal.SIGKILL)
        if self.process:
            self.process.wait()

    def wait_until(self, ready, timeout=60):
        """Wait for `ready()`, which may raise meanwhile. Fails with the end of the log if the process dies."""

        def check():
            assert self.process.poll() is None, f"{self.command} ended:\n{self.log.read_text()[-3000:]}"
            with contextlib.suppress(Exception):
                return ready()

        until(check, timeout)


class Service:
    """A running service, as a context manager. A subclass implements `start` and sets `url`."""

    url: str
    ttl = 3
    """A short TTL that the service grants as asked."""
    lacks = frozenset()
    """The markers of conformance tests that make no sense here."""

    def __init__(self):
        self.daemons = []

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="leaderlib-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for daemon in reversed(self.daemons):
            daemon.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        """Start the servers with `spawn`, and return once they take requests."""
        raise NotImplementedError

    def spawn(self, command, **options):
        daemon = Daemon(command, self.folder / f"daemon-{len(self.daemons)}.log", **options)
        self.daemons.append(daemon)
        return daemon.start()

    @property
    def failover(self):
        """The documented bound from the death of a holder to its successor, in seconds."""
        return self.ttl + 1

    @contextlib.contextmanager
    def proxied(self):
        """A URL of this service that passes through a Proxy, and that proxy."""
        with Proxy() as proxy:

            def reroute(match):
                return f"127.0.0.1:{proxy.route(int(match[1]))}"

            yield re.sub(r"(?:127\.0\.0\.1|localhost):(\d+)", reroute, self.url), proxy
