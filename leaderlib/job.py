"""What `@coordinator.scheduled` returns: a real function, as Celery and APScheduler expect, with a few attributes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from leaderlib import history
from leaderlib.checks import check_call, finished, is_coroutine_function
from leaderlib.clock import now
from leaderlib.core.drivers import FOREVER, THREAD, Driver, run
from leaderlib.core.hold import Hold
from leaderlib.errors import Busy
from leaderlib.history import Run
from leaderlib.scheduled import Body, Schedule, reset
from leaderlib.singletons import Skipped, skip

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Job(Protocol[P, R_co]):
    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R_co:
        """Run the current slot. Returns SKIPPED if it is done or another is running it."""

    def serve(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        """Run each slot as it comes, until `stop`. Failures are logged and outages ridden out. Raises ConfigError."""

    def stop(self) -> None:
        """End `serve`, and wait for a run that is under way."""

    def last_run(self) -> Run | None:
        """The latest attempt on any server, or None if there has been none."""

    def reset(self) -> None:
        """Forget the history, once no run is under way. The current slot may then run again."""

    def __get__(self, instance: object, owner: type | None = None, /) -> Job[..., R_co]:
        """As a method. Its `serve` is not bound: pass it the instance."""

    async def aserve(self, *arguments: P.args, **keywords: P.kwargs) -> None: ...
    async def astop(self) -> None: ...
    async def alast_run(self) -> Run | None: ...
    async def areset(self) -> None: ...


class JobDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Job[P, Coroutine[Any, Any, R | Skipped]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Job[P, R | Skipped]: ...


def job(schedule: Schedule, function: Callable[..., Any]) -> Any:
    from inspect import signature

    steps = _Steps(schedule, function)
    if re.search(r"\{\w", schedule.name) and any(
        f"{{{each}" in schedule.name for each in signature(function).parameters
    ):
        raise ValueError(f"the name {schedule.name!r} is not a template, as a singleton's is: make a job for each name")

    def blocking(method: Callable[..., Coroutine[Any, Any, R]]) -> Callable[..., R]:
        return lambda *arguments, **keywords: run(method(THREAD, *arguments, **keywords))

    def awaitable(method: Callable[..., Coroutine[Any, Any, R]]) -> Callable[..., Coroutine[Any, Any, R]]:
        async def twin(*arguments: Any, **keywords: Any) -> R:
            return await method(schedule.engine().loop_driver, *arguments, **keywords)

        return twin

    call: Any = functools.wraps(function)((awaitable if steps.is_async else blocking)(steps.call))
    for method in steps.serve, steps.stop, steps.last_run, steps.reset:
        setattr(call, method.__name__, blocking(method))
        setattr(call, f"a{method.__name__}", awaitable(method))
    if steps.is_async:
        from leaderlib.core.loop import run_on_new_loop

        call.serve = lambda *arguments, **keywords: run_on_new_loop(call.aserve(*arguments, **keywords))
    return call


class _Steps:
    def __init__(self, schedule: Schedule, function: Callable[..., Any]) -> None:
        self.is_async = is_coroutine_function(function)
        self._schedule = schedule
        self._function = function

    def _body(self, driver: Driver, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Body[Any]:
        if self.is_async:
            return lambda _: self._function(*arguments, **keywords)
        return lambda _: driver.call_user(lambda: finished(self._function(*arguments, **keywords)))

    async def call(self, driver: Driver, /, *arguments: Any, **keywords: Any) -> Any:
        started, ran, reason = now(), False, "its slot is done, or has had all its attempts"

        async def body(hold: Hold) -> Any:
            nonlocal ran
            ran = True
            return await self._body(driver, arguments, keywords)(hold)

        try:
            result = await self._schedule.once(driver, body, cancel=self.is_async)
            if ran:
                return result
        except Busy as busy:
            if ran:
                raise
            reason = str(busy)
        return skip(self._schedule.engine(), self._schedule.name, started, reason)

    async def serve(self, driver: Driver, /, *arguments: Any, **keywords: Any) -> None:
        check_call(self._function, *arguments, **keywords)
        await self._schedule.serve(driver, self._body(driver, arguments, keywords), cancel=self.is_async)

    async def stop(self, driver: Driver) -> None:
        for campaign in self._schedule.campaigns.copy():
            await campaign.stop(driver)

    async def last_run(self, driver: Driver) -> Run | None:
        return await history.last_run(self._schedule.engine(), driver, self._schedule.key)

    async def reset(self, driver: Driver) -> None:
        await reset(self._schedule.engine(), driver, self._schedule.name, FOREVER)
