"""Virtual time, and the one list of everything that is going to happen. Nothing here knows of leaderlib."""

import contextlib
import heapq
import itertools

import greenlet


class Violation(BaseException):
    """A promise was broken. It ends the history."""


class Scheduler:
    """Runs one action at a time, in the order of their times. Each is a *step*."""

    def __init__(self, most_steps):
        self.time = 0.0
        """The true time in seconds, which no simulated process can read."""
        self.steps = 0
        self.greenlet = greenlet.getcurrent()
        """Where steps begin and end. A simulated thread that blocks switches back to it."""
        self.is_time_stopped = False
        self.after_each_step = []
        self._most_steps = most_steps
        self._events = []
        self._numbers = itertools.count()

    def after(self, delay, action):
        """Returns an event for `cancel`."""
        event = [self.time + delay, next(self._numbers), action]
        heapq.heappush(self._events, event)
        return event

    def cancel(self, event):
        event[2] = None

    def run_for(self, seconds):
        end, events = self.time + seconds, self._events
        while events and events[0][0] <= end:
            time, _, action = heapq.heappop(events)
            if not action:
                continue
            if time > self.time:
                self.time = time
            self.steps += 1
            action()
            for check in self.after_each_step:
                check()
            if self.steps > self._most_steps:
                self.fail("progress", f"something spins: {self.steps:,} steps were not enough")
        self.time = max(self.time, end)

    @contextlib.contextmanager
    def time_stopped(self):
        """Lets a check that runs on a simulated thread read the clocks, without being preempted for it."""
        self.is_time_stopped = True
        yield
        self.is_time_stopped = False

    def fail(self, promise, detail):
        """End the history here. On a simulated thread a plain `raise` would not do, since leaderlib might catch it."""
        self.greenlet.throw(Violation(f"{promise}: {detail}"))
