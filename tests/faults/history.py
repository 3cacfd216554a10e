"""What happened, as one file of JSON lines that every process of a run appends to.

Each event has `at`, on the clock that all processes of the machine share, and a `kind`:

    the run     setup · fault, unconfirmed, mended · died · healed · accepted, ledger · end
    a client    started, served · promise, release · written, fenced · ran, done, future slot ·
                turned away, ended · child hung · error

A client's events have the `pid` that the run started and kills, and the `process` that wrote them, which may be a fork.
"""

import json
import os
from types import SimpleNamespace

from leaderlib.clock import now


class Event(SimpleNamespace):
    pass


class History:
    def __init__(self, path, **author):
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        self._author = author
        self._events = []
        self._offset = 0

    def add(self, kind, **fields):
        # One write with no lock and no buffer: a process that is killed or frozen here harms nobody.
        line = json.dumps({"at": now(), "kind": kind} | self._author | fields)
        os.write(self._descriptor, f"{line}\n".encode())

    def read(self):
        """Every event so far, oldest first."""
        text = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._offset, self._offset)
        whole = text[: text.rfind(b"\n") + 1]
        self._offset += len(whole)
        # A write that crosses a page can be cut short by a kill, and then the next event shares its line.
        self._events += [Event(**json.loads(line[line.rindex(b'{"at"') :])) for line in whole.splitlines()]
        self._events.sort(key=lambda event: event.at)
        return self._events


def select(events, *kinds):
    return [event for event in events if event.kind in kinds]
