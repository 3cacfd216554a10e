"""A stretch of user code that runs under a lease."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from leaderlib.core.drivers import Driver
from leaderlib.core.hold import Hold
from leaderlib.core.lease import Lease, entered
from leaderlib.errors import LeaseLost

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class Block:
    """Makes the lease current, cancels an async body when it is lost, and reports a loss at the end."""

    __slots__ = ("_cancellations", "_cancelled", "hold", "lease")

    def __init__(self, hold: Hold) -> None:
        self.hold = hold
        self.lease = Lease(hold)
        self._cancelled = False

    def enter(self) -> None:
        entered.set((*entered.get(), self.lease))

    async def around(self, driver: Driver, body: Callable[[], Awaitable[T]], *, cancel: bool = False) -> T:
        """Enter, await the body, and exit."""
        try:
            self.enter()
            if cancel:
                self.cancel_on_loss()
            result = await body()
        except BaseException as error:
            await self.exit(driver, error)
            raise
        await self.exit(driver, None)
        return result

    async def exit(self, driver: Driver, error: BaseException | None) -> None:
        """Release the lease. If it was lost, raise LeaseLost, or note that on the body's own `error`."""
        try:
            self.leave()
            await self.hold.release(driver)
        except BaseException as interruption:
            self.hold.abandon()
            self._report(interruption)
            raise
        self._report(error)

    def leave(self) -> None:
        self.hold.in_block = False
        leases = entered.get()
        if leases and leases[-1] is self.lease:
            entered.set(leases[:-1])
        else:  # left out of order, or in another context than it was entered in
            entered.set(tuple(lease for lease in leases if lease is not self.lease))

    def _report(self, error: BaseException | None) -> None:
        if not self.hold.lost:
            return
        if self._cancelled:
            import asyncio

            task: asyncio.Task[Any] = self.hold.task  # type: ignore[assignment]
            if task.uncancel() <= self._cancellations and isinstance(error, asyncio.CancelledError):
                raise self.hold.error() from error
        if error is None:
            raise self.hold.error()
        if not isinstance(error, LeaseLost) or error.args != self.hold.error().args:
            error.add_note(f"Meanwhile {self.hold.error()}")

    def cancel_on_loss(self) -> None:
        from leaderlib.core.loop import post

        task: asyncio.Task[Any] = self.hold.task  # type: ignore[assignment]
        self._cancellations = task.cancelling()

        def cancel() -> None:
            if self.hold.in_block:
                self._cancelled = task.cancel()

        self.hold.on_lost(lambda: post(task.get_loop(), cancel))
