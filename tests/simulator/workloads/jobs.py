"""One scheduled job, which each process either serves or calls for each slot, as cron would."""

import json
from collections import Counter

import leaderlib
from leaderlib import Busy, JobFailed, LeaseLost
from tests.simulator.workloads.workload import Workload

ATTEMPTS = 3


class Broken(Exception):
    """What the job raises when the seed says so."""


class Jobs(Workload):
    calm_share = 0.3

    def __init__(self, world):
        super().__init__(world)
        self.period = max(world.ttl, 6 if "distance" in world.faults.kinds else 0)
        self.busy_for = 2 * self.period
        self.failure_rate = self.random.choice([0, 0, 0.4])
        self.returned = {}
        """The slot of each run whose function returned under a valid lease, by token and slot."""
        self.recorded = []
        """What the service has stored since it last forgot."""
        self.done_after_faults = set()
        world.service.on_store.append(self._stored)
        world.service.on_forget.append(self.recorded.clear)

    def start(self, process):
        process.spawn(self.random.choice([self.serve, self.call_for_each_slot]))
        if not self.world.faults.is_calm and self.random.random() < 0.2:
            process.spawn(self.evict)

    async def evict(self, actor):
        await actor.sleep_until(lambda: self.world.leases.is_held("job") or self.world.faults.are_over)
        actor.say("evicts the runner")
        await actor.attempt(lambda _: actor.call(actor.coordinator, "evict", "job"))

    async def serve(self, actor):
        async def stop(stopper):
            await stopper.sleep(0.05)
            await stopper.sleep_until(lambda: self.world.is_ending, self.period / 2)
            await stopper.call(job, "stop")

        job = self._job(actor)
        actor.process.spawn(stop)
        await actor.call(job, "serve")

    async def call_for_each_slot(self, actor):
        async def call(_):
            actor.say("calls the job")
            actor.say("is answered", await actor.result(job()))

        job = self._job(actor, wait=self.random.random() < 0.7)
        while not self.world.is_ending:
            await actor.attempt(call, Broken, Busy, JobFailed, *[LeaseLost] * (not self.world.faults.is_calm))
            until_next_slot = -actor.process.host.wall_clock().timestamp() % self.period
            await actor.sleep(until_next_slot + self.world.short_or_long(self.period / 3))

    def _job(self, actor, **options):
        async def function():
            await self._run(actor)

        decorator = actor.coordinator.scheduled("job", every=self.period, attempts=ATTEMPTS, retry_delay=0.2, **options)
        return decorator(actor.function(function))

    async def _run(self, actor):
        world, run, lease = self.world, leaderlib.current_run(), leaderlib.current_lease()
        slot = run.slot.isoformat()
        world.leases.add(actor, lease)
        actor.say("begins attempt", run.attempt, "for", slot)
        world.require(run.attempt <= ATTEMPTS, "one run for each slot", f"{slot} has an attempt {run.attempt}")
        if lease.valid and not world.service.has_forgotten:  # else a successor may have begun, or the record be lost
            last = self.recorded[-1] if self.recorded else {}
            is_recorded = (last.get("slot"), last.get("token"), last.get("outcome")) == (slot, run.token, "running")
            world.require(is_recorded, "one run for each slot", f"{slot} runs, but the service has {last}")
        await actor.sleep(world.short_or_long(self.period / (3 if world.faults.is_calm else 1)))
        if self.random.random() < self.failure_rate:
            raise Broken("the job is broken")
        if lease.valid:
            self.returned[run.token, slot] = slot

    def _stored(self, _, value):
        require, entry = self.world.require, json.loads(value)
        slot = entry["slot"]
        for earlier in self.recorded:
            require(earlier["slot"] <= slot, "one run for each slot", f"{slot} comes after {earlier['slot']}")
            if earlier["slot"] == slot and earlier["outcome"] == "done":
                require(earlier == entry, "one run for each slot", f"{slot} was done, and is now {entry['outcome']}")
        if entry["outcome"] == "done":
            require((entry["token"], slot) in self.returned, "no hidden failure", f"{slot} is done, but never returned")
            if self.world.faults.are_over or self.world.faults.is_calm:
                self.done_after_faults.add(slot)
        self.recorded.append(entry)

    def unfinished(self):
        wanted = 2 if self.world.faults.is_calm else 1
        return "too few slots are done" if len(self.done_after_faults) < wanted else None

    def check_at_end(self):
        if self.world.faults.is_calm:
            repeated = [slot for slot, count in Counter(self.returned.values()).items() if count > 1]
            self.world.require(not repeated, "one run for each slot", f"nothing failed, but {repeated} ran twice")

    def expects_error(self, text):
        return "the job is broken" in text or (not self.world.faults.is_calm and "gave up on that slot" in text)
