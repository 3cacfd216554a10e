"""Members that come and go. In the end, a reader must see exactly those that are there."""

from functools import partial

from leaderlib import Unavailable
from tests.simulator.actors import TaskActor
from tests.simulator.workloads.workload import Workload


class Groups(Workload):
    def __init__(self, world):
        super().__init__(world)
        self.members = []
        self.seen = {}
        """What each process's reader saw last."""

    def start(self, process):
        process.spawn(self.visit)
        self.members.append(process.spawn(self.stay))
        if self.random.random() < 0.5:
            process.spawn(self.read)
        else:
            process.spawn(self.observe, TaskActor)

    async def visit(self, actor):
        async def join(_):
            async with actor.using(actor.coordinator.group("workers").join(actor.name)):
                actor.say("has joined for a while")
                await actor.sleep(self.world.short_or_long(self.world.ttl))

        await actor.sleep(self.world.short_or_long(self.world.ttl))
        await actor.attempt(join)

    async def stay(self, actor):
        while not self.world.is_ending:
            try:
                async with actor.using(actor.coordinator.group("workers").join(actor.name)):
                    actor.say("has joined")
                    await actor.sleep_until(lambda: self.world.is_ending, self.world.ttl / 2)
            except Unavailable:
                self.world.require(not self.world.faults.is_calm, "progress", f"{actor.name} could not join")

    async def read(self, actor):
        async def look(_):
            self._saw(actor, await actor.call(actor.coordinator.group("workers"), "members"))

        while not self.world.is_ending:
            await actor.attempt(look)
            await actor.sleep(self.world.ttl / 2)

    async def observe(self, actor):
        await actor.observe(actor.coordinator.group("workers"), partial(self._saw, actor))

    def _saw(self, actor, members):
        self.seen[actor.process] = sorted(member.value for member in members)

    def unfinished(self):
        there = sorted(actor.name for actor in self.members if actor.process in self.world.processes)
        views = [self.seen.get(process) for process in self.world.processes]
        return None if all(view == there for view in views) else f"the members are {there}, but readers see {views}"
