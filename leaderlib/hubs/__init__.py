"""Passing work between OS threads under gevent or eventlet, where each has a *hub* that schedules its greenlets.

A patched socket or lock works only in the hub that made it. Neither library is imported unless the program has
patched itself with it.
"""

from leaderlib.hubs.hub import A_DAY, application, current, in_background, own, run_alone
from leaderlib.hubs.patching import (
    across_patch,
    native_mutex,
    patched_by,
    start_native_thread,
    threads_are_green,
    warn_of_late_patch,
)
from leaderlib.hubs.queues import Queue, call, new_queue

__all__ = [
    "A_DAY",
    "Queue",
    "across_patch",
    "application",
    "call",
    "current",
    "in_background",
    "native_mutex",
    "new_queue",
    "own",
    "patched_by",
    "run_alone",
    "start_native_thread",
    "threads_are_green",
    "warn_of_late_patch",
]
