"""Looking a host up by a deadline. The system's resolver takes no timeout, so it runs on a thread.

A lookup that outlasts its caller is not wasted: the next attempt waits for the same one, or finds its answer.
"""

from __future__ import annotations

import _socket
import contextlib
import functools
import math
import os
import queue
import socket
import threading
from collections.abc import Sequence
from typing import Any

from leaderlib import hubs
from leaderlib.clock import note_progress, now, seconds_left
from leaderlib.url import Endpoint

Addresses = Sequence[tuple[Any, ...]]

_SLOW = 0.25
"""A quicker answer is never kept, so that a name which moves is followed at once."""
_KEPT_FOR = 10.0
_ASK_AGAIN_AFTER = 1.0
"""A lookup may hang on a lost packet long after a new one would be answered."""


class SlowLookup(OSError):
    """It is still under way."""


def resolve(endpoint: Endpoint, deadline: float) -> Addresses:
    """What `socket.getaddrinfo` gives. Raises OSError."""
    with contextlib.suppress(socket.gaierror):
        numeric = _socket.getaddrinfo if hubs.patched_by() else socket.getaddrinfo  # it never blocks
        return numeric(endpoint.host.encode(), endpoint.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    addresses = _name(endpoint, os.getpid()).resolve(deadline)
    note_progress(deadline)
    return addresses


def prefetch(endpoint: Endpoint) -> None:
    with contextlib.suppress(OSError):
        resolve(endpoint, now())


class _Name:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._waiters: set[queue.SimpleQueue[Addresses | OSError]] = set()
        self._asked_at = -math.inf
        self._kept: tuple[float, Addresses] = -math.inf, ()

    def resolve(self, deadline: float) -> Addresses:
        answers: queue.SimpleQueue[Addresses | OSError] = hubs.new_queue()
        try:
            self._waiters.add(answers)
            self._start_lookup()  # even beside a kept answer, which may be outdated
            kept_until, kept = self._kept
            answer = kept if now() < kept_until else answers.get(timeout=seconds_left(deadline))
        except queue.Empty:
            raise SlowLookup("the host name was not resolved in time") from None
        finally:
            self._waiters.discard(answers)
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _start_lookup(self) -> None:
        if now() > self._asked_at + _ASK_AGAIN_AFTER:
            try:
                self._asked_at = now()
                threading.Thread(target=self._look_up, args=[now()], name="leaderlib-resolve", daemon=True).start()
            except BaseException:
                self._asked_at = -math.inf
                raise

    def _look_up(self, started: float) -> None:
        answer: Addresses | OSError
        try:
            answer = _getaddrinfo(self._endpoint)
            self._kept = now() + _KEPT_FOR if now() - started > _SLOW else -math.inf, answer
        except OSError as error:
            answer = error
        self._asked_at = -math.inf
        for waiter in self._waiters.copy():
            waiter.put(answer)


@functools.lru_cache(maxsize=256)
def _name(endpoint: Endpoint, process: int) -> _Name:
    """By process, since a fork copies no thread."""
    return _Name(endpoint)


def _getaddrinfo(endpoint: Endpoint) -> Addresses:
    host = endpoint.host.encode()  # text would load the IDNA codec
    return socket.getaddrinfo(host, endpoint.port, type=socket.SOCK_STREAM)
