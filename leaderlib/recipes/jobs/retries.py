"""Whether an unfinished slot is tried again, and how soon. Pure: the time comes in as an argument."""

from __future__ import annotations

from leaderlib.checks import check_count
from leaderlib.durations import Duration, seconds
from leaderlib.recipes.jobs.history import Entry

DEFAULT_ATTEMPTS = 3
DEFAULT_DELAY = 10


class Retries:
    def __init__(self, attempts: int, delay: Duration) -> None:
        check_count(attempts, "attempts")
        self.attempts = attempts
        self._first_delay = seconds(delay, "retry_delay")

    def next_attempt(self, last: Entry) -> int | None:
        """Its number, or None if the slot is done or has used up its attempts."""
        attempt = last.run.attempt + (not last.shutdown)
        return attempt if last.run.outcome != "done" and attempt <= self.attempts else None

    def delay(self, last: Entry, time_to_next_slot: float) -> float:
        """The seconds to leave after `last`, counted from its end, as is `time_to_next_slot`."""
        run = last.run
        # One death is likely the machine's fault. A second is likely the job's, and would take down the whole fleet.
        first_death = run.outcome == "interrupted" and last.deaths <= 1
        if run.outcome == "running" or last.shutdown or first_death or not self.next_attempt(last):
            return 0.0
        doubled = self._first_delay * 2.0 ** min(run.attempt - 1, 100)
        # The attempts that are left share the time evenly, and the last one has a share in which to run.
        return max(min(doubled, time_to_next_slot / (self.attempts - run.attempt + 1)), 0.0)
