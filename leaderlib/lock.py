"""Critical sections: `Coordinator.lock` and `Coordinator.lock_all`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from threading import get_ident
from types import TracebackType
from typing import Generic, TypeVar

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


class _Section(Generic[T]):
    """A context manager, sync and async, that several threads and tasks may be using at once."""

    __slots__ = ("_engine", "_keys", "_terms", "_uses")

    def __init__(self, engine: Callable[[], Engine], keys: dict[str, str], terms: Terms) -> None:
        self._engine = engine
        self._keys = keys
        self._terms = terms
        self._uses: list[list[Block]] = []

    def _yielded(self, blocks: list[Block]) -> T:
        raise NotImplementedError

    def __enter__(self) -> T:
        blocks: list[Block] = []
        try:
            return run(self._enter(THREAD, blocks))
        except BaseException:  # out here, so that no interrupt finds a gap between the grant and the block
            self._undo(blocks)
            raise

    def __exit__(self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None) -> None:
        run(self._exit(THREAD, error))

    async def __aenter__(self) -> T:
        blocks: list[Block] = []
        try:
            result = await self._enter(self._engine().loop_driver, blocks)
        except BaseException:
            self._undo(blocks)
            raise
        for block in blocks:
            block.cancel_on_loss()
        return result

    async def __aexit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        await self._exit(self._engine().loop_driver, error)

    async def _enter(self, driver: Driver, blocks: list[Block]) -> T:
        engine, terms = self._engine(), self._terms
        try:
            for name, key in self._keys.items():
                if blocks:  # one timeout covers them all
                    terms = terms._replace(timeout=max(blocks[0].hold.started_at + self._terms.timeout - now(), 0))
                block = Block(Hold(engine, name, key))
                blocks.append(block)
                await acquire(block.hold, driver, terms)
                block.enter()
        except LeaderlibError:
            for block in blocks[:-1]:
                await block.hold.release(driver)
            raise
        for block in blocks[:-1]:
            block.hold.check()
        self._uses.append(blocks)
        return self._yielded(blocks)

    def _undo(self, blocks: list[Block]) -> None:
        if blocks in self._uses:
            self._uses.remove(blocks)
        for block in reversed(blocks):
            block.leave()
            block.hold.abandon()

    async def _exit(self, driver: Driver, error: BaseException | None) -> None:
        blocks = self._uses[0]
        if len(self._uses) > 1 and blocks:  # another use lost its lease, or released it, and is still inside
            caller = get_ident(), driver.task()
            blocks = next((use for use in self._uses[::-1] if (use[0].hold.thread, use[0].hold.task) == caller), blocks)
        self._uses.remove(blocks)
        raised: BaseException | None = None
        for block in reversed(blocks):
            try:
                await block.exit(driver, raised or error)
            except BaseException as failure:
                raised = failure
        if raised:
            raise raised


class Lock(_Section[Lease]):
    """Use it with `with` or `async with`. It may be shared by threads and tasks, and used again."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<Lock {next(iter(self._keys))!r}>"

    def _yielded(self, blocks: list[Block]) -> Lease:
        return blocks[0].lease


class LockAll(_Section[dict[str, Lease]]):
    """Like `Lock`, for several names."""

    __slots__ = ()

    def __init__(self, engine: Callable[[], Engine], names: Iterable[str], terms: Terms) -> None:
        if isinstance(names, str | bytes):
            raise TypeError("lock_all takes a list of names: for one name, use lock")
        super().__init__(engine, dict(sorted({name: key_of(name) for name in names}.items())), terms)

    def _yielded(self, blocks: list[Block]) -> dict[str, Lease]:
        return {block.hold.name: block.lease for block in blocks}
