"""One call of a job, as from cron or Celery."""

from __future__ import annotations

from datetime import datetime
from typing import TypeVar

from leaderlib.core.waiting import Options
from leaderlib.errors import Busy, JobFailed
from leaderlib.recipes.jobs import history
from leaderlib.recipes.jobs.runner import Runner
from leaderlib.recipes.singleton import SKIPPED, Skipped

R = TypeVar("R")

_CLOCK_CHECK = 0.1
"""Any wall clock that runs has moved after this many seconds."""


class Call(Runner[R]):
    raises_failure = True
    _slot: datetime

    def due(self) -> list[datetime]:
        return [self._slot]

    async def run(self, timeout: float) -> R | Skipped:
        """Run the slot that is meant, or return SKIPPED once it is done.

        Raises JobFailed, or Busy if another still has the job after `timeout` or when the next slot falls due.
        """
        self._slot = self.slots.meant(arrival := self.wall_clock())
        if arrival < self._slot:
            await self.sleep(min((self._slot - arrival).total_seconds(), _CLOCK_CHECK))
            if self.wall_clock() != arrival:  # else a test has stopped the clock, and the slot will never come
                await self.sleep_until(self._slot)
        self.retry_by = self.now() + min(timeout, (self.slots.after(self._slot) - self.wall_clock()).total_seconds())
        self.saw(await history.latest(self.engine, self.driver, self.key, stop=self.stop))
        if arrival >= self._slot:  # it came after whatever it has found, so it is somebody's deliberate retry
            self.retry_at = 0.0
        while not self.is_settled(self.due()):
            if delay := self.delay(self.due()):
                await self.sleep(min(delay, 1))  # meanwhile another call may finish the slot
                await self.look(until=max(self.retry_by, self.now() + self.engine.service.connect_timeout))
                continue
            try:
                result = await self.run_under_lock(Options(max(self.retry_by - self.now(), 0)))
            except Busy:
                if self.ran:  # it is the job's own
                    raise
                await self.look()
                if not self.is_settled(self.due()):
                    raise
            if self.ran:
                return result
        if self.last and (run := self.last.run).outcome != "done":
            raise JobFailed(
                f"the job {self.name!r} has used up its attempts for {run.slot}: attempt {run.attempt} "
                f"{'failed' if run.outcome == 'failed' else 'was interrupted'} on {run.runner!r}. See that server's "
                f"log; to try the slot again, call job.reset() or run `leaderlib reset`"
            )
        return SKIPPED
