"""The guard itself. It reads `[number, session, service or null]` from each line, and confirms each number."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
from typing import Any

from leaderlib.clock import now
from leaderlib.contract import Backend, Refused
from leaderlib.errors import LeaderlibError, Unavailable
from leaderlib.guard.process import SURVIVED_SIGNALS
from leaderlib.schemes import backend_for
from leaderlib.url import Url


def main(parent: str) -> None:
    for number in SURVIVED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if os.getsid(0) != os.getpid():
        sys.exit("it is a script that does not exec Python, so the guard could not watch its parent")
    _close_inherited_descriptors()
    backends = _read_requests()
    if _wait_for_exit(int(parent), max((backend.ttl for backend in backends.values()), default=0)):
        closers = [threading.Thread(target=_close, args=item) for item in backends.items()]
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join()
    os._exit(0)


def _close_inherited_descriptors() -> None:
    """Such as a server's listening socket, which would keep its port, or the writing end of our own input."""
    try:
        descriptors = list(map(int, os.listdir("/dev/fd")))
    except OSError:
        descriptors = list(range(min(os.sysconf("SC_OPEN_MAX"), 65536)))
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)


def _read_requests() -> dict[str, Backend]:
    """Returns the sessions that are open when the pipe closes, each with its backend."""
    backends: dict[str, Backend] = {}
    for line in sys.stdin.buffer:
        try:
            number, session, service = json.loads(line)
        except (ValueError, TypeError):  # half a line, whose writer or earlier reader died
            continue
        problem = ""
        try:
            if service is None:
                backends.pop(session, None)
            elif session not in backends:
                backends[session] = _backend(service)
                _warm_up(backends[session])
        except Exception as error:  # only our own errors are sure to quote no secret
            problem = str(error) if isinstance(error, LeaderlibError | ImportError) else type(error).__name__
        with contextlib.suppress(OSError):  # the parent may be dead already
            os.write(1, b"\n%b\n" % json.dumps({"confirmed": number, "problem": problem}).encode())
    return backends


def _backend(service: dict[str, Any]) -> Backend:
    with contextlib.suppress(OSError):
        os.chdir(service["folder"])  # the URL may have relative paths
    if service["imports"] and service["imports"] not in sys.path:
        sys.path.append(service["imports"])  # another package's backend may be an editable install
    backend = backend_for(Url(service["url"]))
    backend.bind(service["namespace"], service["ttl"])
    return backend


def _warm_up(backend: Backend) -> None:
    """Load what the client loads lazily now, and not at the death. Raises ConfigError for a refused login."""
    try:
        with contextlib.suppress(Unavailable, Refused):
            backend.load("guard/warm-up", now() + 0.5)
    finally:
        backend.disconnect()
        backend.forked()


def _wait_for_exit(parent: int, timeout: float) -> bool:
    """The pipe closes a moment before the process is gone. It also closes at an exec, which is no death."""
    closed_at = now()
    while os.getppid() == parent:
        if now() > closed_at + timeout:
            return False
        time.sleep(min((now() - closed_at) / 10 + 0.0002, 0.1))
    return True


def _close(session: str, backend: Backend) -> None:
    deadline, pause = now() + backend.ttl, 0.01
    while now() < deadline:
        with contextlib.suppress(Unavailable):
            return backend.close(session, now() + 1)
        time.sleep(pause)
        pause = min(2 * pause, 0.5)
    return None
