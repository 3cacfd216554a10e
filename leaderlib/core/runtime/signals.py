"""Lets a long-lived loop drain before SIGTERM or SIGINT has its usual effect."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

from leaderlib import forks
from leaderlib.core.runtime.drivers import Flag
from leaderlib.core.runtime.host import Host

_DEFAULTS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
_loops: set[Flag] = set()  # several, when tasks share the main thread
_caught: list[int] = []


def _drain(number: int, _: object) -> None:
    forks.check()
    if not _loops:  # a child has inherited the handler
        _restore()
        signal.raise_signal(number)
        return
    _caught.append(number)
    _restore()  # a second signal does not wait
    for stop in _loops.copy():
        stop.set()


def _restore() -> None:
    for number, default in _DEFAULTS.items():
        if signal.getsignal(number) is _drain:
            signal.signal(number, default)


def _forked() -> None:
    """A worker forked by the leader must still die of SIGTERM."""
    _loops.clear()
    _caught.clear()
    with contextlib.suppress(ValueError):  # off the main thread, it is left to the handler
        _restore()


forks.on_fork(_forked)


@contextlib.contextmanager
def draining(host: Host, stop: Flag, flush: Callable[[], None]) -> Iterator[None]:
    """Turn the signals that the program does not handle into `stop`. Afterwards, `flush` and deliver them."""
    if not host.receives_signals():
        yield
        return
    _loops.add(stop)
    for number, default in _DEFAULTS.items():
        if signal.getsignal(number) == default:
            signal.signal(number, _drain)
    try:
        yield
    finally:
        forks.check()
        _loops.discard(stop)
        if _caught:
            flush()
        if not _loops:
            _restore()
            if _caught:
                signal.raise_signal(_caught.pop())
