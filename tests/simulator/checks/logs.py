"""leaderlib's log goes into the trace, and an error in it is a violation unless the workload has caused it."""

import contextlib
import logging

from greenlet import getcurrent

from leaderlib.events import log
from tests.simulator.network import REFUSAL


class _Handler(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def handle(self, record):
        world, text = self._world, record.getMessage()
        host = getattr(getcurrent(), "host", None)
        world.trace.add(host.name if host else "", "logs", record.levelname, text)
        if record.levelno >= logging.ERROR and REFUSAL not in text and not world.workload.expects_error(text):
            world.scheduler.fail("no unexpected error", self.format(record))


@contextlib.contextmanager
def _sent_to(handler):
    before = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.handlers, log.propagate, level = before
        log.setLevel(level)


def watching(world):
    return _sent_to(_Handler(world))


def ignoring():
    return _sent_to(logging.NullHandler())
