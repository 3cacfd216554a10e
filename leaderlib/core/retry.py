"""The one retry policy: only Unavailable is retried, with jitter, inside a deadline."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

from leaderlib.clock import now
from leaderlib.core.drivers import Driver, Flag
from leaderlib.errors import Unavailable

T = TypeVar("T")

_SHORTEST_ATTEMPT = 0.02  # a shorter one could only replace the real cause with "no answer in time"


class Stopped(Exception):
    """A wait was called off."""


async def retry(
    driver: Driver,
    attempt: Callable[[], Awaitable[T]],
    failure: Unavailable,
    *,
    until: float,
    stop: tuple[Flag, ...] = (),
    longest_backoff: float = 0.5,
) -> T:
    """Repeat an attempt that has just ended in `failure`. Raises the last failure at `until`, or Stopped."""
    import tenacity  # here, because it would double the time to import leaderlib

    async def back_off(seconds: float) -> None:
        if await driver.sleep(min(seconds, until - now()), *stop):
            raise Stopped

    async def once() -> T:
        nonlocal failure
        if until - now() < _SHORTEST_ATTEMPT:
            raise failure
        try:
            return await attempt()
        except Unavailable as error:
            failure = error
            raise

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        wait=tenacity.wait_random_exponential(multiplier=0.01, max=longest_backoff),
        stop=lambda _: until - now() < _SHORTEST_ATTEMPT,
        sleep=back_off,
        reraise=True,
    )
    return await retrying(once)
