"""One primary, wherever it is, whose replicas may be asked to acknowledge."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from leaderlib.contract import Backend, Claim, Evidence, Finding, Grant, Record, SessionGone, Survey
from leaderlib.errors import Unavailable

from .. import restart_guard
from ..transport.claims import need_own_connection
from ..transport.limit import ConcurrencyLimit, pop
from .connection import Connection
from .discovery import Discovery
from .register import Register
from .safeguards import INFO, Safeguards, acknowledgement, findings, parse_info
from .scripts import GONE, HEAD, WHOLE, Command, Scripts, StaleClaims, address, record
from .subscriber import Subscriber

CONNECTIONS = 16
"""For ordinary calls. Renewals and watches come on top."""


class PrimaryBackend(Backend):
    def __init__(self, discovery: Discovery, safeguards: Safeguards) -> None:
        self._discovery = discovery
        self._safeguards = safeguards
        self._limit = ConcurrencyLimit(CONNECTIONS, discovery.name)
        self._idle: list[Connection] = []
        self._reserved: list[Connection] = []
        self._stale = StaleClaims()
        self._sequence = itertools.count(1)

    def bind(self, namespace: str, ttl: float) -> None:
        super().bind(namespace, ttl)
        self._scripts = Scripts(namespace)
        self._register = Register(self._scripts, self._safeguards, ttl)
        self._subscriber = Subscriber(self._scripts.prefix, self._discovery.primary)

    def open(self, deadline: float) -> Grant:
        session = os.urandom(12).hex()
        self._discovery.confirm(deadline)
        if not (connection := self._borrow(deadline)).is_new:  # a new one has just been through this
            self._register.report(self._run(connection, self._register.survey({}), deadline, inspect=True))
            connection = self._borrow(deadline)
        if not self._run(connection, self._register.open(session), deadline):
            raise Unavailable("Redis has just been flushed")
        warning = restart_guard.warning(self._register.mismatch)
        return Grant(session, self.ttl, recovery=self._safeguards.recovery, warning=warning)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        primary = self._discovery.confirm(deadline)
        # It outlasts the failures of other calls, which may only have been starved.
        if (connection := pop(self._reserved)) and primary and primary.name != connection.server.name:
            connection.close()
            connection = None
        connection = connection or self._borrow(deadline)
        connection.pool = self._reserved if need_own_connection(claims) else self._idle
        renewal = *self._scripts.renew, session, *self._stale.among(claims)
        reply = self._run(connection, renewal, deadline, inspect=True)
        if reply is None:
            raise SessionGone
        standing = set(reply.split())
        self._stale.note(standing, claims)
        return standing

    def survey(self, evidence: Mapping[str, Evidence], deadline: float) -> Sequence[Survey]:
        connection = self._borrow(deadline)
        return [self._register.report(self._run(connection, self._register.survey(evidence), deadline))]

    def close(self, session: str, deadline: float) -> None:
        self._call_now((*self._scripts.close, session), deadline)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        return self._limit.run(deadline, self._claim, claim, unless, deadline)

    def _claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        connection = self._borrow(deadline)
        arguments = claim.session, address(claim), claim.id, claim.data, unless or "", self._register.guard
        reply = self._run(connection, (*self._scripts.claim, *arguments), deadline)
        if type(reply) is not int:
            return record(*reply) if reply else None
        if reply > 0:
            return Record(claim.id, reply, claim.data, self.ttl)
        raise SessionGone if reply == GONE else self._register.not_yet(connection.server, reply)

    def release(self, claim: Claim, deadline: float) -> None:
        self._call((*self._scripts.release, claim.session, address(claim), claim.id), deadline)

    def read(self, key: str, deadline: float) -> list[Record]:
        return [record(*each) for each in self._call((*self._scripts.read, key, WHOLE), deadline)]

    def ids(self, key: str, deadline: float) -> list[str]:
        return [record(*each).id for each in self._call((*self._scripts.read, key, HEAD), deadline)]

    def load(self, key: str, deadline: float) -> str | None:
        value: str | None = self._call((*self._scripts.load, key), deadline)[2]
        return value

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        return bool(self._call((*self._scripts.store, guard.key, guard.id, next(self._sequence), value), deadline))

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        return self._scripts.keys(kind, lambda command: self._call(command, deadline))

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._subscriber.watcher.add(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._subscriber.watcher.remove(topic)

    def resume_watches(self) -> None:
        self._subscriber.watcher.resume()

    def diagnose(self, deadline: float) -> list[Finding]:
        connection = self._borrow(deadline)
        info = parse_info(self._run(connection, INFO, deadline))
        return [*findings(connection.server, info, self._discovery.replicas), *self._register.findings()]

    def disconnect(self) -> None:
        self._subscriber.watcher.stop()
        self._discovery.disconnect()
        self._close_all()

    def forked(self) -> None:
        self._subscriber.forked()
        self._discovery.forked()
        self._limit = ConcurrencyLimit(CONNECTIONS, self._discovery.name)
        self._close_all()

    def _call(self, command: Command, deadline: float) -> Any:
        return self._limit.run(deadline, self._call_now, command, deadline)

    def _call_now(self, command: Command, deadline: float) -> Any:
        return self._run(self._borrow(deadline), command, deadline)

    def _borrow(self, deadline: float) -> Connection:
        idle = self._idle
        try:
            primary = self._discovery.primary(deadline)
            while connection := pop(idle):
                if connection.server.name == primary.name:
                    return connection
                connection.close()
            connection = self._register.connect(primary, self._discovery.mode, deadline)
        except Exception:
            self._start_over()
            raise
        connection.pool = idle
        return connection

    def _run(self, connection: Connection, command: Command, deadline: float, *, inspect: bool = False) -> Any:
        """Run a command on a borrowed connection, and give that back.

        With `inspect`, the same round trip looks for what can change under an open connection.
        """
        # Reads are acknowledged too: a deposed primary would answer them from the past.
        needed = 0 if command is INFO else self._discovery.replicas
        try:
            if needed or inspect:
                commands = [INFO, command] if inspect else [command]
                commands += acknowledgement(self._scripts.probe, needed, deadline) if needed else ()
                replies = connection.ask(commands, deadline)
                if inspect:
                    self._safeguards.check(connection.server, self._discovery.mode, parse_info(replies.pop(0)))
                if needed and replies[-1] < needed:
                    count = f"{replies[-1]} of {needed} acknowledged"
                    raise Unavailable(f"{connection.server} has too few replicas ({count}){self._discovery.cure}")
                reply = replies[0]
            else:
                reply = connection.call(command, deadline)
        except BaseException:
            connection.close()
            self._start_over()
            raise
        connection.is_new = False
        if connection.pool is self._idle or connection.pool is self._reserved:
            connection.pool.append(connection)
        else:
            connection.close()
        return reply

    def _start_over(self) -> None:
        """Drop the shared connections: what broke one has probably broken the rest, or moved the primary."""
        self._discovery.forget()
        idle, self._idle = self._idle, []
        while connection := pop(idle):
            connection.close()

    def _close_all(self) -> None:
        self._start_over()
        reserved, self._reserved = self._reserved, []
        while connection := pop(reserved):
            connection.close()
