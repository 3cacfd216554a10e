"""What leaderlib takes from its process, simulated: the clocks, random numbers, threads and event loops."""

import contextlib
import contextvars
import math
from datetime import UTC, datetime, timedelta

from greenlet import getcurrent

from leaderlib.core.runtime.host import Host
from tests.simulator.event_loop import EventLoop
from tests.simulator.threads import Mutex, Queue, Thread

START = datetime(2030, 1, 1, tzinfo=UTC)
TICK = 1e-7
"""What a look at the clock costs, so that a thread never sees the same time twice."""


class SimulatedHost(Host):
    def __init__(self, name, scheduler, random, on_uncaught, *, clock_rate, clock_skew, preemption, slowness):
        self.name = name
        self.scheduler = scheduler
        self.on_uncaught = on_uncaught
        self.clock_rate = clock_rate
        self.threads = {}
        self.coroutines = []
        self.frozen_until = 0.0
        self.is_dead = False
        self._random = random
        self._uptime = random.uniform(100, 100_000)
        self._clock_skew = clock_skew
        self._preemption = preemption
        self._slowness = slowness
        self._ambush = None
        self._points_to_ambush = 0

    # What leaderlib sees

    def now(self):
        scheduler = self.scheduler
        if getcurrent() is scheduler.greenlet or scheduler.is_time_stopped:  # a check is looking
            return self._uptime + scheduler.time * self.clock_rate
        scheduler.time += TICK
        moment = self.read_clock()
        self.may_preempt()  # after the reading, which may therefore be stale when it is used
        return moment

    def wall_clock(self):
        return START + timedelta(seconds=self.scheduler.time + self._clock_skew)

    def random_bytes(self, count):
        return self._random.randbytes(count)

    def mutex(self):
        return Mutex(self)

    def queue(self):
        return Queue(self)

    def start_thread(self, target, name, *, user_code=False):
        thread = Thread(self, target, name)
        self.threads[thread] = None
        return thread

    def current_thread(self):
        return getcurrent()

    def receives_signals(self):
        return False

    def new_event_loop(self):
        return EventLoop(self)

    def share(self, client):
        return client

    # What the simulator sees

    def read_clock(self):
        return self._uptime + self.scheduler.time * self.clock_rate

    def latency(self):
        """How long a thread that is ready waits for a processor. This is what picks the interleaving."""
        return self._slowness * self._random.random() ** 3 + 1e-6

    def may_preempt(self):
        """Called wherever a thread reads the clock, and where it takes or releases a mutex."""
        if not (self._ambush or self._random.random() < self._preemption):
            return
        if (thread := getcurrent()) not in self.threads or self.is_dead:
            return
        if self._ambush:
            self._points_to_ambush -= 1
            if self._points_to_ambush:
                return
            self._spring()
        thread.preempt()

    def ambush(self, action, patience):
        """Call `action` in the middle of some thread's work, or else after `patience`. Mostly, all are asleep."""
        self._spring()
        self._ambush, self._points_to_ambush = action, self._random.randint(1, 20)
        self.scheduler.after(patience, lambda: self._ambush is action and self._spring())

    def _spring(self):
        if self._ambush:
            self.scheduler.after(0, self._ambush)
            self._ambush = None

    def freeze(self, seconds):
        self.frozen_until = max(self.frozen_until, self.scheduler.time + seconds)

    def kill(self):
        self.frozen_until, self.is_dead = math.inf, True

    def unwind(self):
        """Free the stacks of a dead host's threads and tasks. Whatever they still try to wait for raises."""
        while self.threads or self.coroutines:
            if self.threads:
                thread = next(iter(self.threads))
                thread.throw()
                self.threads.pop(thread, None)
                continue
            steps = self.coroutines.pop()
            while steps.cr_frame:
                with contextlib.suppress(BaseException):
                    contextvars.Context().run(steps.close)
