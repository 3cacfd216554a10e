"""The lease as users see it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from leaderlib.checks import check_callback
from leaderlib.core.lease.managed import ManagedLease
from leaderlib.core.runtime import FOREVER, run
from leaderlib.durations import Duration, seconds
from leaderlib.events import call_quietly


class Lease:
    """The right to a name. It renews itself until it is released or lost."""

    __slots__ = ("_managed",)

    def __init__(self, managed: ManagedLease) -> None:
        self._managed = managed

    def __repr__(self) -> str:
        return f"<Lease {self.name!r} token={self.token} {'valid' if self.valid else 'invalid'}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a lease cannot leave its process: pass lease.token instead")

    @property
    def name(self) -> str:
        return self._managed.name

    @property
    def token(self) -> int:
        """The fencing token: larger than that of every earlier grant of this name."""
        return self._managed.claim.token

    @property
    def valid(self) -> bool:
        """Whether nobody else can hold the name at this instant. Reads only the clock; once false, false for good."""
        return self._managed.remaining() > 0

    @property
    def remaining(self) -> float:
        """For how many seconds it stays valid if no further renewal gets through."""
        return self._managed.remaining()

    @property
    def should_stop(self) -> bool:
        """Whether it is lost or released, or its holder has been asked to step down."""
        return self._managed.is_set or not self._managed.remaining()

    def check(self) -> None:
        """Raises LeaseLost unless it is valid."""
        self._managed.check()

    def wait_for_stop(self, timeout: Duration | None = None) -> bool:
        """Sleep until `should_stop` or the timeout, and return `should_stop`."""
        return run(self._managed.wait_for_stop(self._managed.runtime.blocking, patience(timeout)))

    async def await_for_stop(self, timeout: Duration | None = None) -> bool:
        return await self._managed.wait_for_stop(self._managed.runtime.on_loop, patience(timeout))

    def on_lost(self, callback: Callable[[Lease], object]) -> None:
        """Call `callback(lease)` once, on a thread of its own, if it is lost; here and now if it already is."""
        check_callback(callback, "on_lost")
        call = partial(call_quietly, callback, self)
        if self._managed.loss():
            call()
        else:
            self._managed.on_lost(partial(self._managed.runtime.callbacks.submit, call))

    def release(self) -> None:
        """Give the name up. It may be called again, and never touches a successor's grant."""
        run(self._managed.release(self._managed.runtime.blocking))

    async def arelease(self) -> None:
        await self._managed.release(self._managed.runtime.on_loop)


def patience(timeout: Duration | None) -> float:
    """A user's `timeout` in seconds."""
    return FOREVER if timeout is None else seconds(timeout, "timeout")
