"""`leaderlib doctor`: tries everything that the library will ask of the service, on a key of its own."""

from __future__ import annotations

import json
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from leaderlib import records
from leaderlib.cli.arguments import connect
from leaderlib.cli.exits import BAD_CONFIGURATION, UNAVAILABLE, complain
from leaderlib.cli.tables import show
from leaderlib.clock import now
from leaderlib.contract import Finding, NotYet, SessionGone
from leaderlib.core.engine import Engine
from leaderlib.core.runtime import run
from leaderlib.errors import ConfigError, Unavailable

T = TypeVar("T")

KEY = "doctor/probe"
_PATIENCE = 60
_REACH = "check the URL's host and port, that the service is running and has a quorum, and any firewall between"


def main(options: Namespace) -> int:
    findings: list[Finding] = []
    status = 0
    try:
        with connect(options) as coordinator:
            findings.extend(_examine(coordinator._engine()))
    except ConfigError as error:
        findings.append(Finding("configuration", str(error), "correct this, and run doctor again"))
        status = BAD_CONFIGURATION
    except (Unavailable, SessionGone) as error:
        findings.append(Finding("reach", str(error) or "the service ended a new session", _REACH))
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


def _examine(engine: Engine) -> Iterator[Finding]:
    service = engine.service

    def ask(request: Callable[..., T], *arguments: object) -> T:
        return run(engine.service.ask(engine.runtime.blocking, request, *arguments))

    ask(service.read, KEY)
    started = now()
    ask(service.read, KEY)
    yield Finding("reach", f"a read takes {(now() - started) * 1000:.1f} ms")
    yield from ask(service.diagnose)

    session = ask(engine.sessions.open)
    granted = session.ttl
    cure = "" if 0.95 < granted / service.ttl < 1.05 else f"ask for ttl={granted:g}, or change the service's limits"
    yield Finding("TTL", f"asked for {service.ttl:g} s, granted {granted:g} s", cure)

    claim = session.new_claim(KEY, engine.body)
    woken = threading.Event()
    service.watch(KEY, woken.set)
    try:
        watching = woken.wait(engine.service.connect_timeout)
        woken.clear()
        _patiently(partial(ask, session.send, claim, None))
        if not claim.token:
            yield Finding("claim", "another doctor is at work", "run doctor again")
            return
        ask(service.renew, session.id, [claim])
        ask(service.survey, {})
        ask(service.store, claim, records.dump())
        ask(service.load, KEY)
        ask(service.keys, "doctor")
        ask(service.release, claim)
        yield Finding("rights", f"may claim, renew, store, list and release (token {claim.token})")
        if watching and woken.wait(engine.service.connect_timeout):
            yield Finding("notifications", "a change wakes its watchers")
        else:
            cure = "grant the right to watch or subscribe, and check any proxy between; until then handovers are slow"
            yield Finding("notifications", "a change woke no watcher", cure)
    except NotYet as delay:
        yield Finding("claim", f"not tried, since {delay}", "take a lock, which waits that out, and run doctor again")
    finally:
        service.unwatch(KEY)


def _patiently(claim: Callable[[], object]) -> None:
    """A store's recovery ends only while some process is there to witness it, so leaving at once might not help."""
    started, told = now(), False
    while True:
        try:
            claim()
        except NotYet as delay:
            if now() + delay.seconds > started + _PATIENCE:
                raise
            if not told:
                told = True
                complain(f"waiting, since {delay}")
            time.sleep(min(delay.seconds, 0.5))
        else:
            return
