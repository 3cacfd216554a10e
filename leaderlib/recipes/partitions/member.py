"""One process's part: it joins, stands for controller, and leads and follows what the assignment gives it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import tenacity

from leaderlib.checks import finished, is_async
from leaderlib.core.lease import Block, Lease
from leaderlib.core.runtime import FOREVER, Stopped
from leaderlib.core.waiting import Options
from leaderlib.errors import LeaseLost
from leaderlib.events import log
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.elector import Elector
from leaderlib.recipes.group import Membership
from leaderlib.recipes.observer import watching
from leaderlib.recipes.partitions import assignment
from leaderlib.recipes.partitions.controller import control
from leaderlib.recipes.partitions.failures import Failures
from leaderlib.recipes.partitions.layout import Layout
from leaderlib.recipes.partitions.partition import Partition

LEADING = -1
"""A role is this, or the term in which the partition is followed."""


class _Failed(Exception):
    """The user's code raised, and that has been logged."""


class Member:
    def __init__(
        self, campaign: Campaign, layout: Layout, lead: Callable[..., object], follow: Callable[..., object] | None
    ) -> None:
        self.engine = campaign.engine
        self.layout = layout
        self.assignment = layout.blank()
        self.name: str | None = None
        self._campaign = campaign
        self._driver = self.engine.runtime.on_loop
        self._ask = partial(self.engine.service.ask, self._driver, until=FOREVER, stop=campaign)
        self._lead = lead
        self._follow = follow
        self._process = self.engine.runtime.unique(8)
        self._roles: dict[int, tuple[int, Campaign]] = {}
        self._latest_task: dict[int, asyncio.Task[None]] = {}
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._failure: BaseException | None = None
        self._reports: dict[int, int] = {}
        self._reported = self._driver.wakeup()
        self._failures = Failures(self.engine.runtime, self._reported.wake)

    async def operate(self) -> None:
        """Until the campaign is stopped and all work has drained. Raises ConfigError, such as Unreadable."""
        layout, service = self.layout, self.engine.service
        elector = Elector(lambda: self.engine, f"{layout.name}/controller", layout.key("controller"))
        try:
            async with self._membership("roster", count=layout.count, replicas=layout.replicas):
                stored = assignment.parse(await self._ask(service.load, layout.key("controller")), layout.name)
                layout.check(await self._ask(service.read, layout.key("roster")), stored)
                election = self._spawn(elector.arun(self._control))
                self._spawn(self._publish_reports())
                try:
                    with watching(self.engine, self._driver, [layout.key("controller")], self._campaign) as wakeup:
                        while not self._campaign.is_set:
                            await self._refresh()
                            await wakeup.wait(self.engine.watches.reread_interval())
                finally:
                    self._campaign.set()
                    election.cancel()
        except asyncio.CancelledError:
            for task in self._tasks:
                task.cancel()
            raise
        finally:
            self._campaign.set()
            while self._tasks:
                await asyncio.wait(self._tasks)
            self._failures.close()
            if self._failure:
                raise self._failure

    def _membership(self, kind: str, **fields: object) -> Membership:
        layout = self.layout
        fields["process"] = self._process
        return Membership(lambda: self.engine, layout.name, layout.key(kind), fields, retry_until=self._campaign)

    def _spawn(self, steps: Coroutine[Any, Any, object]) -> asyncio.Task[None]:
        """A task whose unexpected end stops the member, and is raised by it."""

        def ended(task: asyncio.Task[Any]) -> None:
            del self._tasks[task]
            if not task.cancelled() and (error := task.exception()) and not isinstance(error, Stopped):
                self._failure = self._failure or error
                self._campaign.set()

        task: asyncio.Task[Any] = asyncio.create_task(steps)
        self._tasks[task] = None
        task.add_done_callback(ended)
        return task

    async def _control(self, lease: Lease) -> None:
        await control(self.engine, self.layout, lease._managed, lambda: self.assignment)

    # Roles

    async def _refresh(self) -> None:
        value = await self._ask(self.engine.service.load, self.layout.key("controller"))
        found = assignment.parse(value, self.layout.name)
        if not found or not found.supersedes(self.assignment) or not self.layout.fits(found):
            return
        self.assignment = found
        self.name = next((name for name, process in found.members.items() if process == self._process), None)
        for number, placement in enumerate(found):
            if self.name not in placement.replicas or not placement.leader:
                self._assume(number, None)
            else:
                self._assume(number, LEADING if placement.leader == self.name else placement.term)

    def _assume(self, number: int, role: int | None) -> None:
        if present := self._roles.get(number):
            if present[0] == role:
                return
            self._roles.pop(number)[1].set()
        if role is None or role == LEADING:
            self.report(number, None)
        if role is not None:
            part = Campaign(self.engine)
            self._roles[number] = role, part
            self._latest_task[number] = self._spawn(self._play(number, role, part, self._latest_task.get(number)))

    async def _play(self, number: int, role: int, part: Campaign, before: asyncio.Task[None] | None) -> None:
        """Play one role for one partition, after the previous role has drained, and again whenever it fails."""

        async def back_off(most: float) -> None:
            if await self._driver.sleep(max(most * self.engine.runtime.random(), 0.1), part):
                raise Stopped

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Failed),
            wait=tenacity.wait_exponential(multiplier=0.5, max=10),
            sleep=back_off,
        )
        self._campaign.listen(part.set)
        try:
            if before:
                await asyncio.wait([before])
            while not part.is_set:
                await retrying(self._lead_once if role == LEADING else self._follow_once, number, part)
        finally:
            self._campaign.unlisten(part.set)
            if role == LEADING:
                self._failures.left(number)

    async def _lead_once(self, number: int, part: Campaign) -> None:
        with part.leasing(f"{self.layout.name}/{number}", self.layout.partition_key(number)) as lease:
            await self.engine.acquire(lease, self._driver, Options(retry_forever=True))
            if self.layout.replicas > 1:  # another may have led, and this copy fallen behind, during the wait
                await self._refresh()
            block = Block(lease)

            async def lead() -> None:
                if not lease.is_set:
                    self._failures.began(number)
                    await self._call(self._lead, Partition(self, number, lease), block.public)
                await lease.wait_for_stop(self._driver, FOREVER)

            try:
                await block.around(self._driver, lead, cancel=is_async(self._lead))
            except Exception as error:
                if not (isinstance(error, LeaseLost) and lease.status.loss):
                    log.exception("leading partition %d of %r failed", number, self.layout.name)
                    if not lease.status.loss:  # else the loss may be the cause, and that says nothing of this member
                        self._failures.failed(number, error)
                    raise _Failed from error

    async def _follow_once(self, number: int, part: Campaign) -> None:
        try:
            if self._follow:
                await self._call(self._follow, Partition(self, number, part))
        except Exception as error:
            log.exception("following partition %d of %r failed", number, self.layout.name)
            self.report(number, 0)
            raise _Failed from error
        await self._driver.sleep(FOREVER, part)

    async def _call(self, function: Callable[..., Any], *arguments: object) -> None:
        """Whatever the user's code raises is one partition's failure, and ends neither its task nor the loop."""
        try:
            if is_async(function):
                await function(*arguments)
            else:
                await self._driver.call_user(lambda: finished(function(*arguments)))
        except (SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError(f"{function!r} raised {error!r}") from error

    # Reports

    def report(self, number: int, term: int | None) -> None:
        if self._reports.get(number) != term:
            if term is None:
                del self._reports[number]
            else:
                self._reports[number] = term
            self._reported.wake()

    async def _publish_reports(self) -> None:
        """One record has all of this member's reports. The next is in place before the last is withdrawn."""
        self._campaign.listen(self._reported.wake)
        async with contextlib.AsyncExitStack() as published:
            for version in itertools.count():
                await self._reported.wait(FOREVER)
                if self._campaign.is_set:
                    return
                async with published.pop_all():
                    statement = self._membership(
                        "reports",
                        version=version,
                        terms=self._reports.copy(),
                        failures=self._failures.counts.copy(),
                        error=self._failures.error,
                    )
                    await published.enter_async_context(statement)
