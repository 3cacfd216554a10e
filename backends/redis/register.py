"""One server's register of sessions and claims, which is how Redis is kept from forgetting a holder.

Eviction and a step of the clock leave the register alone. A flush, a restart or a promotion starts a new generation of
it, which grants nothing until it has been witnessed for as long as any forgotten lease may last: the restart guard.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from leaderlib.contract import Evidence, Finding, NotYet, Silence, Survey, overdue_holder
from leaderlib.errors import Unavailable

from .. import restart_guard
from .connection import Connection, Server
from .safeguards import INFO, Safeguards, parse_info
from .scripts import GUARDED, Command, Scripts, marker

_ASK_AGAIN = 0.1


class Register:
    """What this process knows of it. That outlasts a loss of the data, and is then evidence of the loss."""

    def __init__(self, scripts: Scripts, safeguards: Safeguards, ttl: float) -> None:
        self._scripts = scripts
        self._safeguards = safeguards
        self._restart_guard = safeguards.restart_guard
        self._ttl = ttl
        self._highest_token = 0
        self._generation = ""
        self._longest_lease = 0.0
        self._age = 0.0
        self._sees_restarts = True
        self.guard = "0"
        """The age in ms that a generation needs before it grants anything to this process."""

    @property
    def is_guarded(self) -> bool:
        return self._guard_left > 0

    @property
    def _guard_left(self) -> float:
        return int(self.guard) / 1000 - self._age

    def connect(self, server: Server, mode: str, deadline: float) -> Connection:
        """A new connection to a primary. No connection outlives a restart, so this is the place to look for one."""
        connection, [info] = server.connect([INFO], deadline)
        try:
            self._safeguards.check(server, mode, parse_info(info))
            self._admit(connection, deadline)
        except BaseException:
            connection.close()
            raise
        return connection

    def _admit(self, connection: Connection, deadline: float) -> None:
        # A proxy may keep its clients' connections through a restart. Their scripts are gone then, and are loaded
        # again only after the register has learned of it.
        survey = self.report(connection.ask([self._scripts.load_survey, self.survey({})], deadline)[1])
        if not self._sees_restarts and not _is_marked(connection, survey.generation, deadline):
            survey = self.report(connection.call(self.survey({}, doubted=survey.generation), deadline))
            connection.call(marker(survey.generation).load, deadline)
        connection.ask(self._scripts.load_others, deadline)

    def open(self, session: str) -> Command:
        lease = min(self._ttl, self._restart_guard)
        return *self._scripts.open, session, math.ceil(self._ttl * 1000), math.ceil(lease * 1000)

    def survey(self, evidence: Mapping[str, Evidence], doubted: str = "") -> Command:
        statements = (_statement(generation, each) for generation, each in evidence.items())
        return *self._scripts.survey, os.urandom(8).hex(), doubted, self._highest_token, *statements

    def report(self, reply: Any) -> Survey:
        """Take in the reply to a `survey`."""
        token, generation, history, age, stamp, ttls, longest, silence = reply
        self._highest_token = max(self._highest_token, token, 1)
        if self._restart_guard and generation != self._generation:
            # A lease that it has forgotten may be as long as any on record, in the last generation or in an old copy.
            waits = [self._restart_guard, self._longest_lease]
            if self.is_guarded:  # the wait for an earlier loss was not over
                waits.append(int(self.guard) / 1000)
            if int(age) / 1000 < self._restart_guard:  # the sessions on record may be from before the loss
                waits.append(int(longest) / 1000)
            self.guard = str(math.ceil(max(waits) * 1000))
        self._generation, self._age, self._longest_lease = generation, int(age) / 1000, int(longest) / 1000
        self._sees_restarts = bool(history)
        silent_stamp, silent_ms = map(int, silence.split())
        durations = [int(each.split(":")[0]) / 1000 for each in ttls.split()]
        return Survey(generation, self._age, int(stamp), durations, Silence(silent_stamp, silent_ms / 1000))

    def not_yet(self, server: Server, code: int) -> NotYet:
        if code != GUARDED:
            return overdue_holder()
        reason = f"{server} has just started, been promoted or been flushed, and may have forgotten a holder"
        reason += " (use a database that nothing flushes; in development, add ?restart_guard=false)"
        return NotYet(reason, max(self._guard_left, _ASK_AGAIN))

    @property
    def mismatch(self) -> Finding | None:
        guard = self._restart_guard
        return restart_guard.mismatch(guard, self._ttl, self._longest_lease) if guard else None

    def findings(self) -> Iterator[Finding]:
        if not self._restart_guard:
            yield Finding("restart guard", "off", "remove restart_guard=false, except in development")
        else:
            state = f"grants nothing for another {self._guard_left:.0f} s" if self.is_guarded else "on"
            yield self.mismatch or Finding("restart guard", state)
        if not self._sees_restarts:
            cure = "let scripts run INFO; until then a restart is noticed only if the server forgets its scripts"
            yield Finding("restarts", "the server hides its run_id", cure)


def _statement(generation: str, evidence: Evidence) -> str:
    age, expired, silence = evidence
    ends = (f"{round(ttl * 1000)}:{stamp}" for ttl, stamp in expired.items())
    return " ".join([f"{generation} {int(age * 1000)} {silence.stamp} {int(silence.seconds * 1000)}", *ends])


def _is_marked(connection: Connection, generation: str, deadline: float) -> bool:
    """Whether the server has run without a break since the generation began: a restart empties its script cache."""
    try:
        connection.call(marker(generation).run, deadline)
    except Unavailable as error:
        if "NOSCRIPT" not in str(error):
            raise
        return False
    return True
