"""One attempt at one slot: recorded before it runs and when it ends, under the lease's guard."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal, TypeVar

from leaderlib.clock import now
from leaderlib.core.drivers import FOREVER, THREAD, Driver, run
from leaderlib.core.hold import Hold
from leaderlib.errors import LeaseLost, Unavailable
from leaderlib.events import log
from leaderlib.recipes.jobs import history
from leaderlib.recipes.jobs.history import Entry
from leaderlib.recipes.jobs.slots import wall_clock

R = TypeVar("R")
Body = Callable[["Attempt"], Awaitable[R]]


class Attempt:
    def __init__(self, hold: Hold, driver: Driver, entry: Entry) -> None:
        self.hold = hold
        self.entry = entry
        """As it stands now, whether or not the service has heard."""
        self.error: BaseException | None = None
        """What the job raised, unless it was cut short from outside."""
        self.returned = False
        """Set by a body that runs on a thread, which goes on to its end even if its task is cancelled."""
        self._driver = driver
        self._writing = threading.Lock()
        self._may_note_shutdown = True

    async def run(self, body: Body[R]) -> R:
        """Raises what the body raises, or LeaseLost or Unavailable if its start or its success was not recorded."""
        hold, engine = self.hold, self.hold.engine
        await history.store(hold, self._driver, history.dump(self.entry))
        hold.check()
        with contextlib.suppress(RuntimeError):  # with no thread to spare, a shutdown is recorded when the job ends
            threading.Thread(target=self._watch_for_shutdown, name="leaderlib-attempt", daemon=True).start()
        hold.on_lost(partial(engine.reports.submit, self._note_shutdown))  # closing a coordinator waits for its reports
        token = history.running.set(self.entry.run)
        try:
            result = await body(self)
        except BaseException as error:
            if not engine.inherited and not isinstance(error, GeneratorExit):
                await self._end_with(error)
            raise
        finally:
            history.running.reset(token)
        await self._end("done")
        return result

    async def _end_with(self, error: BaseException) -> None:
        from leaderlib.recipes.jobs import endings

        cut_short = endings.is_shutdown(error, self.hold.task)
        self.error = None if cut_short else error
        if self.returned or (not cut_short and endings.is_success(error)):
            await self._end("done")
        else:
            with contextlib.suppress(LeaseLost, Unavailable):  # left as running, it is tried again all the same
                await self._end("interrupted" if cut_short or self.hold.asked else "failed")

    async def _end(self, outcome: Literal["done", "failed", "interrupted"]) -> None:
        self.hold.check()  # work that stopped because its lease was lost is not done
        self._may_note_shutdown = False
        if self._writing.locked():  # the note must not be sent after the outcome
            await self._driver.call(self._note_shutdown)
        shutdown = outcome == "interrupted"
        ended = self.entry.run._replace(outcome=outcome, ended=wall_clock())
        self.entry = self.entry._replace(run=ended, shutdown=shutdown)
        patience = self.hold.engine.call_timeout if shutdown else None
        await history.store(self.hold, self._driver, history.dump(self.entry), patience=patience)

    def _watch_for_shutdown(self) -> None:
        run(THREAD.sleep(FOREVER, self.hold))
        self._note_shutdown()

    def _note_shutdown(self) -> None:
        """Give the attempt back while the job still runs: a service manager kills a job that outlasts its patience."""
        engine = self.hold.engine
        with self._writing:
            if self._may_note_shutdown and (self.hold.asked or engine.closing.is_set):
                self._may_note_shutdown = False
                value = history.dump(self.entry._replace(shutdown=True))
                try:  # not through `ask`, which refuses a closed coordinator
                    engine.backend.store(self.hold.stake, value, now() + engine.call_timeout)
                except Exception as error:
                    log.warning("the shutdown may cost the job %r an attempt: %s", self.hold.name, error)
