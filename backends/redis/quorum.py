"""Asking several servers at once from one thread: write to all, then read from whichever answers."""

from __future__ import annotations

import select
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from leaderlib.clock import now
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable

from ..transport.failures import unreachable
from ..transport.polling import new_poll
from .connection import Connection, Server, pack
from .scripts import Command

_PATIENCE = 0.1
"""How long the rest are waited for once a majority has answered. One that takes longer is dropped."""
_REDIAL = 0.5
_DIAL_TIMEOUT = 3.0
_DIAL_POLL = 0.001


class Member:
    """One server of a quorum. It connects in a thread, so that a dead server delays no call."""

    def __init__(self, server: Server, admit: Callable[[Server, float], Connection]) -> None:
        self.server = server
        self.connection: Connection | None = None
        self.failure: LeaderlibError | None = None
        """Why it has no connection. Such a member is waited for only when there is no majority without it."""
        self.dialling: Future[Connection] | None = None
        self._admit = admit
        self._dialled_at = -_REDIAL

    def dial(self, *, urgently: bool) -> None:
        if not self.dialling and (urgently or now() > self._dialled_at + _REDIAL):
            self._dialled_at = now()
            self.dialling = Future()
            threading.Thread(target=self._dial, args=[self.dialling], name="leaderlib-redis-dial", daemon=True).start()

    def pick_up(self) -> None:
        if self.dialling and self.dialling.done():
            dialled, self.dialling = self.dialling, None
            try:
                self.connection, self.failure = dialled.result(), None
            except LeaderlibError as error:
                self.failure = error

    def drop(self, failure: LeaderlibError | None = None) -> None:
        if self.connection:
            self.connection.close()
        self.connection, self.failure = None, failure

    def _dial(self, result: Future[Connection]) -> None:
        try:
            result.set_result(self._admit(self.server, now() + _DIAL_TIMEOUT))
        except Exception as error:
            result.set_exception(error)


class Quorum:
    """One connection to each server, for one thread at a time. After an interruption it must be closed."""

    def __init__(self, servers: Sequence[Server], admit: Callable[[Server, float], Connection]) -> None:
        self.members = [Member(server, admit) for server in servers]
        self.majority = len(servers) // 2 + 1

    def ask(self, command: Command | Callable[[Server], Command], deadline: float) -> dict[Member, Any]:
        """The replies of at least a majority, to one command or to one for each server."""
        replies = self._gather(self.members, command, self.majority, deadline)
        if len(replies) < self.majority:
            raise self.shortfall(f"only {len(replies)} of {len(self.members)} Redis servers answered")
        return replies

    def tell(
        self, members: Sequence[Member], command: Command | Callable[[Server], Command], deadline: float
    ) -> dict[Member, Any]:
        """Ask some servers whose answers can be done without."""
        return self._gather([member for member in members if member.connection], command, 0, deadline)

    def shortfall(self, what: str) -> LeaderlibError:
        failures = [member.failure for member in self.members if member.failure]
        refusals = [failure for failure in failures if isinstance(failure, ConfigError)]
        if len(self.members) - len(refusals) < self.majority:
            error: LeaderlibError = type(refusals[0])(str(refusals[0]))
        else:
            error = Unavailable("; ".join([f"{what}, and {self.majority} are needed", *map(str, failures)]))
        error.__cause__ = failures[0].__cause__ if failures else None
        return error

    def close(self) -> None:
        for member in self.members:
            member.drop()
            if member.dialling:
                member.dialling.add_done_callback(_hang_up)

    def _gather(
        self, members: Sequence[Member], command: Command | Callable[[Server], Command], needed: int, deadline: float
    ) -> dict[Member, Any]:
        replies: dict[Member, Any] = {}
        asked: dict[int, tuple[Member, Connection]] = {}
        ready = new_poll()
        unasked, lingering = members, False
        self._dial_absent(members, needed)
        while True:
            for member in unasked:
                if connection := member.connection:
                    try:
                        request = pack(command(member.server) if callable(command) else command)
                        connection.send(request, min(deadline, now() + 5 * _PATIENCE))
                    except LeaderlibError as error:
                        member.drop(error)
                    else:
                        asked[connection.fd] = member, connection
                        ready.register(connection.fd, select.POLLIN)
            unasked = unasked and [member for member in unasked if member.dialling]
            enough = len(replies) >= needed
            if not asked and not (unasked and any(not (enough and member.failure) for member in unasked)):
                return replies
            if enough and not lingering:
                deadline, lingering = min(deadline, now() + _PATIENCE), True
            left = max(deadline - now(), 0)
            for fd, _ in ready.poll(1000 * (min(left, _DIAL_POLL) if unasked else left)):
                member, connection = asked[fd]
                try:
                    connection.receive()
                    if (reply := connection.take()) is False:
                        continue
                    replies[member] = reply
                except LeaderlibError as error:
                    member.drop(error)
                del asked[fd]
                ready.unregister(fd)
            if not left:
                for member in *unasked, *(member for member, _ in asked.values()):
                    member.drop(member.failure or unreachable(str(member.server), TimeoutError()))
                return replies
            for member in unasked:
                member.pick_up()

    def _dial_absent(self, members: Sequence[Member], needed: int) -> None:
        if absent := [member for member in members if not member.connection]:
            for member in absent:
                member.pick_up()
            urgently = sum(bool(member.connection) for member in members) < needed
            for member in absent:
                if not member.connection:
                    member.dial(urgently=urgently)


def _hang_up(dialled: Future[Connection]) -> None:
    if not dialled.exception():
        dialled.result().close()
