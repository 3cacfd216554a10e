"""The asyncio driver, and the event loop on which background campaigns share one thread."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

from leaderlib.core.block import borrow_entered
from leaderlib.core.drivers import LONGEST_WAIT, Bell, Driver, Flag
from leaderlib.core.workers import Workers
from leaderlib.events import log

T = TypeVar("T")
Args = TypeVarTuple("Args")


def post(loop: asyncio.AbstractEventLoop, callback: Callable[[*Args], object], *arguments: *Args) -> None:
    """Have `loop` call back, unless it has closed and so has nobody left to tell."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *arguments)


def _settle(future: asyncio.Future[Any], result: object, error: BaseException | None = None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


class _LoopBell(Bell):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = False
        self._waiter: asyncio.Future[None] | None = None

    def ring(self) -> None:
        self._rung = True
        if waiter := self._waiter:
            post(self._loop, _settle, waiter, None)

    async def wait(self, timeout: float) -> bool:
        self._waiter = waiter = self._loop.create_future()
        timer = self._loop.call_later(min(timeout, LONGEST_WAIT), _settle, waiter, None)
        try:
            if not self._rung:
                await waiter
        finally:
            timer.cancel()
            self._waiter = None
        if not self._rung:
            return False
        self._rung = False
        return True


class LoopDriver(Driver):
    """Requests go to a few shared threads, and only for their round trip. Waiting costs no thread."""

    def __init__(self, requests: Workers, callbacks: Workers) -> None:
        self._requests = requests
        self._callbacks = callbacks

    def bell(self) -> Bell:
        return _LoopBell()

    async def call(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        return await _offload(self._requests, function, *arguments)

    async def call_user(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        context = contextvars.copy_context()

        def call() -> T:
            borrow_entered()
            return function(*arguments)

        future = _offload(self._callbacks, context.run, call)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            while not future.done():  # a thread cannot be cancelled, and its lease must outlast it
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            raise

    def task(self) -> object:
        return asyncio.current_task()


def _offload(workers: Workers, function: Callable[[*Args], T], *arguments: *Args) -> asyncio.Future[T]:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def job() -> None:
        try:
            result = function(*arguments)
        except StopIteration as error:  # which a future refuses
            post(loop, _settle, future, None, RuntimeError(f"{error!r} was raised"))
        except BaseException as error:
            post(loop, _settle, future, None, error)
        else:
            post(loop, _settle, future, result)

    workers.submit(job)
    return future


def run_on_new_loop(steps: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, without the SIGINT handler that would cut the draining short."""
    with asyncio.Runner() as runner:
        return runner.get_loop().run_until_complete(steps)


class Background:
    """Runs coroutines on one thread, which lives for as long as there are any."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()  # a loop keeps only weak references
        self.running: set[Flag] = set()

    def start(self, steps: Coroutine[Any, Any, object]) -> Flag:
        """Returns a flag that is set when the steps have ended. An error that ends them is logged."""
        done = Flag()
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._serve, args=[self._loop], name="leaderlib-loop", daemon=True).start()
            self.running.add(done)
            loop = self._loop
            loop.call_soon_threadsafe(
                lambda: self._tasks.add(loop.create_task(self._supervise(steps, done))), context=contextvars.Context()
            )
        return done

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.closing(loop):
            loop.run_forever()

    async def _supervise(self, steps: Coroutine[Any, Any, object], done: Flag) -> None:
        try:
            await steps
        except BaseException as error:  # a callback's SystemExit must not end the loop that others share
            log.exception("a background campaign has ended, and takes no part until it is started again: %s", error)
        with self._lock:
            self._tasks.discard(asyncio.current_task())
            self.running.remove(done)
            if not self.running:
                asyncio.get_running_loop().stop()
                self._loop = None
        done.set()
