"""Work that goes on outside this process, such as a command, under a lock or a schedule."""

from __future__ import annotations

from collections.abc import Callable
from datetime import tzinfo

from leaderlib.checks import check_call, finished, is_async
from leaderlib.contract import Refused
from leaderlib.coordinator import Coordinator
from leaderlib.core.engine import Engine
from leaderlib.core.lease import Lease, ManagedLease, patience
from leaderlib.core.runtime import FOREVER, Flag, Stopped, run
from leaderlib.core.waiting import Options
from leaderlib.durations import Duration
from leaderlib.errors import LeaseLost, Unavailable
from leaderlib.events import log
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.jobs.attempt import Attempt
from leaderlib.recipes.jobs.call import Call
from leaderlib.recipes.jobs.retries import DEFAULT_ATTEMPTS, DEFAULT_DELAY, Retries
from leaderlib.recipes.jobs.runner import Failure, Schedule
from leaderlib.recipes.jobs.server import Server
from leaderlib.recipes.jobs.slots import Slots
from leaderlib.recipes.lock import key_of, under_lock


class WorkFailed(Failure):
    """For `work` to raise when the outside work has failed. A schedule logs its text, with no traceback."""


class SupervisedLease(Lease):
    """A lease that keeps its name after a loss, until `work` returns or the service ends the session."""

    __slots__ = ("_too_late",)

    def __init__(self, managed: ManagedLease) -> None:
        super().__init__(managed)
        self._too_late = False

    def check_start(self) -> None:
        """Call it just before the outside work starts. Raises LeaseLost or Stopped if it is too late for that.

        The work then counts as not begun, so `run` with `through_outages` waits for a new lease.
        """
        self._too_late = True
        self.check()
        if self._managed.status.asked_to_stop:
            raise Stopped
        self._too_late = False

    def deadlines(self) -> tuple[float, float]:
        """When it turns invalid, and when the work must be dead, both on `leaderlib.clock.now`. Renewals move them.

        Ask the work to stop at the first, and kill it at the second: soon afterwards another may get the name.
        """
        managed, deadline = self._managed, self._managed.session.deadline
        invalid_at = min(deadline.valid_until, managed.runtime.now() + managed.remaining())
        return invalid_at, invalid_at + deadline.time_to_kill

    @property
    def renewal_interval(self) -> float:
        """The seconds between renewals, and so how often `deadlines` move."""
        return self._managed.session.deadline.interval

    def lose(self, reason: str) -> None:
        """Count it as lost, as when the work was cut short. `reason` goes into the log and into LeaseLost."""
        self._managed.lose(reason)


Work = Callable[[SupervisedLease], object]


class Supervision:
    """Calls `work(lease)` under the lock `name`, or as the job `name` if it has `cron` or `every`.

    `work` starts the outside work, holds it to `lease.deadlines()`, and returns only once all of it has ended.
    The options are those of `Coordinator.scheduled`. Making one does no I/O and starts no thread.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        name: str,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str | tzinfo = "UTC",
        attempts: int = DEFAULT_ATTEMPTS,
        retry_delay: Duration = DEFAULT_DELAY,
    ) -> None:
        key_of(name)
        self._coordinator = coordinator
        self._name = name
        self._schedule = None
        if cron is not None or every is not None:
            retries = Retries(attempts, retry_delay)
            self._schedule = Schedule(name, Slots(cron, every, timezone), retries)
        self._stop = Flag()

    def run(self, work: Work, *, timeout: Duration | None = None, through_outages: bool = False) -> None:
        """Call `work` once; under a schedule, as a call of the job would, and so not if the slot is done.

        Raises what `work` raises, Stopped if `stop` comes first, Busy after `timeout`, JobFailed, LeaseLost, and
        Unavailable or ConfigError. With `through_outages` it waits for the service too, within `timeout`.
        """
        engine, steps = self._coordinator._engine(), _Steps(work)
        now, left, refusal = engine.runtime.now, patience(timeout), ""
        end = now() + left
        while True:
            try:
                return self._try_once(engine, steps, left)
            except (Unavailable, Refused, LeaseLost) as error:
                if steps.ran or not through_outages or now() >= end:
                    raise
                if isinstance(error, Refused) and str(error) != refusal:  # the log has the other errors
                    refusal = str(error)
                    log.error("%s; trying again", refusal)
            if engine.runtime.sleep(min(end - now(), 1), self._stop):
                raise Stopped
            left = max(end - now(), 0)

    def serve(self, work: Work) -> None:
        """Call `work` for each slot until `stop`, as a job's `serve` does. Raises ValueError with no schedule."""
        if not self._schedule:
            raise ValueError(f"{self._name!r} has no schedule to serve: give it cron or every, or call run")
        engine, steps = self._coordinator._engine(), _Steps(work)
        campaign = Campaign(engine)
        try:
            self._stop.listen(campaign.set)
            run(Server(campaign, engine.runtime.blocking, self._schedule, steps.attempt, cancel=False).run())
        finally:
            self._stop.unlisten(campaign.set)

    def stop(self) -> None:
        """End every wait, for good, and set `lease.should_stop`. An attempt that then fails does not count.

        It returns at once, and may be called from any thread or from a signal handler.
        """
        self._stop.set()

    def _try_once(self, engine: Engine, steps: _Steps, timeout: float) -> None:
        driver = engine.runtime.blocking
        if self._schedule:
            run(Call(engine, driver, self._schedule, steps.attempt, cancel=False, stop=self._stop).run(timeout))
        else:
            options = Options(timeout, retry_forever=timeout == FOREVER)
            run(under_lock(engine, driver, self._name, options, steps.execute, stop=self._stop))


class _Steps:
    def __init__(self, work: Work) -> None:
        if is_async(work):
            raise TypeError("work must be a plain function, which returns once the outside work has ended")
        check_call(work, "lease")
        self.ran = False
        self._work = work

    async def execute(self, managed: ManagedLease) -> None:
        managed.pin()
        lease = SupervisedLease(managed)
        try:
            lease.check_start()
            finished(self._work(lease))
        finally:
            self.ran |= not lease._too_late

    async def attempt(self, attempt: Attempt) -> None:
        await self.execute(attempt.lease)
