"""A test's own threads. Those of the whole process come and go with whatever ran before it."""

import contextlib
import threading
from unittest import mock


class Started(list):
    def alive(self):
        return sum(thread.is_alive() for thread in self.copy())


@contextlib.contextmanager
def started_threads():
    """The threads that this one starts inside the block, and those that they start in turn."""
    origin, started, start = threading.current_thread(), Started(), threading.Thread.start

    def record(thread):
        if threading.current_thread() in [origin, *started]:
            started.append(thread)
        start(thread)

    with mock.patch.object(threading.Thread, "start", record):
        yield started
