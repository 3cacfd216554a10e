"""A stretch of user code that runs under a lease, and the blocks that the running thread or task is inside."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from leaderlib.core.lease.lease import Lease
from leaderlib.core.lease.managed import ManagedLease
from leaderlib.core.runtime import Driver
from leaderlib.errors import LeaseLost

T = TypeVar("T")

_innermost: ContextVar[Block | None] = ContextVar("leaderlib.innermost", default=None)


class Block:
    """Makes the lease current, cancels an async body when it is lost, and reports a loss at the end."""

    __slots__ = ("_cancellations", "_cancelled", "is_open", "lease", "outer", "public")

    def __init__(self, lease: ManagedLease) -> None:
        self.lease = lease
        self.public = Lease(lease)
        self.outer: Block | None = None
        self.is_open = True
        self._cancelled = False

    def enter(self) -> None:
        if outer := _innermost.get():
            self.outer = outer = _open(outer)
            if outer:  # or taking each lock before leaving the last would grow the chain for ever
                outer.outer = _open(outer.outer)
        _innermost.set(self)
        self.lease.entered()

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
            await self.lease.release(driver)
        except BaseException as interruption:
            self.lease.abandon()
            self._report_loss(interruption)
            raise
        if self.lease.status.loss:
            self._report_loss(error)

    def abandon(self) -> None:
        self.leave()
        self.lease.abandon()

    def leave(self) -> None:
        """The body has ended, so a loss no longer cancels it. It may be called again."""
        self.lease.left()
        self.is_open = False
        if _innermost.get() is self:  # else it is left out of order, or in another context, and is skipped there
            _innermost.set(self.outer)

    def _report_loss(self, error: BaseException | None) -> None:
        if not self.lease.status.loss:
            return
        lost = self.lease.error()
        if self._cancelled:
            from asyncio import CancelledError

            if self.lease.owner.uncancel() <= self._cancellations and isinstance(error, CancelledError):
                raise lost from error
        if error is None:
            raise lost
        if not isinstance(error, LeaseLost) or error.args != lost.args:
            error.add_note(f"Meanwhile {lost}")

    def cancel_on_loss(self) -> None:
        from leaderlib.core.runtime.loop import post

        task = self.lease.owner
        self._cancellations = task.cancelling()

        def cancel() -> None:
            if self.is_open:
                self._cancelled = task.cancel()

        self.lease.on_lost(lambda: post(task.get_loop(), cancel))


def _open(block: Block | None) -> Block | None:
    while block and not block.is_open:
        block = block.outer
    return block


def entered() -> Iterator[Block]:
    """The blocks that the caller is inside, innermost first. A task inherits those of the code that made it."""
    block = _innermost.get()
    while block := _open(block):
        yield block
        block = block.outer


def current_lease() -> Lease | None:
    """The lease of the innermost lock, singleton, job or leadership that this thread or task is inside."""
    return next((block.public for block in entered()), None)


def blocked_by(waiter: ManagedLease, driver: Driver) -> list[ManagedLease]:
    """The leases of the same coordinator whose blocks cannot end for as long as the caller waits."""
    return [
        lease
        for block in entered()
        if (lease := block.lease).runtime is waiter.runtime
        and not lease.status.released_at
        # The caller's own; its thread's, from before the event loop began; or a task's on the loop that it blocks.
        and (lease.owner in (waiter.owner, waiter.thread) or (driver.blocks and lease.thread is waiter.thread))
    ]
