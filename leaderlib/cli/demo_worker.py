"""One of the demo's three servers. It reports on standard output, and ends with its standard input."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sqlite3
import sys
import threading

import leaderlib
from leaderlib.clock import now
from leaderlib.fencing import fence_sql


def say(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, "at": now(), **fields}), flush=True)


def _serve() -> None:
    settings = json.loads(sys.stdin.readline())
    ledger = sqlite3.connect(settings.pop("ledger"), timeout=30)
    name = settings.pop("name")
    freeze = threading.Event()

    def listen() -> None:
        for _ in sys.stdin:
            freeze.set()
        elector.stop()

    def settle(lease: leaderlib.Lease) -> None:
        say("elected", token=lease.token, until=now() + lease.remaining)
        while not lease.should_stop:
            say("valid", token=lease.token, until=now() + lease.remaining)
            if freeze.is_set():  # at the worst moment: after the check, and before the write
                freeze.clear()
                os.kill(os.getpid(), signal.SIGSTOP)
                say("thawed", valid=lease.valid)
            try:
                with ledger:
                    fence_sql(ledger, "ledger", lease.token)
                    ledger.execute("INSERT INTO settlements VALUES (?, ?)", [settings["identity"], lease.token])
                say("settled", token=lease.token)
            except leaderlib.StaleToken as error:
                say("refused", token=lease.token, reason=str(error))
            lease.wait_for_stop(0.1)

    with contextlib.closing(ledger), leaderlib.connect(**settings, fast_failover=True) as coordinator:
        elector = coordinator.elector(name)
        elector.leader()
        threading.Thread(target=listen, daemon=True).start()
        say("ready")
        elector.run(settle)


def main() -> None:
    try:
        _serve()
    except leaderlib.LeaderlibError as error:
        say("failed", reason=str(error))
