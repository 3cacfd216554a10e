"""Finds cycles of waiters, across processes, threads and tasks. One check serves all the waiters of a coordinator.

A waiter can be on a cycle only if somebody waits for a name that it holds. So a process first publishes one *summary*
of the names that its waiters want. A waiter is *described*, with what it holds, only once a summary wants one of those.
Then the chain is followed: the name, its holder, what that holder waits for. What a waiter holds cannot change while
it waits, so a chain that leads back, twice, through the same records is a deadlock. The last to have joined gives way.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any
from zlib import crc32

from leaderlib import records
from leaderlib.core.lease import ManagedLease
from leaderlib.core.runtime import Runtime, Stopped, Wakeup, run
from leaderlib.core.service import Service
from leaderlib.core.session import OwnClaim, Sessions
from leaderlib.core.watches import Watches
from leaderlib.errors import Deadlock, LeaderlibError

KEY = "waits/all"
FIRST_CHECK = 0.2
"""A shorter wait costs the service nothing."""
MOST_HELD = 3_000
MOST_WANTED = 10_000
"""As many of each as fit in a record."""

Description = dict[str, Any]


class Wait:
    """A waiter that holds other names. It belongs to `Deadlocks`, which sets `error` and wakes it."""

    since = 0.0
    joined: list[int] | None = None
    """Orders all waits: the token of the first summary that covered it, and its rank there."""
    claim: OwnClaim | None = None
    error: Deadlock | None = None

    def __init__(self, wants: str, held: list[ManagedLease], wakeup: Wakeup) -> None:
        self.wants = wants
        self.held = held[:MOST_HELD]
        self.wakeup = wakeup


class Deadlocks:
    """Any thread may add and remove. One check at a time runs on a request thread, and it owns the summary."""

    def __init__(self, runtime: Runtime, service: Service, sessions: Sessions, watches: Watches, identity: str) -> None:
        self._runtime = runtime
        self._service = service
        self._sessions = sessions
        self._watches = watches
        self._identity = identity
        self._waits: dict[Wait, None] = {}
        self._summary: OwnClaim | None = None
        self._changed = runtime.blocking.wakeup()
        self._look_at = 0.0
        self._ticking = self._watching = False

    def add(self, wait: Wait) -> None:
        with self._runtime.mutex:
            wait.since = self._runtime.now()
            self._waits[wait] = None
            if not self._ticking:
                self._tick_later()

    def remove(self, wait: Wait) -> None:
        with self._runtime.mutex:
            self._waits.pop(wait, None)
            self._sessions.abandon(wait.claim)

    def _tick_later(self) -> None:
        with self._runtime.mutex:
            if ticking := bool(self._waits or self._watching) and not self._service.closing.is_set:
                self._runtime.timers.call_at(self._runtime.now() + FIRST_CHECK / 2, self._tick)
            self._ticking = ticking

    def _tick(self) -> None:
        now = self._runtime.now()
        waits = [wait for wait in list(self._waits) if now >= wait.since + FIRST_CHECK]
        if waits and (not waits[-1].joined or now >= self._look_at or run(self._changed.wait(0))):
            self._runtime.requests.submit(functools.partial(self._check, waits))
            return
        if not waits:
            self._watches.remove(KEY, self._changed)
            self._sessions.abandon(self._summary)
            self._summary, self._watching = None, False
        self._tick_later()

    def _check(self, waits: list[Wait]) -> None:
        try:
            self._look_at = self._runtime.now() + self._watches.reread_interval()
            if not self._watching:
                self._watching = True
                self._watches.add(KEY, self._changed)
            self._summarise(waits)
            if described := self._describe(waits):
                self._break_cycles(described)
        except (LeaderlibError, Stopped):  # the waiters report an outage themselves
            self._look_at = 0.0
        finally:
            self._tick_later()

    def _summarise(self, waits: list[Wait]) -> None:
        if not waits[-1].joined or not self._sessions.stands(self._summary):
            wanted = list({_digest(wait.wants): None for wait in waits})[-MOST_WANTED:]
            old, self._summary = self._summary, self._publish(wanted=wanted)
            self._sessions.abandon(old)
            for rank, wait in enumerate(waits):
                wait.joined = wait.joined or [self._summary.token, rank]

    def _describe(self, waits: list[Wait]) -> dict[str, Wait]:
        """Returns the waits that are described, by the ids of their records."""
        found = self._read()
        wanted = {digest for each in found for digest in each.get("wanted", ())}
        wanted.update(_digest(each["wants"]) for each in found if "wants" in each)
        for wait in waits:
            needed = wait in self._waits and any(_digest(lease.key) in wanted for lease in wait.held)
            if needed and not self._sessions.stands(wait.claim):
                self._sessions.abandon(wait.claim)
                holds = [lease.claim.id for lease in wait.held]
                wait.claim = self._publish(wants=wait.wants, holds=holds, joined=wait.joined)
                if wait not in self._waits:
                    self._sessions.abandon(wait.claim)
        return {wait.claim.id: wait for wait in waits if wait.claim and wait in self._waits}

    def _break_cycles(self, own: dict[str, Wait]) -> None:
        if cycles := [cycle for cycle in self._cycles(own) if cycle[0]["id"] in own]:
            # Time for a wait that has just ended to be withdrawn.
            self._runtime.sleep(0.05 + 2 * self._service.round_trip)
            for cycle in self._cycles(own):
                if cycle in cycles:
                    victim = own[cycle[0]["id"]]
                    victim.error = _deadlock(cycle)
                    victim.wakeup.wake()

    def _cycles(self, own: dict[str, Wait]) -> list[list[Description]]:
        found = self._read()
        by_claim = {claim: each for each in found for claim in each.get("holds", ())}

        @functools.cache
        def wait_of_holder(key: str) -> Description | None:
            holders = run(self._service.ask(self._runtime.blocking, self._service.read, key))
            return by_claim.get(holders[0].id) if holders else None

        return find_cycles([each for each in found if each["id"] in own], wait_of_holder)

    def _read(self) -> list[Description]:
        found = run(self._service.ask(self._runtime.blocking, self._service.read, KEY))
        current = [record for record in found if not self._sessions.orphan(record.id)]
        return [_parse(record.data) | {"id": record.id, "token": record.token} for record in current]

    def _publish(self, **fields: object) -> OwnClaim:
        body = records.dump(identity=self._identity, **fields)
        return run(self._sessions.share(self._runtime.blocking, KEY, body, stop=self._service.closing))


def find_cycles(starts: list[Description], follow: Callable[[str], Description | None]) -> list[list[Description]]:
    """Each begins with its victim. No wait is visited twice."""
    cycles, seen = [], set()
    for start in starts:
        chain: list[Description] = []
        wait: Description | None = start
        while wait and wait["id"] not in seen:
            seen.add(wait["id"])
            chain.append(wait)
            wait = follow(wait["wants"])
        if wait in chain:
            cycle = chain[chain.index(wait) :]
            order = "joined" if all("joined" in each for each in cycle) else "token"  # 0.1.0 goes by the tokens
            victim = cycle.index(max(cycle, key=lambda each: (each[order], each["id"])))
            cycles.append(cycle[victim:] + cycle[:victim])
    return cycles


def _parse(data: str) -> Description:
    """A wait or a summary. What is neither, as in a later format, has no fields, and so is on no cycle."""
    wait = records.parse(data, identity=str, wants=records.KEY, holds=[str], joined=([int], None))
    return wait or records.parse(data, wanted=[str])


def _digest(key: str) -> str:
    return f"{crc32(key.encode()):x}"


def _deadlock(cycle: list[Description]) -> Deadlock:
    names = [records.name_of(wait["wants"]) for wait in cycle]
    steps = ", which waits for ".join(
        f"{records.name_of(wait['wants'])!r}, held by {holder['identity']!r}"
        for wait, holder in itertools.pairwise(cycle)
    )
    return Deadlock(
        f"deadlock: this caller waits for {steps}, which waits for {names[-1]!r}, held by this caller. "
        f"Release and try again, or take the names together with lock_all",
        names,
    )
