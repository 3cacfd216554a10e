"""Cron expressions in a time zone, with Debian's rules for daylight saving, for five fields and six alike.

cronsim only matches readings of a clock here. Its own handling of zones leaves out six fields, and attaches a tzinfo
to a reading, which pytz gets wrong. Converting an instant to a reading is the one thing that every tzinfo gets right.
"""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_LONGEST_REPEAT = timedelta(hours=3)
_DAY = timedelta(days=1)


class Cron:
    """An *instant* is a datetime in UTC. A *reading* is a naive one: what the zone's clocks show."""

    def __init__(self, expression: str, zone: tzinfo) -> None:
        from cronsim import CronSimError

        if not isinstance(expression, str):
            raise TypeError(f"cron must be a str, not {type(expression).__name__}")
        self._expression = _NICKNAMES.get(expression.strip().lower(), expression.strip())
        self._zone = zone
        # With a fixed hour and minute it names times of day, and each comes once a day. Otherwise it follows the clock.
        self._once_a_day = not any(field.startswith("*") for field in self._expression.split()[-5:-3])
        try:
            self.after(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            raise ValueError(
                f"bad cron expression {expression!r} ({str(error) or 'it never fires'}): "
                f"write minute hour day month weekday, as in '0 0 * * *'"
            ) from None

    def after(self, moment: datetime) -> datetime:
        """The first slot that is later than `moment`."""
        # Clocks that are about to go back will show again what they have already shown.
        offsets = {self._offset(moment), self._offset(moment + _LONGEST_REPEAT)}
        return min([next(slot for slot in self._walk(moment + each) if slot > moment) for each in offsets])

    def current(self, moment: datetime) -> datetime:
        """The last slot that is not later than `moment`."""
        offsets = {self._offset(moment), self._offset(moment - _LONGEST_REPEAT)}
        starts = [moment.replace(microsecond=0) + each + timedelta(seconds=1) for each in offsets]
        return max([next(slot for slot in self._walk(start, reverse=True) if slot <= moment) for start in starts])

    def _walk(self, start: datetime, *, reverse: bool = False) -> Iterator[datetime]:
        """The slots of each matching reading beyond that of `start`."""
        from cronsim import CronSim

        for reading in CronSim(self._expression, start.replace(tzinfo=None), reverse=reverse):
            yield from sorted(self._slots(reading), reverse=reverse)

    def _slots(self, reading: datetime) -> set[datetime]:
        instants = self._instants(reading)
        if not self._once_a_day:
            return instants
        while not instants:  # the clocks skip it, so it comes as they go forward
            reading = reading.replace(second=0) + timedelta(minutes=1)
            instants = self._instants(reading)
        return {min(instants)}

    def _instants(self, reading: datetime) -> set[datetime]:
        """When the clocks show it: never in a skipped hour, and twice in a repeated one."""
        as_utc = reading.replace(tzinfo=UTC)
        offsets = {self._offset(as_utc - _DAY), self._offset(as_utc + _DAY)}
        return {as_utc - each for each in offsets if self._offset(as_utc - each) == each}

    def _offset(self, instant: datetime) -> timedelta:
        return instant.astimezone(self._zone).replace(tzinfo=UTC) - instant
