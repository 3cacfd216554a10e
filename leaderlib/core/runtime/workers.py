"""A pool of threads that exist only while they have work.

`concurrent.futures` will not do: it joins its threads at exit, so an outage would keep the program from ending.
"""

from __future__ import annotations

from functools import partial
from queue import Empty
from threading import RLock

from leaderlib.core.runtime.host import Host
from leaderlib.core.runtime.timers import Job, Timers, perform

IDLE_SECONDS = 2.0


class Workers:
    def __init__(
        self, host: Host, mutex: RLock, timers: Timers, name: str, most: float, *, user_code: bool = False
    ) -> None:
        self._host = host
        self._mutex = mutex
        self._timers = timers
        self._name = name
        self._most = most
        self._user_code = user_code
        self._jobs = host.queue()
        self._threads: set[object] = set()
        self.unfinished = 0

    def submit(self, job: Job) -> None:
        with self._mutex:
            self.unfinished += 1
            self._jobs.put(job)
        self._grow()

    def _grow(self) -> None:
        thread = object()
        try:
            with self._mutex:
                if len(self._threads) >= min(self.unfinished, self._most):
                    return
                self._threads.add(thread)
            self._host.start_thread(partial(self._serve, thread), self._name, user_code=self._user_code)
        except BaseException as error:
            self._threads.discard(thread)
            # Some versions of Python start no thread in an exit handler. Any other shortage passes.
            if "shutdown" in str(error) or not self._grow_later():
                self._serve(thread, patience=0)
            if not isinstance(error, RuntimeError):
                raise

    def _grow_later(self) -> bool:
        try:
            return bool(self._timers.call_at(self._host.now() + 0.05, self._grow))
        except RuntimeError:
            return False

    def _serve(self, thread: object, patience: float = IDLE_SECONDS) -> None:
        while True:
            try:
                perform(self._jobs.get(timeout=patience))
            except Empty:
                with self._mutex:
                    if self._jobs.empty():
                        self._threads.discard(thread)
                        return
            else:
                with self._mutex:
                    self.unfinished -= 1
