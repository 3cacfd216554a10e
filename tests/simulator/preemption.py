"""In some histories a thread may be preempted at any call in leaderlib, which is where CPython switches threads too.

That finds the races of code that takes no mutex. It is several times slower, so most histories go without.
"""

import contextlib
import importlib
import pkgutil
import sys

from greenlet import getcurrent

from leaderlib import core, recipes
from leaderlib.core.runtime import lifetime

SHARE = 0.1


def _source_files():
    """They are imported now, since an import inside a function would add calls to a process's first history only."""
    packages = (pkgutil.walk_packages(package.__path__, f"{package.__name__}.") for package in (core, recipes))
    modules = [importlib.import_module(module.name) for package in packages for module in package]
    return {module.__file__ for module in modules if module is not lifetime}  # which is about the real process


_FILES = _source_files()


@contextlib.contextmanager
def at_every_call(world):
    scheduler, before = world.scheduler, sys.getprofile()

    def on_event(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename in _FILES:
            thread = getcurrent()
            if thread is not scheduler.greenlet and not scheduler.is_time_stopped:
                sys.call_tracing(thread.host.may_preempt, ())  # or other threads would get no events meanwhile

    if world.random.random() < SHARE:
        world.trace.add("history", "threads are preempted at any call")
        sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(before)
