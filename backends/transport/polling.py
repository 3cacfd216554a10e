"""`select.poll`, in a form that lets other greenlets run under gevent, and under eventlet, which deletes it."""

from __future__ import annotations

import importlib
import select
from typing import Protocol

from leaderlib import hubs


class Poll(Protocol):
    def register(self, descriptor: int, events: int, /) -> None: ...
    def unregister(self, descriptor: int, /) -> None: ...
    def poll(self, milliseconds: float | None, /) -> list[tuple[int, int]]: ...


class _GreenPoll:
    """Unlike gevent's own, it waits in the hub of whichever thread calls it."""

    def __init__(self, library: str) -> None:
        self._select = importlib.import_module("gevent.select" if library == "gevent" else "eventlet.green.select")
        self._events: dict[int, int] = {}

    def register(self, descriptor: int, events: int) -> None:
        self._events[descriptor] = events

    def unregister(self, descriptor: int) -> None:
        del self._events[descriptor]

    def poll(self, milliseconds: float | None) -> list[tuple[int, int]]:
        if hasattr(self._select, "poll"):
            poll: Poll = self._select.poll()
            for descriptor, events in self._events.items():
                poll.register(descriptor, events)
            return poll.poll(milliseconds)
        readers = [each for each, events in self._events.items() if events & select.POLLIN]
        writers = [each for each, events in self._events.items() if events & select.POLLOUT]
        seconds = None if milliseconds is None else milliseconds / 1000
        while True:
            readable, writable, _ = self._select.select(readers, writers, [], seconds)
            # If two descriptors were ready at once, eventlet reports the second to this greenlet's next wait.
            if all(each in self._events for each in (*readable, *writable)):
                break
        return [(each, select.POLLIN) for each in readable] + [(each, select.POLLOUT) for each in writable]


def new_poll() -> Poll:
    library = hubs.patched_by()
    return _GreenPoll(library) if library else select.poll()
