"""asyncio's own loop, with a simulated clock and a simulated queue in the place of its selector."""

import asyncio
import contextlib
import math
from queue import Empty


class EventLoop(asyncio.BaseEventLoop):
    def __init__(self, host):
        super().__init__()
        self.time = host.read_clock
        self._host = host
        self._selector = self
        self._wakeups = host.queue()
        self.set_task_factory(self._new_task)

    def _new_task(self, _, steps, **options):
        self._host.coroutines.append(steps)
        return _Task(len(self._host.coroutines), steps, loop=self, **options)

    def select(self, timeout):
        if timeout == 0:
            self._host.may_preempt()
        else:
            with contextlib.suppress(Empty):
                self._wakeups.get(math.inf if timeout is None else timeout)

    def _write_to_self(self):
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _process_events(self, events):
        """There are no sockets."""

    def default_exception_handler(self, context):
        if not self._host.is_dead:
            self._host.on_uncaught(context.get("exception") or RuntimeError(context["message"]))


class _Task(asyncio.Task):
    """A set of ordinary tasks is in the order of their addresses, which no seed decides."""

    def __init__(self, number, steps, **options):
        self._number = number
        super().__init__(steps, **options)

    def __hash__(self):
        return self._number
