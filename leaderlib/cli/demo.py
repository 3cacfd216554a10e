"""`leaderlib demo`: three real processes, a crash, a freeze and a fence."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import queue
import signal
import sqlite3
import subprocess
import tempfile
import threading
from argparse import Namespace
from pathlib import Path
from typing import Any

from leaderlib import interpreter
from leaderlib.cli.arguments import connect
from leaderlib.cli.timeline import Timeline
from leaderlib.clock import now
from leaderlib.errors import Unavailable

SERVERS = ("amber", "birch", "cedar")
Message = dict[str, Any]


def main(options: Namespace) -> int:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="leaderlib-demo-", ignore_cleanup_errors=True))
        options.url = options.url or os.environ.get("LEADERLIB_URL") or f"sqlite:///{folder}/locks.db"
        if options.ttl is None and "ttl=" not in options.url.lower():
            options.ttl = 3
        name = f"demo/settlement-{os.urandom(4).hex()}"
        with connect(options) as coordinator, coordinator.lock(name):
            ttl = coordinator.granted_ttl or 0
        ledger = stack.enter_context(contextlib.closing(sqlite3.connect(Path(folder, "ledger.db"))))
        ledger.execute("CREATE TABLE settlements (server TEXT, token INTEGER)")
        timeline = stack.enter_context(Timeline(SERVERS))
        timeline.note(f"three servers contend for the settlement job on {options.url.partition(':')[0]}, TTL {ttl:g} s")
        fleet = stack.enter_context(contextlib.closing(Fleet(timeline, patience=4 * ttl + 30)))
        settings = {"url": options.url, "ttl": options.ttl, "namespace": options.namespace, "name": name}
        for server in SERVERS:
            fleet.start(server, settings | {"identity": server, "ledger": f"{folder}/ledger.db"})
        refused = _play(fleet, timeline)
        tokens = [token for (token,) in ledger.execute("SELECT token FROM settlements ORDER BY rowid")]
        alone = all(first.end <= second.start for first, second in itertools.pairwise(timeline.terms()))
        if alone and refused and tokens == sorted(tokens):
            timeline.note(f"OK: never two leaders at once, and the ledger's {len(tokens)} entries are in token order")
            return 0
        timeline.note("FAILED: " + ("a stale write was accepted" if alone else "two servers led at once"))
        return 1


def _play(fleet: Fleet, timeline: Timeline) -> bool:
    """Returns whether the zombie's write was refused."""
    first = fleet.expect("elected")
    timeline.note(f"{first['server']} leads with token {first['token']}")
    while len(fleet.ready) < len(SERVERS):
        fleet.watch(0.1)
    fleet.watch(1.5)

    timeline.note(f"kill -9 {first['server']}")
    killed_at = fleet.kill(first["server"])
    second = fleet.expect("elected")
    zombie, took = second["server"], (second["at"] - killed_at) * 1000
    timeline.note(f"{zombie} leads with token {second['token']}: failover took {took:.0f} ms")
    fleet.watch(1.5)

    timeline.note(f"{zombie} freezes just before a write; it is not dead, so the others wait out its lease")
    frozen_at = fleet.freeze(zombie)
    third = fleet.expect("elected")
    timeline.note(f"{third['server']} leads with token {third['token']}, after {third['at'] - frozen_at:.1f} s")
    fleet.expect("settled", server=third["server"])
    fleet.watch(1)

    fleet.thaw(zombie)
    valid = fleet.expect("thawed")["valid"]
    timeline.note(f"{zombie} thaws as a zombie (lease.valid is {valid}) and goes on with its write")
    outcome = fleet.expect("refused", "settled", server=zombie)
    if outcome["event"] == "refused":
        timeline.note(f"fence_sql refused it: {outcome['reason']}")
    fleet.watch(1)
    return outcome["event"] == "refused" and not valid


class Fleet:
    def __init__(self, timeline: Timeline, patience: float) -> None:
        self.ready: set[str] = set()
        self._timeline = timeline
        self._patience = patience
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def start(self, server: str, settings: Message) -> None:
        arguments, environment = interpreter.command(interpreter.required_for("the demo"), "leaderlib.cli.demo_worker")
        process = self._processes[server] = subprocess.Popen(
            arguments,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C is ours to handle
        )
        self._tell(server, json.dumps(settings))

        def listen() -> None:
            for line in process.stdout or ():
                self._messages.put(json.loads(line) | {"server": server})
            if process.wait() >= 0:
                self._messages.put({"event": "failed", "reason": f"{server} has ended unexpectedly"})

        threading.Thread(target=listen, daemon=True).start()

    def _tell(self, server: str, line: str) -> None:
        if pipe := self._processes[server].stdin:
            pipe.write(line.encode() + b"\n")
            pipe.flush()

    def kill(self, server: str) -> float:
        moment = now()
        self._processes[server].kill()
        self._timeline.mark(server, "dead", moment)
        return moment

    def freeze(self, server: str) -> float:
        self._tell(server, "freeze")
        self._timeline.mark(server, "frozen", moment := now())
        return moment

    def thaw(self, server: str) -> None:
        self._processes[server].send_signal(signal.SIGCONT)
        self._timeline.mark(server, "waiting", now())

    def expect(self, *events: str, server: str | None = None) -> Message:
        end = now() + self._patience
        while message := self._next(end):
            if message["event"] in events and server in {None, message["server"]}:
                return message
        raise Unavailable(f"no server was {events[0]} within {self._patience:g} s: try `leaderlib doctor`")

    def watch(self, seconds: float) -> None:
        end = now() + seconds
        while self._next(end):
            pass

    def _next(self, end: float) -> Message | None:
        if now() >= end:
            return None
        try:
            message = self._messages.get(timeout=max(end - now(), 0))
        except queue.Empty:
            return None
        if message["event"] == "failed":
            raise Unavailable(message["reason"])
        if message["event"] == "ready":
            self.ready.add(message["server"])
        elif "until" in message:
            self._timeline.led(message["server"], message["token"], message["at"], message["until"])
        return message

    def close(self) -> None:
        for process in self._processes.values():
            process.send_signal(signal.SIGCONT)
            if process.stdin:
                with contextlib.suppress(OSError):
                    process.stdin.close()
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
