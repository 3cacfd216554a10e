"""Runs quick jobs at set times, on one thread that never waits for the service or for user code."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from threading import RLock

from leaderlib.core.runtime.drivers import BlockingDriver, run
from leaderlib.core.runtime.host import Host
from leaderlib.events import log

Job = Callable[[], object]


def perform(job: Job) -> None:
    try:
        job()
    except BaseException:
        log.exception("unexpected error in a background thread")


class Timers:
    def __init__(self, host: Host, mutex: RLock) -> None:
        self._host = host
        self._mutex = mutex
        self._times: list[tuple[float, int]] = []
        self._jobs: dict[int, Job] = {}
        self._numbers = itertools.count(1)
        self._wakeup = BlockingDriver(host).wakeup()
        self._running = False

    def call_at(self, when: float, job: Job) -> int:
        """Returns a number for `cancel`, which is never 0. Raises RuntimeError if it needs a thread and gets none."""
        with self._mutex:
            number = next(self._numbers)
            if not self._times or when < self._times[0][0]:
                self._wakeup.wake()
            heapq.heappush(self._times, (when, number))
            self._jobs[number] = job  # after that, in case of an interrupt
            if not self._running:
                self._host.start_thread(self._serve, "leaderlib-timers")
                self._running = True
        return number

    def cancel(self, number: int) -> None:
        with self._mutex:
            self._jobs.pop(number, None)
            if len(self._times) > 2 * len(self._jobs) + 100 or not self._jobs:
                self._times = sorted(entry for entry in self._times if entry[1] in self._jobs)
            if not self._jobs:
                self._wakeup.wake()

    def _serve(self) -> None:
        while True:
            with self._mutex:
                if not self._jobs:
                    self._running = False
                    return
                wait = self._times[0][0] - self._host.now()
                job = self._jobs.pop(heapq.heappop(self._times)[1], None) if wait <= 0 else None
            if job:
                perform(job)
            elif wait > 0:
                run(self._wakeup.wait(wait))
