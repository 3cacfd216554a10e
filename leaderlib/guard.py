"""Failover in milliseconds: a small process that closes this one's sessions as soon as it has died.

The guard acts only on proof. Its standard input is a pipe that forked children inherit, so end-of-file means that
all of them are gone, and it also waits until its parent has exited. A frozen or cut-off holder gives neither sign,
and there the TTL decides, as it does if the guard dies too. URLs and sessions are secrets, and travel by that pipe.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from typing import Any

from leaderlib import forks
from leaderlib.clock import now
from leaderlib.contract import Backend
from leaderlib.core.drivers import THREAD, run
from leaderlib.core.retry import retry
from leaderlib.errors import LeaderlibError, Unavailable
from leaderlib.events import log
from leaderlib.schemes import backend_for
from leaderlib.url import Url


class _Link:
    """This process's end: it starts the guard with the first session and dismisses it after the last."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe = -1
        self._sessions: dict[str, dict[str, Any]] = {}
        self._pinned = False

    def add(self, session: str, service: dict[str, Any]) -> None:
        with self._lock:
            self._sessions[session] = service
            try:
                if not self._process or self._process.poll() is not None:
                    self._start()
                self._send()
            except OSError as error:
                log.warning("cannot start the guard (%s): after a crash, failover will take the TTL", error)

    def remove(self, session: str) -> None:
        with self._lock:
            self._sessions.pop(session, None)
            if not self._process or self._process.poll() is not None:
                return
            if self._sessions or self._pinned:
                self._send()
            else:
                self.dismiss()

    def pin(self) -> tuple[int, int]:
        """Start the guard and keep it. Returns its process id, and a descriptor that holds it back while open."""
        with self._lock:
            self._pinned = True
            return (self._process or self._start()).pid, self._pipe

    def _start(self) -> subprocess.Popen[bytes]:
        if self._pinned and self._process:
            raise OSError("it has died, and a new one could not tell when the command has ended")
        self.dismiss()
        theirs, self._pipe = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid())],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                start_new_session=True,  # a signal to this process's group must not reach it
            )
        finally:
            os.close(theirs)
        return self._process

    def dismiss(self) -> None:
        with self._lock:
            if self._process:
                self._process.kill()
                self._process.wait()
            if self._pipe >= 0:
                os.close(self._pipe)
            self._process, self._pipe = None, -1

    def _send(self) -> None:
        with open(self._pipe, "w", closefd=False) as pipe:
            print(json.dumps(self._sessions), file=pipe)


link = _Link()
_parents: list[_Link] = []


def _forked() -> None:
    global link
    _parents.append(link)  # its pipe stays open here, for as long as this child lives
    link = _Link()


forks.on_fork(_forked)


class Guarded:
    """Tells the guard of one coordinator's sessions."""

    def __init__(self, url: str, namespace: str, ttl: float) -> None:
        self._service = {"url": url, "namespace": namespace, "ttl": ttl, "folder": os.getcwd()}

    def opened(self, session: str) -> None:
        link.add(session, self._service)

    def closed(self, session: str) -> None:
        link.remove(session)


def _backend(service: dict[str, Any]) -> Backend:
    with contextlib.suppress(OSError):
        os.chdir(service["folder"])  # the URL may have relative paths
    backend = backend_for(Url(service["url"]))
    backend.bind(service["namespace"], service["ttl"])
    with contextlib.suppress(LeaderlibError):  # load what the client loads lazily now, and not at the death
        backend.load("guard/warm-up", now() + 0.5)
    backend.disconnect()
    backend.forked()
    return backend


def _close(session: str, backend: Backend) -> None:
    def attempt() -> None:
        backend.close(session, now() + 1)

    try:
        attempt()
    except Unavailable as error:
        run(retry(THREAD, partial(THREAD.call, attempt), error, until=now() + backend.ttl))


def main(parent: int) -> None:
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:  # a service manager signals every process of a unit
        signal.signal(number, signal.SIG_IGN)
    backends: dict[str, Backend] = {}
    for line in sys.stdin:
        if line.endswith("\n"):
            backends = {id: backends.get(id) or _backend(service) for id, service in json.loads(line).items()}
    # The pipe closes a moment before the process is gone. It also closes at an exec, which is no death.
    closed_at = now()
    while os.getppid() == parent:
        if all(now() > closed_at + backend.ttl for backend in backends.values()):
            return
        time.sleep(min((now() - closed_at) / 10 + 0.0002, 0.1))
    closers = [threading.Thread(target=_close, args=item) for item in backends.items()]
    for closer in closers:
        closer.start()
    for closer in closers:
        closer.join()


if __name__ == "__main__":
    main(int(sys.argv[1]))
    os._exit(0)
