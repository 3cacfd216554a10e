"""Writes that threads make at the same moment share one request, which costs a server little more than one does."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from leaderlib.clock import seconds_left
from leaderlib.contract import Refused
from leaderlib.errors import Unavailable

Write = TypeVar("Write")
Result = TypeVar("Result")

MOST = 32
GATHERING = 0.002
"""The longest that a write waits for the request before it. Over a slow network, requests overlap instead."""


class _Batch(Generic[Write, Result]):
    def __init__(self) -> None:
        self.writes: dict[str, Write] = {}
        self.sealed = False
        self.results: list[Result | None] = []
        self.failure = "the service did not answer in time"
        self.under_way = threading.Lock()
        self.under_way.acquire()

    def wait(self, seconds: float) -> None:
        if self.under_way.acquire(timeout=seconds):
            self.under_way.release()


class Batches(Generic[Write, Result]):
    """`send(writes, deadline)` applies all of the writes and returns a result, or applies none and returns None."""

    def __init__(self, send: Callable[[list[Write], float], Result | None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._latest: _Batch[Write, Result] | None = None

    def write(self, key: str, write: Write, deadline: float) -> Result | None:
        """As `send` for this write alone. A lone thread sends at once."""
        with self._lock:
            batch = before = self._latest
            if not batch or batch.sealed or key in batch.writes or len(batch.writes) == MOST:
                batch = self._latest = _Batch()
            batch.writes[key] = write
        if batch is before:  # its first writer will send it, unless that one has been interrupted
            batch.wait(2 * GATHERING)
        elif before and not before.results:
            before.wait(GATHERING)
        with self._lock:
            taken, batch.sealed = batch.sealed, True
        if taken:
            batch.wait(seconds_left(deadline))
        else:
            self._dispatch(batch, deadline)
        if not batch.results:
            raise Unavailable(batch.failure)
        if batch.results[0] is None and len(batch.writes) > 1:  # one of them was refused, and perhaps not this
            return self._send([write], deadline)
        return batch.results[0]

    def _dispatch(self, batch: _Batch[Write, Result], deadline: float) -> None:
        try:
            batch.results.append(self._send(list(batch.writes.values()), deadline))
        except (Unavailable, Refused) as error:  # a gateway may have passed the request on, so none is sent again
            batch.failure = str(error)
            raise
        except Exception:
            if len(batch.writes) == 1:
                raise
            batch.results.append(None)
        finally:
            batch.under_way.release()
