"""Asking several servers at once from one thread: write to all, then read from whichever answers."""

from __future__ import annotations

import select
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from leaderlib.clock import SlidingDeadline, note_progress, now, seconds_left
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable

from ..transport.failures import unreachable
from ..transport.polling import new_poll
from ..transport.sockets import HELD_UP, quick_replies
from ..transport.syscalls import readable
from .connection import Connection, Server, pack
from .scripts import Command

Request = Command | list[Command]
"""A list is sent in one write, and gets a list of replies."""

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
            dialling: Future[Connection] = Future()
            try:
                threading.Thread(target=self._dial, args=[dialling], name="leaderlib-redis-dial", daemon=True).start()
            except RuntimeError as error:  # the others may be enough
                self.failure = unreachable(str(self.server), error)
            else:
                self.dialling = dialling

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
            result.set_result(
                self._admit(self.server, SlidingDeadline(now(), _DIAL_TIMEOUT, now() + 5 * _DIAL_TIMEOUT))
            )
        except Exception as error:
            result.set_exception(error)


class _Asked:
    """A request that has been sent to one member."""

    def __init__(self, member: Member, connection: Connection, request: Request, deadline: float) -> None:
        self.member = member
        self._connection = connection
        self._request = request
        self._replies: list[Any] = []
        data = b"".join(map(pack, request)) if isinstance(request, list) else pack(request)
        connection.send(data, now() + min(seconds_left(deadline), 5 * _PATIENCE))
        note_progress(deadline)

    def reply(self) -> Any:
        """False until all of it has arrived."""
        self._connection.receive()
        if not isinstance(self._request, list):
            return self._connection.take()
        while len(self._replies) < len(self._request):
            if (reply := self._connection.take()) is False:
                return False
            self._replies.append(reply)
        return self._replies


class Quorum:
    """One connection to each server, for one thread at a time. After an interruption it must be closed."""

    def __init__(self, servers: Sequence[Server], admit: Callable[[Server, float], Connection]) -> None:
        self.members = [Member(server, admit) for server in servers]
        self.majority = len(servers) // 2 + 1
        self._asked_at = 0.0

    def ask(self, command: Request | Callable[[Server], Request], deadline: float) -> dict[Member, Any]:
        """The replies of at least a majority, to one command or to one for each server."""
        if now() > self._asked_at + HELD_UP:
            self._drop_hung_up()
        self._asked_at = now()
        replies = self._gather(self.members, command, self.majority, deadline)
        if len(replies) < self.majority:
            raise self.shortfall(f"only {len(replies)} of {len(self.members)} Redis servers answered")
        return replies

    def tell(
        self, members: Sequence[Member], command: Request | Callable[[Server], Request], deadline: float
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

    def forked(self) -> None:
        for member in self.members:
            member.drop()

    def _gather(
        self, members: Sequence[Member], command: Request | Callable[[Server], Request], needed: int, deadline: float
    ) -> dict[Member, Any]:
        replies: dict[Member, Any] = {}
        asked: dict[int, _Asked] = {}
        ready = new_poll()
        unasked, lingering, sent_at, original = members, False, now(), deadline
        self._dial_absent(members, needed)
        while True:
            for member in unasked:
                if connection := member.connection:
                    request = command(member.server) if callable(command) else command
                    try:
                        asked[connection.fd] = _Asked(member, connection, request, deadline)
                    except LeaderlibError as error:
                        member.drop(error)
                    else:
                        ready.register(connection.fd, select.POLLIN)
            unasked = unasked and [member for member in unasked if member.dialling]
            enough = len(replies) >= needed
            if not asked and not (unasked and any(not (enough and member.failure) for member in unasked)):
                return replies
            if enough and not lingering:
                deadline, lingering = now() + min(seconds_left(deadline), _PATIENCE), True
            left, started = seconds_left(deadline), now()
            wait = min(left, _DIAL_POLL) if unasked else left
            answering = quick_replies(asked, sent_at, original) or dict(ready.poll(1000 * wait))
            for fd in list(asked if now() > started + HELD_UP else answering):
                member = asked[fd].member
                try:
                    if (reply := asked[fd].reply()) is False:
                        continue
                    replies[member] = reply
                    note_progress(deadline)
                except LeaderlibError as error:
                    member.drop(error)
                del asked[fd]
                ready.unregister(fd)
            if not left and not seconds_left(deadline):
                for member in *unasked, *(each.member for each in asked.values()):
                    member.drop(member.failure or unreachable(str(member.server), TimeoutError()))
                return replies
            for member in unasked:
                member.pick_up()

    def _drop_hung_up(self) -> None:
        """An idle connection has something to read only when the server has closed it."""
        connected = {member.connection.fd: member for member in self.members if member.connection}
        for fd in readable(connected):
            connected[fd].drop()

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
