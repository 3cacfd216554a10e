"""Actors in a ring, each holding one name and asking for the next one's. Or in a chain, which is no deadlock."""

from leaderlib import Deadlock
from tests.simulator.workloads.workload import Workload


class Cycles(Workload):
    calm_share = 0.5

    def __init__(self, world):
        super().__init__(world)
        self.size = self.random.randint(2, 4)
        self.is_ring = self.random.random() < 0.7
        self.holding = set()
        self.victims = []

    def start(self, process):
        """A process that replaces a crashed one has no part."""
        if len(self.world.processes) == self.processes and not self.world.gone:
            for number in range(self.size):
                self.random.choice(self.world.processes).spawn(lambda actor, number=number: self.behave(actor, number))

    async def behave(self, actor, number):
        try:
            await actor.attempt(lambda _: self.transfer(actor, number))
        except Deadlock as error:
            actor.say("is the victim of", error.cycle)
            self.world.require(self.is_ring, "no false deadlock", f"{actor.name} is in a chain, but got {error}")
            self.victims.append(actor.name)

    async def transfer(self, actor, number):
        world, patience = self.world, self.world.scheduler.time + self.world.ttl
        async with actor.using(actor.coordinator.lock(f"n{number}")) as lease:
            world.leases.add(actor, lease)
            self.holding.add(number)
            await actor.sleep_until(lambda: len(self.holding) == self.size or world.scheduler.time > patience)
            await actor.sleep(world.short_or_long(1))
            if not self.is_ring and number + 1 == self.size:
                await actor.sleep(2)
                return
            actor.say("asks for", following := f"n{(number + 1) % self.size}")
            async with actor.using(actor.coordinator.lock(following)) as inner:
                world.leases.add(actor, inner)

    def check_at_end(self):
        if self.world.faults.is_calm and self.is_ring:
            self.world.require(len(self.victims) == 1, "one victim for a cycle", f"the victims were {self.victims}")
