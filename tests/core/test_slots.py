"""Which slots a job runs for, in any time zone and across daylight saving."""

import itertools
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

import pytest
import pytz
import time_machine

import leaderlib

HOUR = timedelta(hours=1)


class HandWrittenNewYork(tzinfo):
    """For 2027 only, and with no notion of `fold`, as tzinfo classes were once written."""

    def utcoffset(self, moment):
        return -5 * HOUR + self.dst(moment)

    def dst(self, moment):
        return HOUR * ((3, 14, 2) <= (moment.month, moment.day, moment.hour) < (11, 7, 1))

    def tzname(self, moment):
        return "New York"


ZONES = {
    "name": "America/New_York",
    "zoneinfo": ZoneInfo("America/New_York"),
    "pytz": pytz.timezone("America/New_York"),
}


@pytest.fixture
def slots_run(fake):
    """Calls a job every ten minutes for some hours, and gives the slots that began in that time, in UTC."""

    def run(cron, zone, start, hours):
        start, slots = datetime.fromisoformat(f"{start}Z"), []
        job = fake.connect().scheduled("job", cron=cron, timezone=zone)(lambda: leaderlib.current_run().slot)
        for step in range(6 * hours):
            with time_machine.travel(start + step * HOUR / 6 + timedelta(seconds=1)):
                slots.append(job())
        return [f"{slot.astimezone(UTC):%d %H:%M}" for slot in slots if slot and slot >= start]

    return run


@pytest.mark.parametrize("zone", ZONES)
def test_a_daily_job_runs_once_a_day_with_any_tzinfo(slots_run, zone):
    assert slots_run("0 8 * * *", ZONES[zone], "2030-11-02T00:00", 72) == ["02 12:00", "03 13:00", "04 13:00"]


@pytest.mark.parametrize("zone", [*ZONES.values(), HandWrittenNewYork()], ids=[*ZONES, "no fold"])
@pytest.mark.parametrize("seconds", ["", "0"], ids=["five fields", "six fields"])
@pytest.mark.parametrize(
    ("cron", "day", "slots"),
    [
        ("30 1 * * *", "2027-11-07", ["07 05:30"]),
        ("30 2 * * *", "2027-03-14", ["14 07:00"]),
        ("*/30 1 * * *", "2027-11-07", ["07 05:00", "07 05:30", "07 06:00", "07 06:30"]),
        ("0 * * * *", "2027-03-14", ["14 04:00", "14 05:00", "14 06:00", "14 07:00", "14 08:00"]),
    ],
)
def test_a_time_of_day_comes_once_and_a_wildcard_follows_the_clock(slots_run, zone, seconds, cron, day, slots):
    assert slots_run(f"{seconds} {cron}", zone, f"{day}T04:00", 5) == slots


@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("Australia/Lord_Howe", "2024-04-06T15:00Z"),  # by half an hour
        ("Australia/Lord_Howe", "2024-10-05T15:30Z"),
        ("America/Havana", "2024-03-10T05:00Z"),  # at midnight
        ("America/Havana", "2024-11-03T05:00Z"),
        ("Antarctica/Troll", "2024-10-27T01:00Z"),  # by two hours
        ("Pacific/Apia", "2011-12-30T10:00Z"),  # by a day
    ],
)
@pytest.mark.parametrize("kind", [ZoneInfo, pytz.timezone])
def test_slots_are_those_that_someone_watching_the_clock_would_find(kind, zone, change):
    from leaderlib.recipes.jobs.slots import Slots

    step = HOUR / 4
    instants = [datetime.fromisoformat(change) + number * step for number in range(-120, 120)]
    readings = [instant.astimezone(ZoneInfo(zone)).replace(tzinfo=None) for instant in instants]
    expected = {"0 * * * *": [at for at, reading in zip(instants, readings, strict=True) if not reading.minute]}
    latest = list(itertools.accumulate(readings, max))
    for hour, minute in (0, 0), (1, 45), (2, 15):
        days = [(reading - timedelta(hours=hour, minutes=minute)).date() for reading in latest]
        expected[f"0 {minute} {hour} * * *"] = [instants[n] for n in range(1, len(days)) if days[n] > days[n - 1]]
    for cron, found in expected.items():
        slots = Slots(cron, None, kind(zone))
        for current, coming in itertools.pairwise(found):
            for moment in (instant for instant in instants[110:130] if current <= instant < coming):
                assert (slots.current(moment), slots.after(moment)) == (current, coming), (cron, moment)
