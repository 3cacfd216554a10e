"""Threads, mutexes and queues that block in the scheduler. A thread is a greenlet, so only one ever runs."""

import asyncio
import math
import sys
from collections import deque
from queue import Empty

from greenlet import GreenletExit, getcurrent, greenlet


class Thread(greenlet):
    def __init__(self, host, target, name):
        super().__init__(parent=host.scheduler.greenlet)
        self.host = host
        self.name = name
        self._target = target
        self._scheduler = host.scheduler
        self._is_waiting = False
        self._interruption = None
        self._resumption = self._scheduler.after(host.latency(), self._resume)

    def run(self):
        try:
            self._target()
        except BaseException as error:
            if not self.host.is_dead:
                self.host.on_uncaught(error)
        finally:
            self._target = None
            del self.host.threads[self]

    def wait(self, timeout=math.inf):
        """Block until `wake`, or for `timeout` on the host's clock."""
        self._is_waiting = True
        self._suspend(timeout / self.host.clock_rate)
        if self._interruption:
            error, self._interruption = self._interruption, None
            raise error

    def wake(self):
        if self._is_waiting:
            self._is_waiting = False
            if self._resumption:
                self._scheduler.cancel(self._resumption)
            self._resumption = self._scheduler.after(self.host.latency(), self._resume)

    def interrupt(self, error):
        """Have the present or the next `wait` raise `error`, as a signal handler can. None takes that back."""
        self._interruption = error
        self.wake()

    def preempt(self):
        """Let whatever else is ready run first."""
        self._suspend(0)

    def _suspend(self, seconds):
        if self.host.is_dead:
            raise GreenletExit
        self._resumption = None
        if seconds < math.inf:
            self._resumption = self._scheduler.after(max(seconds, 0) + self.host.latency(), self._resume)
        if not (loop := asyncio._get_running_loop()):
            self._scheduler.greenlet.switch()
            return
        # Python keeps these two for each real thread, and all greenlets share one.
        hooks = sys.get_asyncgen_hooks()
        asyncio._set_running_loop(None)
        sys.set_asyncgen_hooks(None, None)
        try:
            self._scheduler.greenlet.switch()
        finally:
            asyncio._set_running_loop(loop)
            sys.set_asyncgen_hooks(*hooks)

    def _resume(self):
        if (frozen_for := self.host.frozen_until - self._scheduler.time) <= 0:
            self._is_waiting = False
            self.switch()
        elif not self.host.is_dead:
            self._resumption = self._scheduler.after(frozen_for + self.host.latency(), self._resume)


class Mutex:
    """Stands for `threading.RLock`. A thread may be preempted just before it takes one, and just after it lets go."""

    def __init__(self, host):
        self._host = host
        self._owner = None
        self._depth = 0
        self._waiters = []

    def acquire(self):
        thread = getcurrent()
        if self._owner is not thread:
            self._host.may_preempt()
            while self._owner is not None:
                self._waiters.append(thread)
                thread._is_waiting = True
                thread._suspend(math.inf)
            self._owner = thread
        self._depth += 1
        return True

    def release(self, *_):
        self._depth -= 1
        if not self._depth:
            self._owner = None
            while self._waiters:
                self._waiters.pop().wake()
            self._host.may_preempt()

    __enter__, __exit__ = acquire, release

    def _is_owned(self):
        return self._owner is getcurrent()


class Queue:
    """Stands for `queue.SimpleQueue`."""

    def __init__(self, host):
        self._host = host
        self._items = deque()
        self._getters = []

    def empty(self):
        return not self._items

    def put(self, item):
        self._items.append(item)
        if self._getters:
            self._getters.pop(0).wake()

    def get(self, timeout=math.inf):
        thread, end = getcurrent(), self._host.read_clock() + timeout
        while not self._items:
            if (left := end - self._host.read_clock()) <= 0:
                raise Empty
            self._getters.append(thread)
            try:
                thread.wait(left)
            finally:
                if thread in self._getters:
                    self._getters.remove(thread)
        return self._items.popleft()
