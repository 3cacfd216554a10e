"""Redlock: a claim stands while a majority of independent servers have it.

A claim takes two rounds. In the first, each server stores a proposal, which has no token and which readers ignore,
and suggests a token. The second seals the highest suggestion into the records and the counters of a majority, where
every later majority will find it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from leaderlib.clock import now, seconds_left, time_left
from leaderlib.contract import Backend, Claim, Evidence, Finding, Grant, NotYet, Record, SessionGone, Survey
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable
from leaderlib.url import Url

from .. import restart_guard
from ..transport.claims import need_own_connection
from ..transport.limit import ConcurrencyLimit, pop
from .connection import Connection, Server, login, uses_tls
from .quorum import Member, Quorum
from .register import Register
from .safeguards import INFO, OPTIONS, Safeguards, findings, parse_info
from .scripts import GONE, GUARDED, HEAD, OVERDUE, WHOLE, Command, Scripts, StaleClaims, address, record
from .subscriber import Subscriber

QUORUMS = 8
"""For ordinary calls, each with a connection to every server. Renewals and watches come on top."""
_DRIFT = 0.01  # how much faster than ours a server's clock may run
_REPAIR_SHARE = 0.05  # of the TTL, at each renewal


class _Again(Exception):
    """This attempt settled nothing."""


class RedlockBackend(Backend):
    def __init__(self, url: Url) -> None:
        url.allow(*OPTIONS, tls=uses_tls(url))
        login_commands = login(url.username, url.password, url.path[1:])
        self._servers = [Server.at(endpoint, url, login_commands) for endpoint in url.endpoints(6379)]
        if len(self._servers) < 3:
            raise ConfigError(f"{url.scheme}:// needs three different servers or more: for a single one, use redis://")
        self._majority = len(self._servers) // 2 + 1
        self._spare = len(self._servers) - self._majority
        self._safeguards = Safeguards.from_url(url)
        self._name = f"Redis at {', '.join(server.name for server in self._servers)}"
        self._limit = ConcurrencyLimit(QUORUMS, self._name)
        self._idle: list[Quorum] = []
        self._reserved: list[Quorum] = []
        self._stale = StaleClaims()
        self._sequence = itertools.count(1)
        self._renewals = 0
        self._released = set[str](), set[str]()
        """The ids released in this renewal period and in the last, which a repair must not bring back."""

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def bind(self, namespace: str, ttl: float) -> None:
        super().bind(namespace, ttl)
        self._scripts = Scripts(namespace)
        self._registers = {server: Register(self._scripts, self._safeguards, ttl) for server in self._servers}
        self._subscribers = [Subscriber(self._scripts.prefix, partial(_fixed, server)) for server in self._servers]

    def open(self, deadline: float) -> Grant:
        session = os.urandom(12).hex()
        with self._quorum() as quorum:
            self._report(self._inspect(quorum, lambda server: self._registers[server].survey({}), deadline))
            opened = quorum.ask(lambda server: self._registers[server].open(session), deadline)
            if sum(map(bool, opened.values())) < self._majority:
                raise quorum.shortfall("too few Redis servers opened the session")
        warning = max(restart_guard.warning(register.mismatch) for register in self._registers.values())
        return Grant(session, self.ttl * (1 - _DRIFT), recovery=self._safeguards.recovery, warning=warning)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        self._renewals += 1
        self._released = set(), self._released[0]
        if not (reserve := need_own_connection(claims)) and (unneeded := pop(self._reserved)):
            self._idle.append(unneeded)
        renewal = *self._scripts.renew, session, *self._stale.among(claims)
        with self._quorum(reserve=reserve) as quorum:
            replies = self._inspect(quorum, lambda _: renewal, deadline)
            if len(forgot := [member for member, reply in replies.items() if reply is None]) > self._spare:
                raise SessionGone
            rejoined = quorum.tell(forgot, lambda server: self._registers[server].open(session), deadline)
            held = {
                member: set((reply or "").split())
                for member, reply in replies.items()
                if reply is not None or rejoined.get(member)
            }
            if len(held) < self._majority:
                raise quorum.shortfall(f"only {len(held)} Redis servers have the session")
            self._stale.note(itertools.chain(*held.values()), claims)
            everywhere = set.intersection(*held.values())
            self._repair(quorum, [claim for claim in claims if claim.id not in everywhere], held, deadline)
        votes = Counter(itertools.chain(*held.values()))
        # A claim without a token may be an orphan, which the core releases only if it hears of it.
        return {claim.id for claim in claims if votes[claim.id] >= (self._majority if claim.token else 1)}

    def survey(self, evidence: Mapping[str, Evidence], deadline: float) -> Sequence[Survey]:
        with self._quorum() as quorum:
            return self._report(quorum.ask(lambda server: self._registers[server].survey(evidence), deadline))

    def close(self, session: str, deadline: float) -> None:
        self._ask_now((*self._scripts.close, session), deadline)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        return self._limit.run(deadline, self._claim, claim, unless, deadline)

    def _claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        with self._quorum() as quorum:
            while True:
                renewals, started = self._renewals, now()
                try:
                    result = self._vote(quorum, claim, unless, deadline)
                except _Again:
                    time.sleep(min(random.uniform(0, 0.002 + 4 * (now() - started)), time_left(deadline)))
                else:
                    # A renewal meanwhile may have had another majority. Repeating the claim extends it on its own.
                    if renewals == self._renewals or not result or result.id != claim.id:
                        return result

    def release(self, claim: Claim, deadline: float) -> None:
        self._released[0].add(claim.id)
        self._ask(self._removal(claim), deadline)

    def read(self, key: str, deadline: float) -> list[Record]:
        return self._read(key, WHOLE, deadline)

    def ids(self, key: str, deadline: float) -> list[str]:
        return [each.id for each in self._read(key, HEAD, deadline)]

    def load(self, key: str, deadline: float) -> str | None:
        copies = list(self._ask((*self._scripts.load, key), deadline).values())
        token, sequence, value = newest = max(copies, key=lambda copy: (int(copy[0] or 0), int(copy[1] or 0)))
        if any(copy != newest for copy in copies):  # or the next reader, with another majority, could miss it
            self._ask((*self._scripts.store, key, "", sequence, value, token), deadline)
        return None if value is None else str(value)

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        # Look first: a leftover record on one server would take a value that every later load then spreads.
        if guard.id not in self.ids(guard.key, deadline):
            return False
        replies = self._ask((*self._scripts.store, guard.key, guard.id, next(self._sequence), value), deadline)
        if 0 < (stored := sum(replies.values())) < self._majority:
            raise Unavailable(f"only {stored} Redis servers took the value, and {self._majority} are needed")
        return bool(stored)

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        def scan(member: Member, command: Command) -> Any:
            return quorum.tell([member], command, deadline).get(member, ("0", []))

        with self._quorum() as quorum:
            members = quorum.ask(INFO, deadline)
            return set[str]().union(*(self._scripts.keys(kind, partial(scan, member)) for member in members))

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        for subscriber in self._subscribers:
            subscriber.watcher.add(topic, wake)

    def unwatch(self, topic: str) -> None:
        for subscriber in self._subscribers:
            subscriber.watcher.remove(topic)

    def resume_watches(self) -> None:
        for subscriber in self._subscribers:
            subscriber.watcher.resume()

    def diagnose(self, deadline: float) -> list[Finding]:
        found = []
        with self._quorum() as quorum:
            replies = quorum.ask(INFO, deadline)
            for member in quorum.members:
                if member in replies:
                    found += findings(member.server, parse_info(replies[member]), 0)
                    found += self._registers[member.server].findings()
                else:
                    found.append(Finding("server", str(member.failure), "bring it back, before another fails"))
        return found

    def disconnect(self) -> None:
        for subscriber in self._subscribers:
            subscriber.watcher.stop()
        for quorum in self._take_all():
            quorum.close()

    def forked(self) -> None:
        for subscriber in self._subscribers:
            subscriber.forked()
        self._limit = ConcurrencyLimit(QUORUMS, self._name)
        for quorum in self._take_all():
            quorum.forked()

    def _take_all(self) -> list[Quorum]:
        quorums, self._idle, self._reserved = self._idle + self._reserved, [], []
        return quorums

    def _vote(self, quorum: Quorum, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        replies = quorum.ask(partial(self._proposal, claim, unless), deadline)
        suggested = {member: reply for member, reply in replies.items() if type(reply) is int and reply > 0}
        found = {member: record(*reply) for member, reply in replies.items() if type(reply) is list}
        own = {member: each.token for member, each in found.items() if each.id == claim.id}
        silent = len(self._servers) - len(replies)

        # A token is kept only if a majority has it, since otherwise a larger one may have been granted since.
        token = max(own.values(), default=0)
        if not token or Counter(own.values())[token] < self._majority:
            token = max(suggested.values()) if len(suggested) >= self._majority else 0
        if token:
            sealed = quorum.ask((*self._scripts.seal, address(claim), claim.id, token), deadline)
            if sum(sealed.values()) < self._majority:
                raise quorum.shortfall("too few Redis servers kept the claim")
            return Record(claim.id, token, claim.data, self.ttl)

        quorum.tell([*suggested, *own], self._removal(claim), deadline)
        answers = list(replies.values())
        rivals = [each for each in found.values() if each.id != claim.id]
        if answers.count(GONE) > self._spare:
            raise SessionGone
        if holders := self._standing(rivals, silent):
            return holders[-1]
        if any(count >= self._majority for count in Counter(each.id for each in rivals).values()):
            return None  # between its two rounds
        if None in answers and answers.count(None) + silent >= self._majority:
            return None
        if own or not all(each.token for each in rivals):
            raise _Again  # a split vote: nobody has the key, so "busy" would be untrue
        for member, reply in replies.items():
            if reply in (GUARDED, OVERDUE):
                raise self._registers[member.server].not_yet(member.server, reply)
        if GONE in answers:
            raise quorum.shortfall("too few Redis servers have the session until its next renewal")
        raise _Again  # a release or a grant is halfway through the servers

    def _read(self, key: str, last_byte: int, deadline: float) -> list[Record]:
        replies = self._ask((*self._scripts.read, key, last_byte), deadline)
        copies = [record(*each) for reply in replies.values() for each in reply]
        return self._standing(copies, len(self._servers) - len(replies))

    def _standing(self, copies: list[Record], silent: int) -> list[Record]:
        """The sealed records that a majority may have, counting the silent servers for them. Oldest first."""
        votes = Counter(each.id for each in copies)
        by_age = sorted(copies, key=lambda each: (each.token, not each.overdue))
        sealed = {each.id: each for each in by_age if each.token}
        return [each for each in sealed.values() if votes[each.id] + silent >= self._majority]

    def _repair(self, quorum: Quorum, claims: list[Claim], held: dict[Member, set[str]], deadline: float) -> None:
        """Copy claims to the servers that lack them, so that they survive the loss of another."""
        stop = now() + min(seconds_left(deadline), self.ttl * _REPAIR_SHARE)
        for claim in claims:
            lacking = [member for member, ids in held.items() if claim.id not in ids]
            if now() > stop or not claim.token or len(lacking) > self._spare:
                continue
            lacking = [member for member in lacking if not self._registers[member.server].is_guarded]
            quorum.tell(lacking, partial(self._proposal, claim, None), deadline)
            sealed = quorum.tell(lacking, (*self._scripts.seal, address(claim), claim.id, claim.token), deadline)
            if any(claim.id in ids for ids in self._released):
                quorum.tell(lacking, self._removal(claim), deadline)
            else:
                for member in filter(sealed.get, sealed):
                    held[member].add(claim.id)

    def _proposal(self, claim: Claim, unless: str | None, server: Server) -> Command:
        guard = self._registers[server].guard
        return *self._scripts.claim, claim.session, address(claim), claim.id, claim.data, unless or "", guard, "1"

    def _removal(self, claim: Claim) -> Command:
        return *self._scripts.release, claim.session, address(claim), claim.id

    def _inspect(self, quorum: Quorum, command: Callable[[Server], Command], deadline: float) -> dict[Member, Any]:
        """The replies of a majority that is still fit. Any other is dropped, and refused when dialled again."""
        replies = {}
        for member, (info, reply) in quorum.ask(lambda server: [INFO, command(server)], deadline).items():
            try:
                self._safeguards.check(member.server, "standalone", parse_info(info))
                replies[member] = reply
            except LeaderlibError as error:
                member.drop(error)
        if len(replies) < self._majority:
            raise quorum.shortfall(f"only {len(replies)} of {len(self._servers)} Redis servers can serve")
        return replies

    def _report(self, replies: dict[Member, Any]) -> list[Survey]:
        surveys = [self._registers[member.server].report(reply) for member, reply in replies.items()]
        if len({survey.generation for survey in surveys}) < len(surveys):
            raise ConfigError("two hosts in the URL are the same Redis, which would vote twice: name each server once")
        return surveys

    def _ask(self, command: Command, deadline: float) -> dict[Member, Any]:
        return self._limit.run(deadline, self._ask_now, command, deadline)

    def _ask_now(self, command: Command, deadline: float) -> dict[Member, Any]:
        with self._quorum() as quorum:
            return quorum.ask(command, deadline)

    @contextlib.contextmanager
    def _quorum(self, *, reserve: bool = False) -> Iterator[Quorum]:
        idle = self._idle
        home = self._reserved if reserve else idle
        quorum = pop(home) or pop(idle) or Quorum(self._servers, self._admit)
        reusable = False
        try:
            yield quorum
            reusable = True
        except (LeaderlibError, SessionGone, NotYet):  # raised between rounds, with every connection in step
            reusable = True
            raise
        finally:
            if reusable and idle is self._idle:
                home.append(quorum)
            else:
                quorum.close()

    def _admit(self, server: Server, deadline: float) -> Connection:
        return self._registers[server].connect(server, "standalone", deadline)


def _fixed(server: Server, deadline: float) -> Server:
    return server
