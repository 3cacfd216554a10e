"""Candidates for one name that campaign in each of the three ways, resign, stop and start again, and are evicted."""

from functools import partial

from leaderlib import Busy
from tests.simulator.actors import TaskActor
from tests.simulator.workloads.workload import Workload


class Electors(Workload):
    def __init__(self, world):
        super().__init__(world)
        self.priorities = self.random.choice([[0], [0, 1, 2]])
        self.candidates = {}
        """The process and the priority of each elector that has done meddling, and campaigns until the end."""
        self.meddlers = []
        self.sick = []

    def start(self, process):
        self.meddlers.append(process.spawn(self.behave))
        if self.random.random() < 0.3:
            process.spawn(self.acquire_once)
        if self.random.random() < 0.3:
            process.spawn(self.observe, TaskActor)

    async def behave(self, actor):
        world, priority = self.world, self.random.choice(self.priorities)
        healthy = (lambda: actor not in self.sick) if self.random.random() < 0.3 else None
        elector = actor.coordinator.elector("leader", priority=priority, healthy=healthy)
        await self._campaign(actor, elector)
        for _ in range(self.random.randint(0, 2)):
            await actor.sleep(world.short_or_long(world.ttl))
            await self.random.choice([self._resign, self._restart, self._evict, self._fall_ill])(actor, elector)
        self.meddlers.remove(actor)
        self.candidates[elector] = actor.process, priority
        await actor.sleep_until(lambda: world.is_ending, world.ttl / 2)
        await self._stop(actor, elector)

    async def acquire_once(self, actor):
        async def acquire(_):
            lease = await actor.call(elector, "acquire", self.random.random() * self.world.ttl)
            self.world.leases.add(actor, lease)
            await actor.call(lease, "wait_for_stop", self.world.short_or_long(self.world.ttl))

        async def stop(stopper):
            await stopper.sleep(0.05 + self.world.short_or_long(self.world.ttl))
            await self._stop(stopper, elector)

        elector = actor.coordinator.elector("leader", priority=self.random.choice(self.priorities))
        if self.random.random() < 0.5:
            actor.process.spawn(stop)
        await actor.attempt(acquire, Busy)
        await actor.call(elector, "resign")

    async def observe(self, actor):
        def saw(leader):
            if leader:
                self.world.require(leader.token >= max(tokens), "rising tokens", f"{actor.name} went back to {leader}")
                tokens.append(leader.token)

        tokens = [0]
        await actor.observe(actor.coordinator.elector("leader"), saw)

    def unfinished(self):
        if any(actor.process in self.world.processes for actor in self.meddlers):
            return "some candidates have yet to resign, stop or evict"
        present = self.world.processes
        living = {elector: priority for elector, (process, priority) in self.candidates.items() if process in present}
        if not any(elector.is_leader and priority == max(living.values()) for elector, priority in living.items()):
            return "no candidate of the highest priority leads"
        return None

    async def _campaign(self, actor, elector):
        actor.say("campaigns")
        if self.random.random() < 0.5:
            self._start(actor, elector)
            return
        began = []

        async def run(runner):
            began.append(True)
            await runner.call(elector, "run", runner.function(partial(self._lead, runner)))

        actor.process.spawn(run)
        while not began:
            await actor.sleep(0.01)
        await actor.sleep(0.05)

    def _start(self, actor, elector):
        terms = []

        def on_elected(lease):
            self.world.require(not terms, "callbacks alternate", f"{actor.name} was elected twice in a row")
            self.world.leases.add(actor, lease)
            terms.append(lease.token)

        def on_lost(lease):
            self.world.require(terms == [lease.token], "callbacks alternate", f"{actor.name} lost what it never had")
            terms.clear()

        elector.start(on_elected, on_lost)

    async def _lead(self, actor, lease):
        self.world.leases.add(actor, lease)
        await actor.call(lease, "wait_for_stop")
        await actor.sleep(self.world.short_or_long(self.world.ttl / 2))

    async def _resign(self, actor, elector):
        actor.say("resigns")
        await actor.call(elector, "resign")

    async def _stop(self, actor, elector):
        actor.say("stops")
        await actor.call(elector, "stop")
        self.world.require(not elector.is_leader, "stopped means stopped", f"{actor.name} still leads")

    async def _restart(self, actor, elector):
        await self._stop(actor, elector)
        await actor.sleep(self.world.short_or_long(1))
        self.world.require(not elector.is_leader, "stopped means stopped", f"{actor.name} leads again")
        await self._campaign(actor, elector)

    async def _fall_ill(self, actor, _):
        actor.say("is not healthy")
        self.sick.append(actor)
        await actor.sleep(self.random.random() * self.world.ttl)
        self.sick.remove(actor)

    async def _evict(self, actor, _):
        actor.say("evicts the leader")
        await actor.attempt(lambda _: actor.call(actor.coordinator, "evict", "leader"))
