"""One attempt at one slot: recorded before it runs and when it ends, under the lease's guard."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal, TypeVar

from leaderlib.core.engine import Engine
from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import FOREVER, Driver, Flag
from leaderlib.errors import LeaderlibError, LeaseLost, Unavailable
from leaderlib.events import log
from leaderlib.imports import ensure_imported
from leaderlib.recipes.jobs import history
from leaderlib.recipes.jobs.history import Entry

R = TypeVar("R")
Body = Callable[["Attempt"], Awaitable[R]]


class Attempt:
    def __init__(self, engine: Engine, driver: Driver, lease: ManagedLease, entry: Entry) -> None:
        self.lease = lease
        self.entry = entry
        """As it stands now, whether or not the service has heard."""
        self.error: BaseException | None = None
        """What the job raised, unless it was cut short from outside."""
        self.returned = False
        """Set by a body that runs on a thread, which goes on to its end even if its task is cancelled."""
        self._driver = driver
        self._engine = engine
        self._noted: Flag | None = None
        """There from when a shutdown is being noted, or it is too late for that. Set once no note is on its way."""

    async def run(self, body: Body[R]) -> R:
        """Raises what the body raises, or LeaseLost or Unavailable if its start or its success was not recorded."""
        lease, engine = self.lease, self._engine
        await history.store(self._engine, self._driver, self.lease, history.dump(self.entry))
        lease.check()
        with contextlib.suppress(RuntimeError):  # with no thread to spare, a shutdown is recorded when the job ends
            engine.runtime.host.start_thread(self._watch_for_shutdown, "leaderlib-attempt")
        # Closing a coordinator waits for its reports.
        lease.on_lost(partial(engine.runtime.reports.submit, self._note_shutdown))
        token = history.running.set(self.entry.run)
        try:
            result = await body(self)
        except BaseException as error:
            if not engine.runtime.inherited and not isinstance(error, GeneratorExit):
                await self._end_with(error)
            raise
        finally:
            history.running.reset(token)
        await self._end("done")
        return result

    async def _end_with(self, error: BaseException) -> None:
        ensure_imported("leaderlib.recipes.jobs.endings")
        from leaderlib.recipes.jobs import endings

        cut_short = endings.is_shutdown(error, None if self._driver.blocks else self.lease.owner)
        self.error = None if cut_short else error
        if self.returned or (not cut_short and endings.is_success(error)):
            await self._end("done")
        else:
            with contextlib.suppress(LeaseLost, Unavailable):  # left as running, it is tried again all the same
                await self._end("interrupted" if cut_short or self.lease.status.asked_to_stop else "failed")

    async def _end(self, outcome: Literal["done", "failed", "interrupted"]) -> None:
        self.lease.check()  # work that stopped because its lease was lost is not done
        (too_late := Flag()).set()
        if not (noted := self._note_once(too_late)).is_set:  # the note must not be sent after the outcome
            await self._driver.sleep(FOREVER, noted)
        shutdown = outcome == "interrupted"
        ended = self.entry.run._replace(outcome=outcome, ended=self._engine.runtime.host.wall_clock())
        self.entry = self.entry._replace(run=ended, shutdown=shutdown)
        patience = self._engine.service.call_timeout if shutdown else None
        await history.store(self._engine, self._driver, self.lease, history.dump(self.entry), patience=patience)

    def _watch_for_shutdown(self) -> None:
        self._engine.runtime.sleep(FOREVER, self.lease)
        self._note_shutdown()

    def _note_shutdown(self) -> None:
        """Give the attempt back while the job still runs: a service manager kills a job that outlasts its patience."""
        runtime, service = self._engine.runtime, self._engine.service
        if not self.lease.status.asked_to_stop and not service.closing.is_set:
            return
        if (noted := self._note_once(mine := Flag())) is not mine:
            runtime.sleep(FOREVER, noted)
            return
        try:  # not through `ask`, which refuses a closed coordinator
            value = history.dump(self.entry._replace(shutdown=True))
            service.store(self.lease.claim, value, service.deadline())
        except LeaderlibError as error:
            log.warning("the shutdown may cost the job %r an attempt: %s", self.lease.name, error)
        finally:
            mine.set()

    def _note_once(self, noted: Flag) -> Flag:
        with self._engine.runtime.mutex:
            self._noted = self._noted or noted
            return self._noted
