"""One simulated process: a real coordinator, on a simulated host, behind a simulated network."""

import contextlib
import contextvars
import itertools
import traceback
import weakref

from leaderlib import ConfigError
from leaderlib.coordinator import Coordinator
from leaderlib.core.engine import Engine
from tests.simulator.actors import TaskActor, ThreadActor
from tests.simulator.host import SimulatedHost
from tests.simulator.network import Connection


class Process:
    def __init__(self, world, name):
        self.name = name
        self.host = SimulatedHost(name, world.scheduler, world.random, self._on_uncaught, **world.faults.host_options())
        self.connection = Connection(world, name, self.host, world.faults.round_trip())
        self.connection.bind("app", world.ttl)
        self.engine = Engine(self.connection, identity=name, connect_timeout=5, host=self.host)
        self.coordinator = Coordinator(self.engine)
        for reference in weakref.getweakrefs(self.coordinator):  # its finaliser would keep the whole world alive
            reference.__callback__.detach()
        self.actors = {}
        """Those that have not finished."""
        self.is_closed = False
        self.away_for = 0.0
        """The sum of its pauses and cuts."""
        self._world = world
        self._numbers = itertools.count(1)
        self._loop = None
        self._tasks = set()
        world.trace.add(name, "starts: round trip", self.connection.round_trip, "s, clock rate", self.host.clock_rate)

    def spawn(self, behaviour, kind=None):
        """Start `behaviour(actor)`, in a thread or a task as the seed has it."""
        kind = kind or self._world.random.choice([ThreadActor, TaskActor])
        actor = kind(self._world, self, f"{self.name}.{next(self._numbers)}")
        self.actors[actor] = None

        async def steps():
            try:
                await behaviour(actor)
            except BaseException as error:
                if not self.host.is_dead and not (self.is_closed and isinstance(error, ConfigError)):
                    self._on_uncaught(error)
            del self.actors[actor]

        actor.start(steps)
        return actor

    def crash(self):
        self.host.kill()
        self.connection.disconnect()

    def close(self):
        """Close the coordinator, whatever the actors are doing."""
        self.is_closed = True
        self.spawn(lambda actor: actor.call(self.coordinator, "close"))

    def run_on_loop(self, steps):
        """The application's tasks share one loop, which ends with the last of them."""

        def serve():
            with contextlib.closing(loop):
                loop.run_forever()

        def done(task):
            self._tasks.discard(task)
            if not any(isinstance(actor, TaskActor) for actor in self.actors):
                self._loop = None
                loop.stop()

        def begin():
            self._tasks.add(task := loop.create_task(steps()))
            task.add_done_callback(done)

        if not (loop := self._loop):
            loop = self._loop = self.host.new_event_loop()
            self.host.start_thread(serve, "tasks")
        loop.call_soon_threadsafe(begin, context=contextvars.Context())

    def _on_uncaught(self, error):
        story = "".join(traceback.format_exception(error))
        self._world.scheduler.fail("no unexpected error", f"{error!r} in {self.name}\n{story}")
