"""Critical sections: `Coordinator.lock` and `Coordinator.lock_all`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from threading import get_ident
from types import TracebackType
from typing import TypeVar

from leaderlib.clock import now
from leaderlib.core.acquisition import Terms, acquire
from leaderlib.core.block import Block
from leaderlib.core.drivers import THREAD, Driver, Flag, run
from leaderlib.core.engine import Engine
from leaderlib.core.hold import Hold, holding
from leaderlib.core.lease import Lease, patience
from leaderlib.durations import Duration, seconds
from leaderlib.errors import LeaderlibError
from leaderlib.records import encode

T = TypeVar("T")

_DEFAULT_TERMS = Terms()


def key_of(name: str) -> str:
    """Locks, electors, singletons and scheduled jobs of one name share this key, and so exclude each other."""
    return "lock/" + encode(name)


def terms_of(timeout: Duration | None, max_hold: Duration | None) -> Terms:
    if timeout is None and max_hold is None:
        return _DEFAULT_TERMS
    return Terms(patience(timeout), None if max_hold is None else seconds(max_hold, "max_hold", least=0.001))


async def under_lock(
    engine: Engine,
    driver: Driver,
    name: str,
    terms: Terms,
    body: Callable[[Hold], Awaitable[T]],
    *,
    stop: Flag | None = None,
    cancel: bool = False,
) -> T:
    """A critical section as steps. `stop` ends its wait with Stopped, or asks its body to stop."""
    with holding(engine, name, key_of(name), stop or Flag()) as hold:
        await acquire(hold, driver, terms)
        return await Block(hold).around(driver, partial(body, hold), cancel=cancel)


class Lock:
    """Use it with `with` or `async with`. It may be shared by threads and tasks, and used again."""

    __slots__ = ("_blocks", "_engine", "_key", "_name", "_terms")

    def __init__(self, engine: Callable[[], Engine], name: str, terms: Terms) -> None:
        self._engine = engine
        self._name = name
        self._key = key_of(name)
        self._terms = terms
        self._blocks: list[Block] = []

    def __repr__(self) -> str:
        return f"<Lock {self._name!r}>"

    def __enter__(self) -> Lease:
        block = Block(Hold(self._engine(), self._name, self._key))
        try:  # all of it, so that no interrupt finds a gap between the grant and the block
            run(acquire(block.hold, THREAD, self._terms))
            block.enter()
            self._blocks.append(block)
            return block.lease
        except BaseException:
            self._undo(block)
            raise

    def __exit__(self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None) -> None:
        block = None
        try:
            block = self._own_block(THREAD)
            self._blocks.remove(block)
            run(block.exit(THREAD, error))
        except BaseException:
            self._undo(block or self._own_block(THREAD))
            raise

    async def __aenter__(self) -> Lease:
        engine = self._engine()
        block = Block(Hold(engine, self._name, self._key))
        try:
            await acquire(block.hold, engine.loop_driver, self._terms)
            block.enter()
            block.cancel_on_loss()
            self._blocks.append(block)
            return block.lease
        except BaseException:
            self._undo(block)
            raise

    async def __aexit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        driver = self._engine().loop_driver
        block = self._own_block(driver)
        self._blocks.remove(block)
        await block.exit(driver, error)

    def _own_block(self, driver: Driver) -> Block:
        blocks = self._blocks.copy()
        # There are several only while one that has lost or released its lease is still inside.
        return blocks[0] if len(blocks) == 1 else _callers(blocks, driver, lambda block: block)

    def _undo(self, block: Block) -> None:
        if block in self._blocks:
            self._blocks.remove(block)
        block.abandon()


class LockAll:
    """Like `Lock`, for several names."""

    def __init__(self, engine: Callable[[], Engine], names: Iterable[str], terms: Terms) -> None:
        if isinstance(names, str | bytes):
            raise TypeError("lock_all takes a list of names: for one name, use lock")
        self._engine = engine
        self._keys = sorted({name: key_of(name) for name in names}.items())
        self._terms = terms
        self._uses: list[list[Block]] = []

    def __enter__(self) -> dict[str, Lease]:
        return run(self._enter(THREAD))

    def __exit__(self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None) -> None:
        run(self._exit(THREAD, error))

    async def __aenter__(self) -> dict[str, Lease]:
        return await self._enter(self._engine().loop_driver)

    async def __aexit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        await self._exit(self._engine().loop_driver, error)

    async def _enter(self, driver: Driver) -> dict[str, Lease]:
        engine, end = self._engine(), now() + self._terms.timeout
        blocks: list[Block] = []
        try:
            while len(blocks) < len(self._keys):
                blocks.append(block := Block(Hold(engine, *self._keys[len(blocks)])))
                await acquire(block.hold, driver, self._terms._replace(timeout=max(end - now(), 0)))
                block.enter()
                # An outage during the wait has ended the session: begin again, to keep the order.
                if blocks[0].hold.stake.owner is not block.hold.stake.owner:
                    await _let_go(blocks, driver)
            for block in blocks:
                block.hold.check()
                if driver is not THREAD:
                    block.cancel_on_loss()
            self._uses += [blocks] if blocks else []
            return {block.hold.name: block.lease for block in blocks}
        except LeaderlibError:
            await _let_go(blocks, driver)
            raise
        except BaseException:
            for block in reversed(blocks):
                block.abandon()
            raise

    async def _exit(self, driver: Driver, error: BaseException | None) -> None:
        if not self._keys:
            return
        blocks = _callers(self._uses.copy(), driver, lambda use: use[0])
        self._uses.remove(blocks)
        raised: BaseException | None = None
        for block in reversed(blocks):
            try:
                await block.exit(driver, raised or error)
            except BaseException as failure:
                raised = failure
        if raised:
            raise raised


async def _let_go(blocks: list[Block], driver: Driver) -> None:
    try:
        for block in blocks:
            await block.hold.release(driver)
    finally:
        while blocks:
            blocks.pop().abandon()


def _callers(uses: list[T], driver: Driver, block_of: Callable[[T], Block]) -> T:
    """The use that this thread or task entered last. One that is left on another thread is the oldest."""
    caller = get_ident(), driver.task()
    return next((use for use in uses[::-1] if (block_of(use).hold.thread, block_of(use).hold.task) == caller), uses[0])
