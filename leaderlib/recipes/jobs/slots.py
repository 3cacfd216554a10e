"""When a scheduled job is due. `Slots` is pure: the time comes in as an argument, and every slot is in UTC."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta, tzinfo
from datetime import timezone as fixed_zone

from leaderlib.durations import Duration, seconds
from leaderlib.recipes.jobs.cron import Cron

EARLY = timedelta(seconds=30)
"""How far the clocks of a fleet may differ without a slot being repeated or skipped."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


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
            self._cron = Cron(cron, self.zone)

    def after(self, moment: datetime) -> datetime:
        """The first slot that is later than `moment`."""
        if self._period:
            return self.current(moment) + self._period
        return self._cron.after(moment.astimezone(UTC))

    def current(self, moment: datetime) -> datetime:
        """The last slot that is not later than `moment`."""
        moment = moment.astimezone(UTC)
        return moment - (moment - _EPOCH) % self._period if self._period else self._cron.current(moment)

    def before(self, moment: datetime) -> datetime:
        """The last slot that is earlier than `moment`."""
        return self.current(moment.astimezone(UTC) - timedelta.resolution)

    def meant(self, moment: datetime) -> datetime:
        """The slot that a call at `moment` is for: the coming one, if the call is only a little early."""
        current, coming = self.current(moment), self.after(moment)
        return coming if coming - moment <= min(EARLY, (coming - current) / 2) else current

    def local(self, slot: datetime) -> datetime:
        """The same instant in the job's time zone."""
        local = slot.astimezone(self.zone)
        if local.astimezone(UTC) == slot.astimezone(UTC):
            return local
        # A tzinfo that ignores `fold` has one offset for both passes through a repeated hour.
        return local.replace(tzinfo=fixed_zone(local.replace(tzinfo=UTC) - slot))
