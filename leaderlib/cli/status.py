"""`leaderlib status`."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

from leaderlib import Run
from leaderlib.cli.arguments import connect
from leaderlib.cli.exits import complain, printable
from leaderlib.cli.tables import show
from leaderlib.operations import PartitionsSnapshot, Snapshot, snapshot

Report = dict[str, list[dict[str, Any]]]


def main(options: Namespace) -> int:
    with connect(options) as coordinator:
        found = snapshot(coordinator, options.name)
    for problem in found.problems:
        complain(problem)
    report = _report(found)
    if options.json:
        print(json.dumps(report, indent=2))
    elif any(report.values()):
        _show(report)
    else:
        print("nothing is held" if options.name is None else f"nobody holds {printable(repr(options.name))}")
    return 0


def _report(found: Snapshot) -> Report:
    return {
        "holders": [{"name": name, **each._asdict()} for name, holders in found.holders.items() for each in holders],
        "jobs": [{"name": name, **_job(last)} for name, last in found.jobs.items()],
        "groups": [
            {"name": name, "members": [each._asdict() for each in members]} for name, members in found.groups.items()
        ],
        "partitions": [{"name": name, **_partitions(each)} for name, each in found.partitions.items()],
    }


def _job(last: Run | None) -> dict[str, Any]:
    if not last:
        return dict.fromkeys(Run._fields) | {"outcome": "unreadable"}
    return last._asdict() | {"slot": last.slot.isoformat(), "ended": last.ended and last.ended.isoformat()}


def _partitions(found: PartitionsSnapshot) -> dict[str, Any]:
    return {
        "controller": found.controller.identity if found.controller else None,
        "epoch": None if found.assignment is None else found.assignment.epoch,
        "members": [member.identity for member in found.members],
        "assignment": [{"number": number, **each._asdict()} for number, each in enumerate(found.assignment or ())],
    }


def _show(report: Report) -> None:
    def table(title: str, fields: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            cells = ([row[field] for field in fields.split()] for row in rows)
            show(title, fields.split(), ([", ".join(c) if isinstance(c, tuple) else c for c in row] for row in cells))

    table("Holders", "name identity token value", report["holders"])
    table("Scheduled jobs", "name slot outcome attempt runner", report["jobs"])
    for group in report["groups"]:
        table(f"Group {group['name']}", "identity token value", group["members"])
    for each in report["partitions"]:
        members = ", ".join(each["members"]) or "none"
        epoch = "assignment unreadable" if each["epoch"] is None else f"epoch {each['epoch']}"
        title = f"controller {each['controller'] or 'none'}, {epoch}, members {members}"
        print(printable(f"Partitions {each['name']}: {title}"))
        replicated = any(len(placement["replicas"]) > 1 for placement in each["assignment"])
        table("", "number leader" + " replicas in_sync" * replicated, each["assignment"])
