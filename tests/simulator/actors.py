"""The application's threads and tasks.

A workload is written once, as a coroutine that takes an actor. A `TaskActor` runs it on its process's event loop, with
leaderlib's asyncio interface. A `ThreadActor` runs it on a thread with the blocking interface, where it never suspends.
"""

import asyncio
import contextlib
import math
from queue import Empty

from greenlet import getcurrent

from leaderlib import LeaseLost, Unavailable
from leaderlib.core.runtime.drivers import run


class Actor:
    def __init__(self, world, process, name):
        self.world = world
        self.process = process
        self.coordinator = process.coordinator
        self.name = name

    def say(self, *words):
        self.world.trace.add(self.name, *words)

    async def attempt(self, operation, *expected):
        """Await `operation(self)`, which a fault may cancel. Only the errors that have a reason here are let pass."""
        faults = self.world.faults
        # As likely within the first round trip as within the first second.
        cancel_after = 1e5 ** -self.world.random.random() * self.world.ttl if faults.happens("cancellations") else None
        try:
            await self._cancellable(operation, cancel_after)
        except (*expected, LeaseLost, Unavailable) as error:
            if not isinstance(error, expected):
                has_reason = (
                    faults.may_cost_a_lease(self.process) if isinstance(error, LeaseLost) else not faults.is_calm
                )
                self.world.require(has_reason, "no needless loss", f"{self.name} got {error!r}")
            self.say("gets", f"{type(error).__name__}: {error}")

    async def sleep_until(self, is_over, interval=0.25):
        while not is_over():
            await self.sleep(interval)


class TaskActor(Actor):
    def start(self, steps):
        self.process.run_on_loop(steps)

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)

    async def call(self, thing, method, *arguments, **options):
        """Call a method of leaderlib's: here its twin with an `a` in front."""
        return await getattr(thing, f"a{method}")(*arguments, **options)

    def using(self, context_manager):
        return context_manager

    def function(self, body):
        """A coroutine function as the kind of function that this actor would give to leaderlib."""
        return body

    async def result(self, returned):
        """What such a function has returned."""
        return await returned

    async def observe(self, thing, on_change):
        """Follow `thing.aobserve()` until the actors stop. A thread could not be called off from that."""

        async def follow():
            async with contextlib.aclosing(thing.aobserve()) as changes:
                async for change in changes:
                    on_change(change)

        while not self.world.is_ending and not self.process.is_closed:
            task = asyncio.create_task(self.attempt(lambda _: follow()))
            await self.sleep_until(lambda task=task: self.world.is_ending or task.done(), self.world.ttl / 2)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def _cancellable(self, operation, delay):
        def cancel():
            self.world.trace.add("FAULT", self.name, "is cancelled")
            task.cancel()

        task = asyncio.create_task(operation(self))
        timer = task.get_loop().call_later(delay, cancel) if delay else None
        try:
            await task
        except asyncio.CancelledError:
            if not timer or asyncio.current_task().cancelling():
                raise
        finally:
            if timer:
                timer.cancel()


class ThreadActor(Actor):
    def start(self, steps):
        self.process.host.start_thread(lambda: run(steps()), "thread")

    async def sleep(self, seconds):
        with contextlib.suppress(Empty):
            self.process.host.queue().get(seconds)

    async def call(self, thing, method, *arguments, **options):
        return getattr(thing, method)(*arguments, **options)

    def using(self, context_manager):
        return _Blocking(context_manager)

    def function(self, body):
        return lambda *arguments: run(body(*arguments))

    async def result(self, returned):
        return returned

    async def _cancellable(self, operation, delay):
        def interrupt():
            self.world.trace.add("FAULT", self.name, "gets a KeyboardInterrupt")
            thread.interrupt(KeyboardInterrupt())

        thread, scheduler = getcurrent(), self.world.scheduler
        event = scheduler.after(delay or math.inf, delay and interrupt)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                await operation(self)
        finally:
            scheduler.cancel(event)
            thread.interrupt(None)


class _Blocking:
    def __init__(self, context_manager):
        self._inner = context_manager

    async def __aenter__(self):
        return self._inner.__enter__()

    async def __aexit__(self, *error):
        return self._inner.__exit__(*error)
