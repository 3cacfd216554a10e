"""One primary, wherever it is, whose replicas may be asked to acknowledge."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from leaderlib.contract import Backend, Claim, Evidence, Finding, Grant, Record, SessionGone, Survey
from leaderlib.errors import Unavailable

from .. import restart_guard
from .connection import Connection
from .discovery import Discovery
from .register import Register
from .safeguards import INFO, Safeguards, acknowledged, findings, parse_info
from .scripts import GONE, HEAD, WHOLE, Command, Scripts, StaleClaims, address, record
from .subscriber import Subscriber


class PrimaryBackend(Backend):
    def __init__(self, discovery: Discovery, safeguards: Safeguards) -> None:
        self._discovery = discovery
        self._safeguards = safeguards
        self._idle: list[Connection] = []
        self._stale = StaleClaims()
        self._sequence = itertools.count(1)

    def bind(self, namespace: str, ttl: float) -> None:
        super().bind(namespace, ttl)
        self._scripts = Scripts(namespace)
        self._register = Register(self._scripts, self._safeguards, ttl)
        self._subscriber = Subscriber(self._scripts.prefix, self._discovery.primary)

    def open(self, deadline: float) -> Grant:
        session = os.urandom(12).hex()
        self._inspect(deadline)
        self.survey({}, deadline)
        if not self._run(self._register.open(session), deadline):
            raise Unavailable("Redis has just been flushed")
        warning = restart_guard.warning(self._register.mismatch)
        return Grant(session, self.ttl, recovery=self._safeguards.recovery, warning=warning)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        self._inspect(deadline)
        reply = self._run((*self._scripts.renew, session, *self._stale.among(claims)), deadline)
        if reply is None:
            raise SessionGone
        standing = set(reply.split())
        self._stale.note(standing, claims)
        return standing

    def survey(self, evidence: Mapping[str, Evidence], deadline: float) -> Sequence[Survey]:
        connection = self._borrow(deadline)
        return [self._register.report(self._run(self._register.survey(evidence), deadline, connection))]

    def close(self, session: str, deadline: float) -> None:
        self._run((*self._scripts.close, session), deadline)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        connection = self._borrow(deadline)
        arguments = claim.session, address(claim), claim.id, claim.data, unless or "", self._register.guard
        reply = self._run((*self._scripts.claim, *arguments), deadline, connection)
        if type(reply) is not int:
            return record(*reply) if reply else None
        if reply > 0:
            return Record(claim.id, reply, claim.data, self.ttl)
        raise SessionGone if reply == GONE else self._register.not_yet(connection.server, reply)

    def release(self, claim: Claim, deadline: float) -> None:
        self._run((*self._scripts.release, claim.session, address(claim), claim.id), deadline)

    def read(self, key: str, deadline: float) -> list[Record]:
        return [record(*each) for each in self._run((*self._scripts.read, key, WHOLE), deadline)]

    def ids(self, key: str, deadline: float) -> list[str]:
        return [record(*each).id for each in self._run((*self._scripts.read, key, HEAD), deadline)]

    def load(self, key: str, deadline: float) -> str | None:
        value: str | None = self._run((*self._scripts.load, key), deadline)[2]
        return value

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        return bool(self._run((*self._scripts.store, guard.key, guard.id, next(self._sequence), value), deadline))

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        return self._scripts.keys(kind, lambda command: self._run(command, deadline))

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._subscriber.watcher.add(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._subscriber.watcher.remove(topic)

    def diagnose(self, deadline: float) -> list[Finding]:
        connection = self._borrow(deadline)
        info = parse_info(self._run(INFO, deadline, connection))
        return [*findings(connection.server, info, self._discovery.replicas), *self._register.findings()]

    def disconnect(self) -> None:
        self._subscriber.watcher.stop()
        self._start_over()

    def forked(self) -> None:
        self._subscriber.forked()
        self._start_over()

    def _inspect(self, deadline: float) -> None:
        """Look for what can change under an open connection."""
        self._discovery.confirm(deadline)
        connection = self._borrow(deadline)
        info = parse_info(self._run(INFO, deadline, connection))
        try:
            self._safeguards.check(connection.server, self._discovery.mode, info)
        except BaseException:
            self._start_over()  # so that claims are refused too
            raise

    def _borrow(self, deadline: float) -> Connection:
        idle = self._idle
        try:
            primary = self._discovery.primary(deadline)
            with contextlib.suppress(IndexError):
                while (connection := idle.pop()).server.name != primary.name:
                    connection.close()
                return connection
            connection = self._register.connect(primary, self._discovery.mode, deadline)
        except Exception:
            self._start_over()
            raise
        connection.pool = idle
        return connection

    def _run(self, command: Command, deadline: float, connection: Connection | None = None) -> Any:
        """Run a command on a borrowed connection, and give that back."""
        connection = connection or self._borrow(deadline)
        try:
            # Reads are acknowledged too: a deposed primary would answer them from the past.
            if (needed := self._discovery.replicas) and command is not INFO:
                reply, count = acknowledged(connection, command, self._scripts.probe, needed, deadline)
                if count < needed:
                    cure = self._discovery.cure
                    raise Unavailable(
                        f"{connection.server} has too few replicas ({count} of {needed} acknowledged){cure}"
                    )
            else:
                reply = connection.call(command, deadline)
        except BaseException:
            connection.close()
            self._start_over()
            raise
        if connection.pool is self._idle:
            connection.pool.append(connection)
        else:
            connection.close()
        return reply

    def _start_over(self) -> None:
        """Drop every connection: what broke one has probably broken the rest, or moved the primary."""
        self._discovery.forget()
        idle, self._idle = self._idle, []
        with contextlib.suppress(IndexError):
            while True:
                idle.pop().close()
