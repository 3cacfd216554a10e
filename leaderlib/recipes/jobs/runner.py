"""What a call and a server share: which runs are owed, when the next may start, and making them under the lock."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Generic, NamedTuple, TypeVar

from leaderlib.core.engine import Engine
from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import FOREVER, Driver, Flag, Stopped
from leaderlib.core.waiting import Options
from leaderlib.errors import LeaseLost
from leaderlib.events import log
from leaderlib.recipes.jobs import history
from leaderlib.recipes.jobs.attempt import Attempt, Body
from leaderlib.recipes.jobs.history import BadHistory, Entry, Run
from leaderlib.recipes.jobs.retries import Retries
from leaderlib.recipes.jobs.slots import Slots
from leaderlib.recipes.lock import key_of, under_lock
from leaderlib.recipes.singleton import SKIPPED, Skipped

R = TypeVar("R")

TOO_FAR_AHEAD = timedelta(minutes=5)


class Failure(Exception):
    """A job's failure that needs no traceback in the log."""


class Schedule(NamedTuple):
    """A job's options."""

    name: str
    slots: Slots
    retries: Retries


class Runner(Generic[R]):
    raises_failure: bool
    """Whether there is a caller for what the last run raises. Every other failure is logged."""

    def __init__(
        self, engine: Engine, driver: Driver, schedule: Schedule, body: Body[R], *, cancel: bool, stop: Flag
    ) -> None:
        """With `cancel`, a lost lease cancels the body. `stop` ends a wait with Stopped, and asks the body to stop."""
        self.engine = engine
        self.driver = driver
        self.now, self.wall_clock = engine.runtime.now, engine.runtime.host.wall_clock
        self.name, self.slots, self.retries = schedule
        self.key = key_of(self.name)
        self.stop = stop
        self.last: Entry | None = None
        """The history at the last look."""
        self.retry_at = 0.0
        """When this runner may try `last`'s slot again, on the monotonic clock."""
        self.retry_by = FOREVER
        """No delay lasts beyond this."""
        self.ran = False
        self._body = body
        self._cancel = cancel

    def due(self) -> list[datetime]:
        """The slots that this runner is for at this moment, oldest first."""
        raise NotImplementedError

    async def look(self, until: float | None = None) -> None:
        self.saw(await history.load(self.engine, self.driver, self.key, until=until, stop=self.stop))

    def saw(self, entry: Entry | None, *, age: float = 0) -> None:
        """A delay counts from `age` seconds before the first sight of the failure, so no two clocks are compared."""
        if entry and entry.run.slot > self.wall_clock() + TOO_FAR_AHEAD:
            raise BadHistory(
                f"the job {self.name!r} last ran for {entry.run.slot.isoformat()}, which is in the future, on "
                f"{entry.run.runner!r}: correct that server's clock or this one's; if it was that one, call "
                f"job.reset() or run `leaderlib reset`"
            )
        if entry and not (self.last and history.dump(entry) == history.dump(self.last)):
            left = (self.slots.after(entry.run.slot) - self.wall_clock()).total_seconds()
            self.retry_at = self.now() - age + self.retries.delay(entry, left + age)
        self.last = entry

    def owed(self, due: list[datetime]) -> list[tuple[datetime, int]]:
        """The slot and attempt of each run that is owed, an unfinished one first."""
        last = self.last
        again = [(last.run.slot, attempt)] if last and (attempt := self.retries.next_attempt(last)) else []
        return again + [(slot, 1) for slot in due if not last or slot > last.run.slot]

    def delay(self, due: list[datetime]) -> float:
        """The seconds until what is owed may start. A new slot waits for nothing."""
        if not self.last or any(slot > self.last.run.slot for slot in due):
            return 0.0
        return max(min(self.retry_at, self.retry_by) - self.now(), 0.0)

    def is_settled(self, due: list[datetime]) -> bool:
        """Even a last attempt is waited for: its runner may die, or shut down and give it back."""
        return not self.owed(due) and not (self.last and self.last.run.outcome == "running")

    async def sleep_until(self, moment: datetime) -> None:
        """In short naps, because the wall clock may be stepped. It ends too if that clock stops or goes back."""
        longest = (moment - self.wall_clock()).total_seconds() + 1
        end = self.now() + longest
        while 0 < (left := (moment - self.wall_clock()).total_seconds()) <= longest and self.now() < end:
            await self.sleep(min(left, 1))

    async def sleep(self, seconds: float) -> None:
        if await self.driver.sleep(seconds, self.stop, self.engine.service.closing):
            self.engine.service.check_open()
            raise Stopped

    async def run_under_lock(self, options: Options) -> R | Skipped:
        """Wait for the lock and run what is owed. Waiting while a peer runs is what makes a takeover immediate.

        The lock is never held through a delay, where it would keep out a call that need not wait.
        """
        return await under_lock(
            self.engine, self.driver, self.name, options, self._run_owed, stop=self.stop, cancel=self._cancel
        )

    async def _run_owed(self, lease: ManagedLease) -> R | Skipped:
        await self.look()
        if self.last and self.last.run.outcome == "running":
            await self._record_death(lease, self.last.abandoned())
        due = self.due()
        result: R | Skipped = SKIPPED
        while (owed := self.owed(due)) and not self.delay(due):
            if lease.status.asked_to_stop:
                raise Stopped
            attempt = Attempt(self.engine, self.driver, lease, self._begin(lease, *owed[0]))
            self.ran = True
            try:
                result = await attempt.run(self._body)
            except BaseException as error:
                # An old slot that keeps failing must not cost the new one its run.
                for_caller = self.raises_failure and (len(owed) == 1 or lease.is_set)
                if error is not attempt.error or for_caller or not self._absorb(attempt, error):
                    raise
                lease.check()
            self._saw_own(attempt.entry)
            if len(owed) == 1:  # after a failure, a peer gets the next attempt
                break
        return result

    def _begin(self, lease: ManagedLease, slot: datetime, attempt: int) -> Entry:
        last, deaths = self.last, 0
        if last and slot <= last.run.slot:
            deaths = last.deaths
        elif last:
            self._log_left_out(last.run, slot)
        return Entry(
            Run(self.slots.local(slot), attempt, self.engine.identity, lease.claim.token, "running"), deaths=deaths
        )

    def _saw_own(self, entry: Entry) -> None:
        self.saw(history.parse(history.dump(entry), self.name))
        # A peer's delay ends a little sooner, in case the fault lies with this server.
        self.retry_at += min(max(self.retry_at - self.now(), 0) / 10, 1)

    async def _record_death(self, lease: ManagedLease, entry: Entry) -> None:
        await history.store(self.engine, self.driver, lease, history.dump(entry))
        self.saw(entry)
        if not entry.shutdown:
            report = log.warning if self.retries.next_attempt(entry) else log.error
            text = "the job %r was interrupted in %s: %r died or lost its lease"
            report(text, self.name, self._describe(entry), entry.run.runner)

    def _absorb(self, attempt: Attempt, error: BaseException) -> bool:
        """Log what the job raised, unless it must go on up."""
        from leaderlib.recipes.jobs.endings import is_failure

        entry = attempt.entry
        if not is_failure(error) or (isinstance(error, LeaseLost) and attempt.lease.status.loss):
            return False
        if entry.run.outcome != "done":
            cause = f"it exited with {error.code!r}" if isinstance(error, SystemExit) else str(error) or repr(error)
            trace = None if isinstance(error, Failure) else error
            if entry.shutdown:
                log.warning(
                    "the job %r was shut down in %s: %s", self.name, self._describe(entry), cause, exc_info=trace
                )
            else:
                log.error("the job %r failed in %s: %s", self.name, self._describe(entry), cause, exc_info=trace)
        return True

    def _describe(self, entry: Entry) -> str:
        text = f"attempt {entry.run.attempt} of {self.retries.attempts} for {entry.run.slot}"
        if entry.shutdown:
            return f"{text}, which does not count"
        return text if self.retries.next_attempt(entry) else f"{text}, and gave up on that slot"

    def _log_left_out(self, last: Run, slot: datetime) -> None:
        first, final = self.slots.after(last.slot), self.slots.before(slot)
        if first <= final:
            outlasted = last.ended and last.ended > first
            cause = f"its run for {last.slot} lasted until {last.ended}" if outlasted else "nobody ran it in time"
            start, end = self.slots.local(first), self.slots.local(final)
            which = f"slot {start}" if first == final else f"slots from {start} to {end}"
            log.warning("the job %r missed the %s: %s", self.name, which, cause)
