"""The figures of a run, as the Markdown that docs/faults.md holds."""

import os
import platform
import re
from pathlib import Path

from tests.faults import checker
from tests.faults.history import select

COLUMNS = ["faults", "healings", "grants", "writes", "fenced off", "job runs", "violations"]
SECTION = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- /results -->)", re.DOTALL)


def render(histories, command, minutes):
    rows = [["service", *COLUMNS, "slowest recovery", "bound"], ["---", *["--:"] * (len(COLUMNS) + 2)]]
    totals = [0] * len(COLUMNS)
    for service, events in histories.items():
        counts = _counts(events)
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
        slowest = max((seconds for _, _, seconds in checker.recoveries(events)), default=0)
        rows.append([service, *(f"{count:,}" for count in counts), f"{slowest:.1f} s", f"{events[0].bound:g} s"])
    rows.append(["**all**", *(f"**{total:,}**" for total in totals), "", ""])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{table}\nFrom `{command}`, in {minutes:.0f} minutes on {_hardware()}.\n"


def publish(text, page):
    page.write_text(SECTION.sub(lambda _: text, page.read_text()))


def _counts(events):
    faults, healings, writes, fenced, runs = (
        len(select(events, kind)) for kind in ("fault", "healed", "written", "fenced", "ran")
    )
    grants = sum(map(len, checker.terms(events).values()))
    return [faults, healings, grants, writes, fenced, runs, len(checker.check(events))]


def _hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), Python {platform.python_version()}"
