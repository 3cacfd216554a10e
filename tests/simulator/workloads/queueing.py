"""A crowd on one name. It must be served in order of arrival, and the name must not lie free meanwhile."""

from leaderlib import Busy
from tests.simulator.checks import order
from tests.simulator.workloads.workload import Workload

ALSO_DELAY_A_HANDOVER = "forgetting", "lost notifications", "cancellations", "slow threads"


class Queueing(Workload):
    calm_share = 0.35
    worst_faults = ("crashes", "crashes", "pauses")
    ttls = (3, 15, 15)

    def __init__(self, world):
        super().__init__(world)
        self.processes = self.random.randint(3, 4)
        self.longest_hold = self.random.choice([0.005, 0.1, 1])
        self.busy_for = 6 * self.longest_hold
        self.has_quitters = self.random.random() < 0.2
        self.crowds = {}
        """How many actors each process has."""
        self.uses = []
        self.freed_at = 0.0
        world.service.on_delete.append(self._deleted)

    def start(self, process):
        self.crowds[process] = self.random.choice([1, 1, 1, 2, 2, 4])
        for _ in range(self.crowds[process]):
            process.spawn(self.hog if self.random.random() < 0.1 else self.behave)

    async def behave(self, actor):
        await actor.sleep(self.random.random() * self.longest_hold * 3)
        rests = self.random.random() < 0.6
        for _ in range(self.random.randint(2, 4)):
            await actor.attempt(
                lambda _: self.lock(actor, self.random.random() * self.longest_hold, self._timeout()), Busy
            )
            if rests:
                await actor.sleep(self.random.random() * self.longest_hold)

    async def hog(self, actor):
        """It re-acquires at once, for much longer than a turn."""
        for _ in range(15):
            await actor.attempt(lambda _: self.lock(actor, 0.005, self._timeout()), Busy)

    async def lock(self, actor, seconds, timeout):
        scheduler = self.world.scheduler
        arrived = scheduler.time
        actor.say("arrives with timeout", timeout)
        async with actor.using(actor.coordinator.lock("a", timeout=timeout)) as lease:
            entered = scheduler.time
            self.world.leases.add(actor, lease)
            self._check_delay(actor, entered - max(arrived, self.freed_at, actor.process.host.frozen_until))
            await actor.sleep(seconds)
        self.uses.append(order.Use(actor, arrived, entered, scheduler.time))

    def _timeout(self):
        return self.random.choice([None, self.random.random() * 2 * self.longest_hold]) if self.has_quitters else None

    def _deleted(self, key, _):
        if key == "lock/a":
            self.freed_at = self.world.scheduler.time

    def _check_delay(self, actor, idle):
        """A handover takes a few round trips. Each waiter that has died or frozen may add about a second."""
        world, faults = self.world, self.world.faults
        if faults.disturb_messages or any(kind in faults.kinds for kind in ALSO_DELAY_A_HANDOVER):
            return
        if actor.process.connection.cut_until:
            return
        round_trip = world.longest_round_trip()
        stalled = sum(crowd for process, crowd in self.crowds.items() if process.away_for or process in world.gone)
        allowed = 0.1 + 12 * round_trip + max(stalled, faults.strikes) * (1.25 + 30 * round_trip)
        # If the one behind a dead waiter dies too, or gives up, the next may find out only at its regular look.
        if stalled > 1 or (stalled and self.has_quitters):
            allowed += min(world.ttl / 2, 5)
        world.require(
            idle < allowed, "prompt handover", f"{actor.name} waited for {idle:.3f} s while the name was free"
        )

    def check_at_end(self):
        if self.world.faults.is_calm and not self.has_quitters:  # a head that gives up makes a handover that we miss
            order.check(self.world, self.uses)
