"""What `@coordinator.scheduled` returns: a function, as Celery and APScheduler expect, with a few attributes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from leaderlib.checks import check_call, check_flag, finished, is_async
from leaderlib.core.engine import Engine
from leaderlib.core.runtime import FOREVER, Driver, Flag, run
from leaderlib.errors import Busy
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.decorators import check_order
from leaderlib.recipes.jobs import history
from leaderlib.recipes.jobs.attempt import Attempt, Body
from leaderlib.recipes.jobs.call import Call
from leaderlib.recipes.jobs.history import Run
from leaderlib.recipes.jobs.runner import Schedule
from leaderlib.recipes.jobs.server import Server
from leaderlib.recipes.lock import key_of
from leaderlib.recipes.picklable import Picklable, picklable
from leaderlib.recipes.singleton import Skipped, may_skip, skip

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Job(Protocol[P, R_co]):
    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R_co:
        """Run the current slot, or return SKIPPED once it is done. With `wait=False`, also while another has the job.

        Raises JobFailed if the slot has used up its attempts, and Busy if the next slot falls due during the wait.
        """

    def serve(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        """Run each slot as it comes, until `stop`. Failures are logged, and outages and refusals ridden out.

        Raises ConfigError for a refused login or an unsafe server at first contact.
        """

    def stop(self) -> None:
        """End `serve`, and wait for a run that is under way."""

    def last_run(self) -> Run | None:
        """The latest attempt on any server, or None if there has been none."""

    def reset(self) -> None:
        """Forget the history, once no run is under way. The current slot may then run again.

        Raises ConfigError, and forgets nothing, if a later release has stored it in a later format.
        """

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


def decorator(engine: Callable[[], Engine], schedule: Schedule, wait: bool) -> JobDecorator:
    key_of(schedule.name)
    check_flag(wait, "wait")
    return functools.partial(_job, engine, schedule, wait)


def _job(engine: Callable[[], Engine], schedule: Schedule, wait: bool, function: Callable[..., Any]) -> Any:
    from inspect import signature

    steps = _Steps(engine, schedule, wait, function)
    if re.search(r"\{\w", schedule.name) and any(
        f"{{{each}" in schedule.name for each in signature(function).parameters
    ):
        raise ValueError(f"the name {schedule.name!r} is not a template, as a singleton's is: make a job for each name")

    def blocking(method: Callable[..., Coroutine[Any, Any, R]]) -> Callable[..., R]:
        return lambda *arguments, **keywords: run(method(engine().runtime.blocking, *arguments, **keywords))

    def awaitable(method: Callable[..., Coroutine[Any, Any, R]]) -> Callable[..., Coroutine[Any, Any, R]]:
        async def twin(*arguments: Any, **keywords: Any) -> R:
            return await method(engine().runtime.on_loop, *arguments, **keywords)

        return twin

    call: Any = functools.wraps(function)((awaitable if steps.is_async else blocking)(steps.call))
    members: dict[str, Any] = {}
    for method in steps.serve, steps.stop, steps.last_run, steps.reset:
        members |= {method.__name__: blocking(method), f"a{method.__name__}": awaitable(method)}
    if steps.is_async:
        from leaderlib.core.runtime.loop import run_on_new_loop

        aserve = members["aserve"]
        members["serve"] = lambda *arguments, **keywords: run_on_new_loop(
            engine().runtime.host, aserve(*arguments, **keywords)
        )
    for name, member in members.items():  # pickle finds it by these names, as for `Process(target=job.serve)`
        member.__module__, member.__name__, member.__qualname__ = call.__module__, name, f"{call.__qualname__}.{name}"
        setattr(call, name, member)
    job = picklable(call, _job, engine, schedule, wait, function)
    if job is not call:
        vars(job).update({name: Picklable(member, getattr, job, name) for name, member in members.items()})
    return job


class _Steps:
    def __init__(
        self, engine: Callable[[], Engine], schedule: Schedule, wait: bool, function: Callable[..., Any]
    ) -> None:
        check_order(function)
        if may_skip(function):
            raise TypeError("a slot would count as done when the singleton below it skips: give that wait=True")
        self.is_async = is_async(function)
        self._engine = engine
        self._schedule = schedule
        self._wait = wait
        self._function = function
        self._campaigns: list[Campaign] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_campaigns": []}  # a copy in another process serves nothing yet

    def _body(self, driver: Driver, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Body[Any]:
        if self.is_async:
            return lambda _: self._function(*arguments, **keywords)

        def call(attempt: Attempt) -> Any:
            result = finished(self._function(*arguments, **keywords))
            attempt.returned = True
            return result

        return lambda attempt: driver.call_user(call, attempt)

    async def call(self, driver: Driver, /, *arguments: Any, **keywords: Any) -> Any:
        engine = self._engine()
        started, reason = engine.runtime.now(), "its slot is done"
        body = self._body(driver, arguments, keywords)
        call = Call(engine, driver, self._schedule, body, cancel=self.is_async, stop=Flag())
        try:
            result = await call.run(FOREVER if self._wait else 0)
            if call.ran:
                return result
        except Busy as busy:
            if call.ran or self._wait:
                raise
            reason = str(busy)
        return skip(engine, self._schedule.name, started, reason)

    async def serve(self, driver: Driver, /, *arguments: Any, **keywords: Any) -> None:
        check_call(self._function, *arguments, **keywords)
        campaign, body = Campaign(self._engine()), self._body(driver, arguments, keywords)
        self._campaigns.append(campaign)
        try:
            await Server(campaign, driver, self._schedule, body, cancel=self.is_async).run()
        finally:
            self._campaigns.remove(campaign)

    async def stop(self, driver: Driver) -> None:
        for campaign in self._campaigns.copy():
            await campaign.stop(driver)

    async def last_run(self, driver: Driver) -> Run | None:
        return await history.last_run(self._engine(), driver, key_of(self._schedule.name))

    async def reset(self, driver: Driver) -> None:
        await history.reset(self._engine(), driver, self._schedule.name, FOREVER)
