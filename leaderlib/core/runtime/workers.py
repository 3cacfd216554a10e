"""A pool of threads that exist only while they have work.

`concurrent.futures` will not do: it joins its threads at exit, so an outage would keep the program from ending.
"""

from __future__ import annotations

from collections.abc import Callable
from queue import Empty
from threading import RLock

from leaderlib.core.runtime.host import Host
from leaderlib.events import log

Job = Callable[[], object]

IDLE_SECONDS = 2.0


def perform(job: Job) -> None:
    try:
        job()
    except BaseException:
        log.exception("unexpected error in a background thread")


class Workers:
    def __init__(self, host: Host, mutex: RLock, name: str, most: float, *, user_code: bool = False) -> None:
        self._host = host
        self._mutex = mutex
        self._name = name
        self._most = most
        self._user_code = user_code
        self._jobs = host.queue()
        self._threads = 0
        self.unfinished = 0

    def submit(self, job: Job) -> None:
        with self._mutex:
            self.unfinished += 1
            self._jobs.put(job)
            if self._threads >= min(self.unfinished, self._most):
                return
            self._threads += 1
        try:
            self._host.start_thread(self._serve, self._name, user_code=self._user_code)
        except RuntimeError:  # some versions of Python start no thread in an exit handler
            self._serve(patience=0)

    def _serve(self, patience: float = IDLE_SECONDS) -> None:
        while True:
            try:
                perform(self._jobs.get(timeout=patience))
            except Empty:
                with self._mutex:
                    if self._jobs.empty():
                        self._threads -= 1
                        return
            else:
                with self._mutex:
                    self.unfinished -= 1
