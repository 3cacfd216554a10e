"""Threads that exist only while they have work.

`concurrent.futures` will not do: it joins its threads at exit, so an outage would keep the program from ending.
"""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from leaderlib.clock import now
from leaderlib.core.drivers import THREAD, run
from leaderlib.events import log

Job = Callable[[], object]

IDLE_SECONDS = 2.0


def _perform(job: Job) -> None:
    try:
        job()
    except BaseException:
        log.exception("unexpected error in a background thread")


class Workers:
    def __init__(self, name: str, most: float) -> None:
        self._name = name
        self._most = most
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._lock = threading.RLock()
        self._threads = 0
        self._unfinished = 0

    def submit(self, job: Job) -> None:
        with self._lock:
            self._unfinished += 1
            self._jobs.put(job)
            if self._threads >= min(self._unfinished, self._most):
                return
            self._threads += 1
        try:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        except RuntimeError:  # some versions of Python start no thread in an exit handler
            self._serve(patience=0)

    def drain(self, timeout: float) -> None:
        """With one thread: wait until what has been submitted so far is done."""
        if self._unfinished:
            done = threading.Event()
            self.submit(done.set)
            done.wait(timeout)

    def _serve(self, patience: float = IDLE_SECONDS) -> None:
        while True:
            try:
                _perform(self._jobs.get(timeout=patience))
            except Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


class Alarms:
    """Runs quick jobs at set times, on one thread that never waits for the service."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._times: list[tuple[float, int]] = []
        self._jobs: dict[int, Job] = {}
        self._numbers = itertools.count(1)
        self._bell = THREAD.bell()
        self._running = False

    def set(self, when: float, job: Job) -> int:
        """Returns a number for `cancel`."""
        with self._lock:
            number = next(self._numbers)
            self._jobs[number] = job
            if not self._times or when < self._times[0][0]:
                self._bell.ring()
            heapq.heappush(self._times, (when, number))
            if not self._running:
                threading.Thread(target=self._serve, name="leaderlib-alarms", daemon=True).start()
                self._running = True
        return number

    def cancel(self, number: int) -> None:
        with self._lock:
            self._jobs.pop(number, None)
            if len(self._times) > 2 * len(self._jobs) + 100 or not self._jobs:
                self._times = sorted(entry for entry in self._times if entry[1] in self._jobs)
            if not self._jobs:
                self._bell.ring()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._running = False
                    return
                wait = self._times[0][0] - now()
                job = self._jobs.pop(heapq.heappop(self._times)[1], None) if wait <= 0 else None
            if job:
                _perform(job)
            elif wait > 0:
                run(self._bell.wait(wait))
