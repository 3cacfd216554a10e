"""The figures of runs, and the Markdown that docs/faults.md makes of them."""

import json
import os
import platform
import re
from collections import Counter, defaultdict
from pathlib import Path

from tests.faults import checker
from tests.faults.history import select

COLUMNS = ["faults", "under a lease", "healings", "grants", "writes", "fenced off", "job runs", "violations"]
SECTION = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- /results -->)", re.DOTALL)


def summary(events, seed):
    """All that the tables need of one run."""
    [setup] = select(events, "setup")
    faults, healings, writes, fenced, runs = (
        len(select(events, kind)) for kind in ("fault", "healed", "written", "fenced", "ran")
    )
    terms = checker.terms(events)
    grants = sum(map(len, terms.values()))
    under_a_lease = sum(bool(checker.standing(terms, fault.at)) for fault in select(events, "fault"))
    counts = [faults, under_a_lease, healings, grants, writes, fenced, runs, len(checker.check(events))]
    return {
        "service": setup.service,
        "seed": seed,
        **dict(zip(COLUMNS, counts, strict=True)),
        "slowest": round(max((seconds for _, _, seconds in checker.recoveries(events)), default=0), 1),
        "bound": setup.bound,
        "kinds": dict(sorted(Counter(fault.fault for fault in select(events, "fault")).items())),
        "machine": _machine(),
    }


class Results:
    """The summaries of the published runs, one a line. A run replaces any other of its service and seed."""

    def __init__(self, path):
        self._path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self.runs = {(run["service"], run["seed"]): run for run in map(json.loads, lines)}

    def publish(self, run, page):
        self.runs[run["service"], run["seed"]] = run
        self._path.write_text("".join(f"{json.dumps(run)}\n" for _, run in sorted(self.runs.items())))
        page.write_text(SECTION.sub(lambda _: render(self.runs.values()), page.read_text()))


def render(runs):
    seeds = ", ".join(map(str, sorted({run["seed"] for run in runs})))
    machines = " and ".join(sorted({run["machine"] for run in runs}))
    which = "seeds" if "," in seeds else "seed"
    return f"{_by_service(runs)}\nFrom `scripts/faults` with the {which} {seeds}, on {machines}.\n\n{_by_kind(runs)}"


def _by_service(runs):
    rows = [["service", "seeds", *COLUMNS, "slowest recovery", "bound"], ["---", *["--:"] * (len(COLUMNS) + 3)]]
    for service in sorted({run["service"] for run in runs}):
        own = [run for run in runs if run["service"] == service]
        counts = [f"{sum(run[column] for run in own):,}" for column in COLUMNS]
        slowest, bound = (max(run[figure] for run in own) for figure in ("slowest", "bound"))
        rows.append([service, str(len(own)), *counts, f"{slowest:.1f} s", f"{bound:g} s"])
    rows.append(["**all**", "", *(f"**{sum(run[column] for run in runs):,}**" for column in COLUMNS), "", ""])
    return _table(rows)


def _by_kind(runs):
    counts, services = Counter(), defaultdict(set)
    for run in runs:
        counts.update(run["kinds"])
        for kind in run["kinds"]:
            services[kind].add(run["service"])
    rows = [[kind, f"{count:,}", str(len(services[kind]))] for kind, count in sorted(counts.items())]
    return _table([["fault", "injected", "services"], ["---", "--:", "--:"], *rows])


def _table(rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), Python {platform.python_version()}"
