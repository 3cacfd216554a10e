"""`leaderlib doctor`."""

from __future__ import annotations

import json
from argparse import Namespace

from leaderlib import ConfigError, Unavailable
from leaderlib.cli.arguments import connect
from leaderlib.cli.exits import BAD_CONFIGURATION, UNAVAILABLE
from leaderlib.cli.tables import show
from leaderlib.operations import Finding, diagnose

_REACH = "check the URL's host and port, that the service is running and has a quorum, and any firewall between"


def main(options: Namespace) -> int:
    findings: list[Finding] = []
    status = 0
    try:
        with connect(options) as coordinator:
            findings.extend(diagnose(coordinator))
    except ConfigError as error:
        findings.append(Finding("configuration", str(error), "correct this, and run doctor again"))
        status = BAD_CONFIGURATION
    except Unavailable as error:
        findings.append(Finding("reach", str(error), _REACH))
        status = UNAVAILABLE
    verdicts = ["warning" if finding.cure else "ok" for finding in findings]
    if status:
        verdicts[-1] = "failed"
    if options.json:
        checks = [finding._asdict() | {"verdict": verdict} for finding, verdict in zip(findings, verdicts, strict=True)]
        print(json.dumps({"ok": not status, "checks": checks}, indent=2))
    else:
        rows = [(verdict, *finding) for finding, verdict in zip(findings, verdicts, strict=True)]
        show("", ["", *Finding._fields], rows)
    return status
