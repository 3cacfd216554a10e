"""When a scheduled job is due. Pure: the time comes in as an argument, and every slot is a datetime in UTC."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo

from leaderlib.durations import Duration, seconds

EARLY = timedelta(seconds=30)
"""How far the clocks of a fleet may differ without a slot being repeated or skipped."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def _zone(name: str | tzinfo) -> tzinfo:
    from difflib import get_close_matches
    from zoneinfo import ZoneInfo, available_timezones

    if isinstance(name, tzinfo):
        return name
    if not isinstance(name, str):
        raise TypeError(f"timezone must be a name such as 'Asia/Seoul', not {type(name).__name__}")
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        zones = {zone.lower(): zone for zone in available_timezones()}
    typed = "_".join(name.lower().split())
    if typed in zones:
        return ZoneInfo(zones[typed])
    hint = "".join(f"; did you mean {zones[near]!r}?" for near in get_close_matches(typed, zones, n=1, cutoff=0.8))
    raise ValueError(f"unknown timezone {name!r}: use a name such as 'Asia/Seoul'{hint}")


class Slots:
    """By cron expression in a time zone, or at every multiple of a period since 1970, which all servers share."""

    def __init__(self, cron: str | None, every: Duration | None, timezone: str | tzinfo) -> None:
        if (cron is None) == (every is None):
            raise ValueError("give either cron, such as '0 0 * * *', or every, such as 60")
        self.zone = _zone(timezone)
        self._period = None if every is None else timedelta(seconds=seconds(every, "every", least=0.01, most=1e9))
        if cron is not None:
            from cronsim import CronSimError

            if not isinstance(cron, str):
                raise TypeError(f"cron must be a str, not {type(cron).__name__}")
            self._cron = _NICKNAMES.get(cron.strip().lower(), cron.strip())
            try:
                self.after(datetime.now(UTC))
            except (CronSimError, StopIteration) as error:
                raise ValueError(
                    f"bad cron expression {cron!r} ({str(error) or 'it never fires'}): "
                    f"write minute hour day month weekday, as in '0 0 * * *'"
                ) from None

    def after(self, moment: datetime) -> datetime:
        """The first slot that is later than `moment`."""
        if self._period:
            return self.current(moment) + self._period
        return next(slot for slot in self._walk(moment, reverse=False) if slot > moment)

    def current(self, moment: datetime) -> datetime:
        """The last slot that is not later than `moment`."""
        if self._period:
            return moment - (moment - _EPOCH) % self._period
        slot = next(slot for slot in self._walk(moment, reverse=True) if slot <= moment)
        # Walking back leaves out the moment's own second, and can miss a slot in a repeated hour.
        while (following := self.after(slot)) <= moment:
            slot = following
        return slot

    def meant(self, moment: datetime) -> datetime:
        """The slot that a call at `moment` is for: the coming one, if the call is only a little early."""
        current, coming = self.current(moment), self.after(moment)
        return coming if coming - moment <= min(EARLY, (coming - current) / 2) else current

    def _walk(self, moment: datetime, *, reverse: bool) -> Iterator[datetime]:
        from cronsim import CronSim

        return (slot.astimezone(UTC) for slot in CronSim(self._cron, moment.astimezone(self.zone), reverse=reverse))
