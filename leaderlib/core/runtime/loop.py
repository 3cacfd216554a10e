"""The asyncio driver, and the event loop on which background campaigns share one thread."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine
from functools import partial
from threading import RLock
from typing import Any, TypeVar, TypeVarTuple

from leaderlib.core.runtime.drivers import FOREVER, Driver, Flag, Wakeup, acting_for
from leaderlib.core.runtime.host import Host
from leaderlib.core.runtime.timers import Timers
from leaderlib.core.runtime.workers import Workers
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


class _LoopWakeup(Wakeup):
    """It times out by our timers, since a test that stops the clock stops the loop's too."""

    def __init__(self, host: Host, timers: Timers) -> None:
        self._now = host.now
        self._timers = timers
        self._loop = asyncio.get_running_loop()
        self._woken = False
        self._future: asyncio.Future[None] | None = None

    def wake(self) -> None:
        self._woken = True
        self._resume()

    def _resume(self) -> None:
        if future := self._future:
            post(self._loop, _settle, future, None)

    async def wait(self, timeout: float) -> bool:
        self._future, timer = self._loop.create_future(), 0
        try:
            if not self._woken:
                if timeout <= 0:
                    self._resume()
                elif timeout < FOREVER:
                    try:
                        timer = self._timers.call_at(self._now() + timeout, self._resume)
                    except RuntimeError:  # there is no thread to spare
                        self._loop.call_later(timeout, _settle, self._future, None)
                await self._future
        finally:
            self._future = None
            if timer:
                self._timers.cancel(timer)
        if not self._woken:
            return False
        self._woken = False
        return True


class LoopDriver(Driver):
    """Requests go to a few shared threads, and only for their round trip. Waiting costs no thread."""

    blocks = False

    def __init__(self, host: Host, timers: Timers, requests: Workers, callbacks: Workers) -> None:
        self._host = host
        self._timers = timers
        self._requests = requests
        self._callbacks = callbacks

    def wakeup(self) -> Wakeup:
        return _LoopWakeup(self._host, self._timers)

    async def call(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        return await _offload(self._requests, function, *arguments)

    async def call_user(self, function: Callable[[*Args], T], *arguments: *Args) -> T:
        context, task = contextvars.copy_context(), asyncio.current_task()

        def call() -> T:
            acting_for.set((self._host.current_thread(), task))
            return function(*arguments)

        future = _offload(self._callbacks, context.run, call)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            while not future.done():  # a thread cannot be cancelled, and its lease must outlast it
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            raise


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


async def is_closing_a_generator() -> bool:
    """A `break` out of an async generator only schedules its closing, as a task of its own."""
    await asyncio.sleep(0)
    others = asyncio.all_tasks() - {asyncio.current_task()}
    return any(type(task.get_coro()).__name__ == "async_generator_athrow" for task in others)


def run_on_new_loop(host: Host, steps: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, without the SIGINT handler that would cut the draining short."""
    with asyncio.Runner(loop_factory=host.new_event_loop) as runner:
        return runner.get_loop().run_until_complete(steps)


class BackgroundLoop:
    """Runs coroutines on one thread, which lives for as long as there are any."""

    def __init__(self, host: Host, mutex: RLock) -> None:
        self._host = host
        self._mutex = mutex
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()  # a loop keeps only weak references
        self.running: dict[Flag, None] = {}
        """For each coroutine, a flag that is set when it has ended."""

    def start(self, steps: Coroutine[Any, Any, object]) -> None:
        """An error that ends the steps is logged."""
        done = Flag()
        with self._mutex:
            if not (loop := self._loop):
                loop = self._host.new_event_loop()
                self._host.start_loop_thread(partial(self._serve, loop))
                self._loop = loop
            self.running[done] = None
            loop.call_soon_threadsafe(
                lambda: self._tasks.add(loop.create_task(self._supervise(steps, done))), context=contextvars.Context()
            )

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.closing(loop):
            loop.run_forever()

    async def _supervise(self, steps: Coroutine[Any, Any, object], done: Flag) -> None:
        try:
            await steps
        except BaseException as error:  # a callback's SystemExit must not end the loop that others share
            log.exception("a background campaign has ended, and takes no part until it is started again: %s", error)
        with self._mutex:
            self._tasks.discard(asyncio.current_task())
            del self.running[done]
            if not self.running:
                asyncio.get_running_loop().stop()
                self._loop = None
        done.set()
