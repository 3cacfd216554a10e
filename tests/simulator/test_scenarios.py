"""Situations that random histories have shown to matter, staged so that no change of seeds can lose them."""

import contextlib

import pytest

from leaderlib import Busy, Unavailable
from tests.simulator import faults, history
from tests.simulator.workloads.locks import Locks
from tests.simulator.workloads.queueing import Queueing


class ADeadWaiterInTheMiddle(Queueing):
    """A holds the name while B, C and D join the queue. C dies, and is at the head once B has been served."""

    calm_share, ttls = 1, (15,)

    def __init__(self, world):
        super().__init__(world)
        self.processes, self.has_quitters = 4, False

    def start(self, process):
        async def behave(actor):
            await actor.sleep("ABCD".index(process.name) / 10)
            await self.lock(actor, 2 if process.name == "A" else 0.1, None)

        if process.name in "ABCD":
            self.crowds[process] = 1
            process.spawn(behave)
        if process.name == "C":
            self.world.scheduler.after(1.5, lambda: self.world.faults.crash(process))


class ALateWaiterInheritsTheReservation(Queueing):
    """Two of B's actors share a ticket. The second's time is up as the first, who has reserved the name, wins it."""

    calm_share, ttls = 1, (15,)

    def __init__(self, world):
        super().__init__(world)
        self.processes, self.has_quitters = 2, True

    def start(self, process):
        async def wait(actor):
            await actor.sleep(0.1)
            await self.lock(actor, 0, None)

        async def hurry(actor):
            await actor.sleep(0.2)
            await actor.attempt(lambda _: self.lock(actor, 0, self.random.uniform(0.8, 0.81)), Busy)

        for behaviour in [lambda actor: self.lock(actor, 1, None)] if process.name == "A" else [wait, hurry, hurry]:
            process.spawn(behaviour)


class ANestedWaitThatEndsInAnOutage(Locks):
    """The deadlock check begins to watch, but can publish nothing before the waiter gives up."""

    calm_share, ttls = 1, (60,)

    def start(self, process):
        async def hold(actor):
            async with actor.using(actor.coordinator.lock("inner")):
                await actor.sleep(10)

        async def wait(actor):
            await actor.sleep(1)
            with contextlib.suppress(Unavailable):
                async with actor.using(actor.coordinator.lock("outer")):
                    self.world.scheduler.after(0.1, lambda: setattr(process.connection, "cut_until", 15))
                    async with actor.using(actor.coordinator.lock("inner", timeout=1)):
                        pass

        process.spawn(wait if process.name == "B" else hold)


@pytest.mark.parametrize(
    "workload", [ADeadWaiterInTheMiddle, ALateWaiterInheritsTheReservation, ANestedWaitThatEndsInAnOutage]
)
def test_a_staged_history_has_no_violation(workload, monkeypatch):
    monkeypatch.setattr(faults, "FAR_AWAY", 0.003)
    for seed in range(40):
        result = history.run(seed, workload)
        assert not result.violation, result.report()
