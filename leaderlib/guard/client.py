"""The holder's side: it tells the guard of each session, and warns whenever the guard has not confirmed them.

No caller waits for the guard. A request is in the pipe before the first claim is sent, so a guard that is still
starting when its parent dies finds it there. A thread reads the replies, and replaces a guard that has ended.
"""

from __future__ import annotations

import contextlib
import json
import os
import posix
import selectors
import threading
import time
from _thread import RLock
from typing import Any

from leaderlib import forks, interpreter
from leaderlib.clock import now
from leaderlib.events import log
from leaderlib.guard.process import GuardProcess, open_pipe
from leaderlib.schemes import backend_class
from leaderlib.url import Url

CONFIRM_SECONDS = 15.0
"""Ample for Python and a client library to load on a busy machine."""
MOST_RESTARTS = 3
"""Counted from the newest session, so that a guard which keeps dying is given up."""

_CHECK_INTERVAL = 2.0


class GuardClient:
    """One for each process. It starts the guard with the first session and stops it after the last."""

    def __init__(self) -> None:
        self._lock = RLock()  # for everything below; native, since several hubs may share it
        self._sessions: dict[str, dict[str, Any]] = {}
        self._pinned = False
        # It outlives each guard, so that a replacement still waits for the children that were forked earlier.
        # The reading end stays open here too, so a write never raises SIGPIPE.
        self._pipe: tuple[int, int] | None = None
        self._process: GuardProcess | None = None
        self._untried: list[str] = []  # interpreters
        self._restarts = 0
        self._told: set[str] = set()
        self._unsent = b""
        self._requested = self._confirmed = 0  # numbers of requests
        self._has_replied = False
        self._silent_since = 0.0
        self._warned: set[str] = set()

    @property
    def pid(self) -> int:
        """The guard's process id, or 0 if there is none."""
        process = self._process
        return process.pid if process else 0

    def add(self, session: str, service: dict[str, Any]) -> None:
        with self._lock:
            self._sessions[session] = service
            self._restarts = 0
            problem = "" if self._process else self._start()
            self._send()
        self._warn(problem)

    def remove(self, session: str) -> None:
        with self._lock:
            self._sessions.pop(session, None)
            if self._sessions or self._pinned:
                self._send()
            else:
                self.stop()

    def pin(self) -> int:
        """Start the guard, and keep it until `stop`. Returns a descriptor that holds it back while a copy is open."""
        with self._lock:
            self._pinned = True
            pipe = self._pipe = self._pipe or open_pipe()
            problem = "" if self._process else self._start()
        self._warn(problem)
        return pipe[1]

    def stop(self) -> None:
        with self._lock:
            process, pipe, self._process, self._pipe = self._process, self._pipe, None, None
            if process:
                process.kill()
            for end in pipe or ():
                posix.close(end)

    def awaits_reply(self) -> bool:
        return bool(self._process) and self._confirmed < self._requested

    def _start(self, problem: str = "") -> str:
        """Start a guard, on the next interpreter if the last one had a `problem`. Returns why it could not."""
        try:
            if not problem:
                self._untried = interpreter.candidates()
            self._pipe = self._pipe or open_pipe()
        except OSError as error:
            return f"the guard cannot start ({error})"
        while self._untried:
            try:
                self._spawn(self._untried.pop(0), self._pipe[0])
            except (OSError, RuntimeError, ValueError) as error:
                problem = f"the guard cannot start ({error})"
            else:
                return ""
        return problem

    def _spawn(self, python: str, requests: int) -> None:
        process = GuardProcess(python, requests)
        self._process, self._has_replied, self._silent_since = process, False, now()
        self._told, self._unsent = set(), b"\n"  # its predecessor may have left half a line
        self._send()
        try:  # last, because a green thread runs at once, and the lock does not keep it out
            threading.Thread(target=self._monitor, args=[process], name="leaderlib-guard", daemon=True).start()
        except RuntimeError:
            self._process = None
            process.kill()
            posix.close(process.replies)
            raise

    def _send(self) -> None:
        """Write as much as the pipe takes. The guard's next reply shows that there is room for more."""
        if not self._process or not self._pipe:
            return
        with contextlib.suppress(OSError):
            for session in self._told ^ self._sessions.keys():
                self._write(self._pipe[1])
                if self._confirmed == self._requested:
                    self._silent_since = now()
                self._requested += 1
                self._unsent = json.dumps([self._requested, session, self._sessions.get(session)]).encode() + b"\n"
                self._told ^= {session}
            self._write(self._pipe[1])

    def _write(self, pipe: int) -> None:
        while self._unsent:
            self._unsent = self._unsent[posix.write(pipe, self._unsent) :]

    def _monitor(self, process: GuardProcess) -> None:
        """The thread of one guard."""
        unread, last_output = b"", "it gave no reason"
        with selectors.DefaultSelector() as selector:
            selector.register(process.replies, selectors.EVENT_READ)
            while True:
                if not selector.select(_CHECK_INTERVAL):
                    if not self._check(process):
                        break
                elif data := posix.read(process.replies, 65536):
                    *lines, unread = (unread + data).split(b"\n")
                    for line in filter(None, lines):
                        if not self._take_reply(process, line):
                            last_output = line.decode(errors="replace")
                else:
                    break
        posix.close(process.replies)
        self._replace(process, last_output)

    def _check(self, process: GuardProcess) -> bool:
        """Warn of a guard that is silent. Says whether it still runs, since a fork may keep its output open."""
        with self._lock:
            is_late = self.awaits_reply() and now() > self._silent_since + CONFIRM_SECONDS
            is_running = process.is_running()
        if is_late and is_running:
            self._warn(f"the guard (process {process.pid}) has not answered for {CONFIRM_SECONDS:g} s")
        return is_running

    def _take_reply(self, process: GuardProcess, line: bytes) -> bool:
        """Says whether the line was a reply, rather than other output."""
        try:
            reply = json.loads(line)
            number, problem = reply["confirmed"], reply["problem"]
        except (ValueError, LookupError, TypeError):
            return False
        with self._lock:
            if self._process is not process:
                return True
            is_first = not self._has_replied
            self._confirmed, self._has_replied, self._silent_since = number, True, now()
            self._send()
        if problem:
            self._warn(f"the guard cannot use the service ({problem})")
        elif is_first:
            log.debug("the guard (process %d) is ready", process.pid)
        return True

    def _replace(self, process: GuardProcess, last_output: str) -> None:
        with self._lock:
            if self._process is not process:
                return
            process.kill()
            self._process = None
            has_worked = self._has_replied
            if not has_worked:
                problem = self._start(f"the guard ended while starting on {process.python} ({last_output})")
            elif self._restarts < MOST_RESTARTS:
                self._restarts += 1
                problem = self._start()
            else:
                problem = "the guard keeps being killed"
        if has_worked and not problem:
            log.warning("the guard (process %d) has died, and another was started", process.pid)
        self._warn(problem)

    def _warn(self, problem: str) -> None:
        if problem and problem not in self._warned:
            self._warned.add(problem)
            log.warning("fast_failover is not in effect, so after a crash failover will take the TTL: %s", problem)


_clients = [GuardClient()]  # those of ancestors come first: their pipes stay open for as long as this child lives
forks.on_fork(lambda: _clients.append(GuardClient()))


def current() -> GuardClient:
    """This process's client."""
    forks.check()
    return _clients[-1]


class Guarded:
    """Tells the guard of one coordinator's sessions. Neither method raises, and `closed` runs no log handler."""

    def __init__(self, url: str, namespace: str, ttl: float) -> None:
        self._ttl = ttl
        self._service = {"url": url, "namespace": namespace, "ttl": ttl, "folder": "", "imports": ""}
        with contextlib.suppress(OSError):  # it was deleted
            self._service["folder"] = os.getcwd()
        with contextlib.suppress(ValueError):  # a script has no location to import it from
            self._service["imports"] = interpreter.folder_of(backend_class(Url(url)).__module__.partition(".")[0])

    def opened(self, session: str) -> None:
        client = current()
        client.add(session, self._service)
        try:
            forks.check_may_run_in_background()
        except RuntimeError:  # the reply must not wake a thread just as uWSGI forks
            deadline = now() + min(self._ttl / 5, 2)
            while client.awaits_reply() and now() < deadline:
                time.sleep(0.005)

    def closed(self, session: str) -> None:
        current().remove(session)
