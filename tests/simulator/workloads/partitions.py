"""A few partitions on a small fleet. In the end each must be led, and the shares must be even."""

from functools import partial

from tests.simulator.workloads.workload import Workload


class Partitions(Workload):
    def __init__(self, world):
        super().__init__(world)
        self.processes = 2
        self.count = self.random.randint(1, 3)
        self.leaders = {}
        """The process and the lease that each partition had last."""

    def start(self, process):
        process.spawn(self.behave)

    async def behave(self, actor):
        async def stop(stopper):
            await stopper.sleep(0.05)
            await stopper.sleep_until(lambda: self.world.is_ending, self.world.ttl / 2)
            await stopper.call(partitions, "stop")

        await actor.sleep(self.world.short_or_long(self.world.ttl))
        partitions = actor.coordinator.partitions("orders", count=self.count)
        actor.process.spawn(stop)
        await actor.call(partitions, "run", actor.function(partial(self._lead, actor)))

    async def _lead(self, actor, partition, lease):
        self.world.leases.add(actor, lease)
        if lease.valid:
            self.leaders[partition.number] = actor.process, lease
        await actor.call(lease, "wait_for_stop")
        await actor.sleep(self.world.short_or_long(0.2))

    def unfinished(self):
        leaders = [process for process, lease in self.leaders.values() if lease.valid]
        shares = [leaders.count(process) for process in self.world.processes]
        is_even = sum(shares) == self.count and max(shares) - min(shares) <= 1
        return None if is_even else f"the processes lead {shares} of {self.count} partitions"
