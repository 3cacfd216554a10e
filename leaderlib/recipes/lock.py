"""Critical sections: `Coordinator.lock` and `Coordinator.lock_all`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from types import TracebackType
from typing import TypeVar

from leaderlib.core.engine import Engine
from leaderlib.core.lease import Block, Lease, ManagedLease, patience
from leaderlib.core.runtime import Driver, Flag, run
from leaderlib.core.waiting import Options
from leaderlib.durations import Duration, seconds
from leaderlib.errors import LeaderlibError
from leaderlib.records import encode

T = TypeVar("T")

_DEFAULT_OPTIONS = Options()


def key_of(name: str) -> str:
    """Locks, electors, singletons and scheduled jobs of one name share this key, and so exclude each other."""
    return "lock/" + encode(name)


def options_of(timeout: Duration | None, max_hold: Duration | None) -> Options:
    if timeout is None and max_hold is None:
        return _DEFAULT_OPTIONS
    return Options(patience(timeout), None if max_hold is None else seconds(max_hold, "max_hold", least=0.001))


async def under_lock(
    engine: Engine,
    driver: Driver,
    name: str,
    options: Options,
    body: Callable[[ManagedLease], Awaitable[T]],
    *,
    stop: Flag | None = None,
    cancel: bool = False,
) -> T:
    """A critical section as steps. `stop` ends its wait with Stopped, or asks its body to stop."""
    with engine.leasing(name, key_of(name), stop or Flag()) as lease:
        await engine.acquire(lease, driver, options)
        return await Block(lease).around(driver, partial(body, lease), cancel=cancel)


class Lock:
    """Use it with `with` or `async with`. It may be shared by threads and tasks, and used again."""

    __slots__ = ("_blocks", "_engine", "_key", "_name", "_options")

    def __init__(self, engine: Callable[[], Engine], name: str, options: Options) -> None:
        self._engine = engine
        self._name = name
        self._key = key_of(name)
        self._options = options
        self._blocks: list[Block] = []

    def __repr__(self) -> str:
        return f"<Lock {self._name!r}>"

    def __enter__(self) -> Lease:
        engine = self._engine()
        block = Block(engine.new_lease(self._name, self._key))
        try:  # all of it, so that no interrupt finds a gap between the grant and the block
            run(engine.acquire(block.lease, engine.runtime.blocking, self._options))
            block.enter()
            self._blocks.append(block)
            return block.public
        except BaseException:
            self._undo(block)
            raise

    def __exit__(self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None) -> None:
        block = None
        try:
            block = self._own_block()
            self._blocks.remove(block)
            run(block.exit(block.lease.runtime.blocking, error))
        except BaseException:
            self._undo(block or self._own_block())
            raise

    async def __aenter__(self) -> Lease:
        engine = self._engine()
        block = Block(engine.new_lease(self._name, self._key))
        try:
            await engine.acquire(block.lease, engine.runtime.on_loop, self._options)
            block.enter()
            block.cancel_on_loss()
            self._blocks.append(block)
            return block.public
        except BaseException:
            self._undo(block)
            raise

    async def __aexit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        block = self._own_block()
        self._blocks.remove(block)
        await block.exit(self._engine().runtime.on_loop, error)

    def _own_block(self) -> Block:
        blocks = self._blocks.copy()
        # There are several only while one that has lost or released its lease is still inside.
        return blocks[0] if len(blocks) == 1 else _callers(blocks, lambda block: block)

    def _undo(self, block: Block) -> None:
        if block in self._blocks:
            self._blocks.remove(block)
        block.abandon()


class LockAll:
    """Like `Lock`, for several names."""

    def __init__(self, engine: Callable[[], Engine], names: Iterable[str], options: Options) -> None:
        if isinstance(names, str | bytes):
            raise TypeError("lock_all takes a list of names: for one name, use lock")
        self._engine = engine
        self._keys = sorted({name: key_of(name) for name in names}.items())
        self._options = options
        self._uses: list[list[Block]] = []

    def __enter__(self) -> dict[str, Lease]:
        blocks: list[Block] = []
        try:
            return run(self._enter(self._engine().runtime.blocking, blocks))
        except BaseException:
            self._undo(blocks)
            raise

    def __exit__(self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None) -> None:
        blocks = None
        try:
            blocks = self._own_blocks()
            run(self._exit(self._engine().runtime.blocking, blocks, error))
        except BaseException:
            self._undo(blocks or self._own_blocks())
            raise

    async def __aenter__(self) -> dict[str, Lease]:
        blocks: list[Block] = []
        try:
            return await self._enter(self._engine().runtime.on_loop, blocks)
        except BaseException:
            self._undo(blocks)
            raise

    async def __aexit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        blocks = self._own_blocks()
        try:
            await self._exit(self._engine().runtime.on_loop, blocks, error)
        except BaseException:
            self._undo(blocks)
            raise

    async def _enter(self, driver: Driver, blocks: list[Block]) -> dict[str, Lease]:
        engine = self._engine()
        end = engine.runtime.now() + self._options.timeout
        try:
            while len(blocks) < len(self._keys):
                blocks.append(block := Block(engine.new_lease(*self._keys[len(blocks)])))
                await engine.acquire(block.lease, driver, Options(max(end - engine.runtime.now(), 0)))
                block.enter()
                # An outage during the wait has ended the session: begin again, to keep the order.
                if blocks[0].lease.session is not block.lease.session:
                    await _let_go(blocks, driver)
            for block in blocks:
                block.lease.check()
        except LeaderlibError:
            await _let_go(blocks, driver)
            raise
        for block in blocks:  # only now, or the loss of one would cancel the letting go of another
            if self._options.max_hold is not None:
                block.lease.limit(self._options.max_hold)
            if not driver.blocks:
                block.cancel_on_loss()
        self._uses += [blocks] if blocks else []
        return {block.lease.name: block.public for block in blocks}

    async def _exit(self, driver: Driver, blocks: list[Block], error: BaseException | None) -> None:
        self._forget(blocks)
        for block in reversed(blocks):  # or the loss of one would cancel the release of another
            block.leave()
        raised: Exception | None = None
        for block in reversed(blocks):
            try:
                await block.exit(driver, raised or error)
            except Exception as failure:
                raised = failure
        if raised:
            raise raised

    def _own_blocks(self) -> list[Block]:
        return _callers(self._uses.copy(), lambda use: use[0]) if self._keys else []

    def _forget(self, blocks: list[Block]) -> None:
        if blocks in self._uses:
            self._uses.remove(blocks)

    def _undo(self, blocks: list[Block]) -> None:
        self._forget(blocks)
        for block in reversed(blocks):
            block.abandon()


async def _let_go(blocks: list[Block], driver: Driver) -> None:
    for block in reversed(blocks):
        await block.lease.release(driver)
        block.abandon()
    blocks.clear()


def _callers(uses: list[T], block_of: Callable[[T], Block]) -> T:
    """The use that this thread or task entered last. One that is left on another thread is the oldest."""
    runtime = block_of(uses[0]).lease.runtime
    caller = runtime.blocking.owner(runtime.host.current_thread())
    return next((use for use in uses[::-1] if block_of(use).lease.owner is caller), uses[0])
