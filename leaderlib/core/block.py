"""A stretch of user code that runs under a lease, and the blocks that the running thread or task is inside."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from threading import get_ident
from typing import TYPE_CHECKING, Any, TypeVar

from leaderlib.core.drivers import Driver
from leaderlib.core.hold import Hold
from leaderlib.core.lease import Lease
from leaderlib.errors import LeaseLost

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_innermost: ContextVar[Block | None] = ContextVar("leaderlib.innermost", default=None)
_borrowed: ContextVar[tuple[int, Block | None]] = ContextVar("leaderlib.borrowed", default=(0, None))


class Block:
    """Makes the lease current, cancels an async body when it is lost, and reports a loss at the end."""

    __slots__ = ("_cancellations", "_cancelled", "hold", "lease", "outer")

    def __init__(self, hold: Hold) -> None:
        self.hold = hold
        self.lease = Lease(hold)
        self.outer: Block | None = None
        self._cancelled = False

    def enter(self) -> None:
        if outer := _innermost.get():
            self.outer = outer = _open(outer)
            if outer:  # or taking each lock before leaving the last would grow the chain for ever
                outer.outer = _open(outer.outer)
        _innermost.set(self)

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
            self._leave()
            await self.hold.release(driver)
        except BaseException as interruption:
            self.hold.abandon()
            self._report(interruption)
            raise
        if self.hold.lost:
            self._report(error)

    def abandon(self) -> None:
        self._leave()
        self.hold.abandon()

    def _leave(self) -> None:
        self.hold.in_block = False
        if _innermost.get() is self:  # else it is left out of order, or in another context, and is skipped there
            _innermost.set(self.outer)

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


def _open(block: Block | None) -> Block | None:
    while block and not block.hold.in_block:
        block = block.outer
    return block


def _outwards(block: Block | None) -> Iterator[Block]:
    while block := _open(block):
        yield block
        block = block.outer


def entered() -> Iterator[Lease]:
    """The leases that the caller is inside, innermost first. A task inherits those of the code that made it."""
    return (block.lease for block in _outwards(_innermost.get()))


def current_lease() -> Lease | None:
    """The lease of the innermost lock, singleton, job or leadership that this thread or task is inside."""
    return next(entered(), None)


def borrow_entered() -> None:
    """On a thread that the holder of the entered leases is waiting for: they count as this thread's own."""
    _borrowed.set((get_ident(), _innermost.get()))


def held_here(waiter: Hold) -> list[Hold]:
    """What the waiter's own thread or task holds on the same coordinator, and so cannot release while it waits."""
    borrower, lent = _borrowed.get()
    borrowed = set(_outwards(lent)) if borrower == waiter.thread else set()
    return [
        hold
        for block in _outwards(_innermost.get())
        if (hold := block.hold).engine is waiter.engine
        and not hold.freed
        and (block in borrowed or (hold.thread == waiter.thread and waiter.task in {None, hold.task or waiter.task}))
    ]
