"""Every way to take a lock, from several threads and tasks of each process, on a few names."""

import leaderlib
from leaderlib import Busy, Deadlock, LeaseLost
from tests.simulator.workloads.workload import Workload


class Locks(Workload):
    """Names are nested in one order, so no `Deadlock` is expected, whatever the faults."""

    def __init__(self, world):
        super().__init__(world)
        self.names = ["a", "b", "c"][: self.random.randint(1, 3)]
        others = [self.nested, self.lock_all, self.singleton, self.straight_back, self.overstay, self.reenter]
        self.operations = [self.lock, *self.random.sample([*others, self.release_early, self.evict], 3)]
        self.lock_objects = {}
        """The actors of one process share them."""

    def start(self, process):
        for _ in range(self.random.choice([1, 2, 2, 3])):
            process.spawn(self.behave)

    async def behave(self, actor):
        expected = [Busy, LeaseLost] if self.evict in self.operations else [Busy]
        for _ in range(self.random.randint(1, 3)):
            await actor.sleep(self.world.short_or_long(self.world.ttl / 2))
            await actor.attempt(self.random.choice(self.operations), *expected)

    async def lock(self, actor, name=None, inside=None):
        name, timeout = name or self.random.choice(self.names), self._timeout()
        actor.say("asks for", name, "with timeout", timeout)
        lock = self.lock_objects.setdefault(
            (actor.process, name, timeout), actor.coordinator.lock(name, timeout=timeout)
        )
        asked_at, lease = actor.process.host.read_clock(), None
        try:
            async with actor.using(lock) as lease:
                self.world.leases.add(actor, lease)
                await (inside or self._work)(actor)
                was_valid = lease.valid
        except Busy:
            if not lease:
                self._check_timeout(actor, timeout, actor.process.host.read_clock() - asked_at)
            raise
        self.world.require(was_valid, "no hidden failure", f"{actor.name} lost {name!r}, and was not told")

    async def nested(self, actor):
        outer, inner = self.names[0], self.random.choice([*self.names[1:], "z"])
        await self.lock(actor, outer, lambda _: self.lock(actor, inner))

    async def lock_all(self, actor):
        names = self.random.sample([*self.names, "z"], 2)
        actor.say("asks for all of", names)
        async with actor.using(actor.coordinator.lock_all(names, timeout=self._timeout())) as leases:
            for lease in leases.values():
                self.world.leases.add(actor, lease)
            await self._work(actor)

    async def singleton(self, actor):
        async def body():
            self.world.leases.add(actor, leaderlib.current_lease())
            await self._work(actor)

        name, wait = self.random.choice(self.names), self.random.random() < 0.5
        actor.say("calls the singleton", name)
        result = await actor.result(actor.coordinator.singleton(name, wait=wait)(actor.function(body))())
        self.world.require(not wait or result is None, "no hidden failure", f"{actor.name} waited, and got {result}")

    async def straight_back(self, actor):
        name = self.random.choice(self.names)
        for _ in range(4):
            await self.lock(actor, name, lambda _: actor.sleep(0.001))

    async def overstay(self, actor):
        name, max_hold = self.random.choice(self.names), self.world.ttl / 10
        actor.say("asks for", name, "with max_hold", max_hold)
        try:
            async with actor.using(actor.coordinator.lock(name, max_hold=max_hold)) as lease:
                self.world.leases.add(actor, lease)
                await actor.sleep(self.random.uniform(0.11, 0.6) * self.world.ttl)
        except LeaseLost:
            return
        self.world.scheduler.fail("no hidden failure", f"{actor.name} held {name!r} beyond max_hold, and was not told")

    async def reenter(self, actor):
        async def ask_again(_):
            lease = leaderlib.current_lease()
            try:
                async with actor.using(actor.coordinator.lock(name)):
                    self.world.require(not lease.valid, "exclusion", f"{actor.name} is inside {name!r} twice")
            except Deadlock:
                actor.say("may not enter", name, "again")

        await self.lock(actor, name := self.random.choice(self.names), ask_again)

    async def release_early(self, actor):
        actor.say("asks for", name := self.random.choice(self.names), "to release it inside the block")
        async with actor.using(actor.coordinator.lock(name)) as lease:
            self.world.leases.add(actor, lease)
            await actor.call(lease, "release")
            await actor.sleep(self.world.short_or_long(1))

    async def evict(self, actor):
        actor.say("evicts the holder of", name := self.random.choice(self.names))
        if holder := await actor.call(actor.coordinator, "evict", name):
            self.world.leases.check_ended(holder.token)

    async def _work(self, actor):
        await actor.sleep(self.world.short_or_long(self.world.ttl))

    def _check_timeout(self, actor, timeout, waited):
        require = self.world.require
        require(timeout is not None and waited >= timeout, "timeouts", f"{actor.name} gave up after {waited:.3f} s")
        if self.world.faults.is_calm:
            late = waited - timeout - 20 * self.world.longest_round_trip()
            require(late < 0.5, "timeouts", f"{actor.name} waited for {waited:.3f} s, and not {timeout:.3f} s")

    def _timeout(self):
        return self.random.choice([None, None, None, 0, self.random.random() * self.world.ttl])
