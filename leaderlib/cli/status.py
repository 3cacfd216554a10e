"""`leaderlib status`."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

from leaderlib.cli.arguments import connect
from leaderlib.cli.exits import complain, printable
from leaderlib.cli.tables import show
from leaderlib.core.engine import Engine
from leaderlib.core.runtime import run
from leaderlib.recipes.jobs import history
from leaderlib.recipes.partitions import assignment
from leaderlib.records import alive, encode, holder_of, name_of

Report = dict[str, list[dict[str, Any]]]


def main(options: Namespace) -> int:
    with connect(options) as coordinator:
        report = _gather(coordinator._engine(), options.name)
    if options.json:
        print(json.dumps(report, indent=2))
    elif any(report.values()):
        _show(report)
    else:
        print("nothing is held" if options.name is None else f"nobody holds {printable(repr(options.name))}")
    return 0


def _gather(engine: Engine, only: str | None) -> Report:
    service = engine.service

    def keys(kind: str) -> list[str]:
        if only is not None:
            return [f"{kind}/{encode(only)}"]
        return sorted(run(engine.service.ask(engine.runtime.blocking, service.keys, kind)))

    def holders(key: str) -> list[dict[str, Any]]:
        found = sorted(
            alive(run(engine.service.ask(engine.runtime.blocking, service.read, key))), key=lambda record: record.token
        )
        return [holder_of(record)._asdict() for record in found]

    report: Report = {"holders": [], "jobs": [], "groups": [], "partitions": []}
    for key in keys("lock"):
        report["holders"] += [{"name": name_of(key), **holder} for holder in holders(key)]
        try:
            if last := run(history.last_run(engine, engine.runtime.blocking, key)):
                report["jobs"].append({"name": name_of(key), **history.to_json(last)})
        except history.BadHistory as error:  # one job must not hide the others
            complain(str(error))
            report["jobs"].append({"name": name_of(key), **dict.fromkeys(history.Run._fields), "outcome": "unreadable"})
    for key in keys("members"):
        if members := holders(key):
            report["groups"].append({"name": name_of(key), "members": members})
    for key in keys("controller"):
        if stored := assignment.parse(run(engine.service.ask(engine.runtime.blocking, service.load, key))):
            report["partitions"].append(
                {
                    "name": name_of(key),
                    "controller": next((holder["identity"] for holder in holders(key)), None),
                    "epoch": stored.epoch,
                    "members": [member["identity"] for member in holders(f"roster/{encode(name_of(key))}")],
                    "assignment": [{"number": number, **each._asdict()} for number, each in enumerate(stored)],
                }
            )
    return report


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
        title = f"controller {each['controller'] or 'none'}, epoch {each['epoch']}, members {members}"
        print(printable(f"Partitions {each['name']}: {title}"))
        replicated = any(len(placement["replicas"]) > 1 for placement in each["assignment"])
        table("", "number leader" + " replicas in_sync" * replicated, each["assignment"])
