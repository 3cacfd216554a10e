"""`select.poll`, in a form that lets other greenlets run under gevent, and under eventlet, which deletes it."""

from __future__ import annotations

import importlib
import select
from typing import Protocol, cast

from leaderlib import hubs


class Poll(Protocol):
    def register(self, descriptor: int, events: int, /) -> None: ...
    def unregister(self, descriptor: int, /) -> None: ...
    def poll(self, milliseconds: float | None, /) -> list[tuple[int, int]]: ...


class _PollBySelect:
    def __init__(self) -> None:
        self._events: dict[int, int] = {}

    def register(self, descriptor: int, events: int) -> None:
        self._events[descriptor] = events

    def unregister(self, descriptor: int) -> None:
        del self._events[descriptor]

    def poll(self, milliseconds: float | None) -> list[tuple[int, int]]:
        readers = [each for each, events in self._events.items() if events & select.POLLIN]
        writers = [each for each, events in self._events.items() if events & select.POLLOUT]
        seconds = None if milliseconds is None else milliseconds / 1000
        readable, writable, _ = importlib.import_module("eventlet.green.select").select(readers, writers, [], seconds)
        return [(each, select.POLLIN) for each in readable] + [(each, select.POLLOUT) for each in writable]


def new_poll() -> Poll:
    if library := hubs.patched_by(sockets=False):  # threads are greenlets, even if `select` was left unpatched
        return cast(Poll, importlib.import_module("gevent.select").poll()) if library == "gevent" else _PollBySelect()
    return select.poll() if hasattr(select, "poll") else _PollBySelect()
