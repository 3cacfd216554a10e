"""One history from start to end: faults, then calm, then a clean exit."""

import contextlib
import gc
import sys
import warnings
from typing import NamedTuple

from tests.simulator import preemption
from tests.simulator.checks import leftovers, logs
from tests.simulator.scheduler import Violation
from tests.simulator.trace import Trace
from tests.simulator.workloads import workload_of
from tests.simulator.world import World

PATIENCE = 40
"""How many TTLs the actors get to finish in. It is far more than their work takes."""


class History(NamedTuple):
    seed: int
    violation: str | None
    steps: int
    trace: Trace

    def report(self):
        verdict = f"VIOLATION of {self.violation}" if self.violation else "no violation"
        return "\n".join([*self.trace.lines(), f"Seed {self.seed}, step {self.steps:,}: {verdict}"])


def run(seed, workload=None):
    with _without_garbage_collection():
        return _run(World(seed, workload or workload_of(seed)))


def _run(world):
    violation = None
    try:
        with logs.watching(world), preemption.at_every_call(world):
            _play(world)
    except Violation as error:
        violation = str(error)
    finally:
        trace = world.trace.finish()
        with _quietly():
            for process in world.processes + world.gone:
                process.host.kill()
                process.host.unwind()
    return History(world.seed, violation, world.scheduler.steps, trace)


def _play(world):
    workload, faults, scheduler = world.workload, world.faults, world.scheduler
    names = type(workload).__name__, type(world.service).__name__
    world.trace.add("history", names[0], "on the", names[1], "with a TTL of", world.ttl, "s and", faults.kinds)
    for _ in range(workload.processes):
        world.add_process()
    if not faults.is_calm:
        faults.begin(workload.busy_for)
        scheduler.run_for(workload.busy_for + world.ttl * world.random.random())
        faults.end()
        world.trace.add("history", "no more faults begin")
        scheduler.run_for(max(faults.felt_until - scheduler.time, 0))
    _wait(world, "progress", workload.unfinished, PATIENCE)

    world.trace.add("history", "actors that would go on for ever are told to stop")
    world.is_ending = True
    _wait(world, "progress", lambda: _running_actors(world), PATIENCE)
    workload.check_at_end()
    _wait(world, "nothing left behind", lambda: leftovers.while_open(world), 3)

    world.trace.add("history", "the coordinators close")
    for process in world.processes:
        process.close()
    _wait(world, "nothing left behind", lambda: leftovers.once_closed(world), 3)
    world.leases.check_at_end()


def _wait(world, promise, missing, ttls):
    """Let time pass until `missing()` has nothing to say."""
    end = world.scheduler.time + ttls * world.ttl
    while what := missing():
        world.require(world.scheduler.time < end, promise, f"after {ttls} TTLs, {what}")
        world.scheduler.run_for(world.ttl / 5)


def _running_actors(world):
    names = [actor.name for process in world.living() for actor in process.actors]
    return names and f"{', '.join(names)} did not finish"


@contextlib.contextmanager
def _without_garbage_collection():
    """A collection runs finalisers at a moment that no seed decides. So there is one, between histories."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        with _quietly():
            gc.collect(0)
            gc.collect(1)  # what the finalisers have revived
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _quietly():
    """The threads and coroutines of a dead process cannot clean up, and would complain of it."""
    with logs.ignoring(), warnings.catch_warnings(action="ignore"):
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
        try:
            yield
        finally:
            sys.unraisablehook = hook
