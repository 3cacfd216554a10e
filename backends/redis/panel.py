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
from .link import Link, Server, pack
from .scripts import Command

_PATIENCE = 0.1
"""How long the rest are waited for once a majority has answered. One that takes longer is dropped."""
_REDIAL = 0.5
_DIAL_TIMEOUT = 3.0
_DIAL_POLL = 0.001


class Seat:
    """One server's place on a panel. It connects in a thread, so that a dead server delays no call."""

    def __init__(self, server: Server, admit: Callable[[Server, float], Link]) -> None:
        self.server = server
        self.link: Link | None = None
        self.failure: LeaderlibError | None = None
        """Why it has no link. Such a seat is waited for only when there is no majority without it."""
        self.dialling: Future[Link] | None = None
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
                self.link, self.failure = dialled.result(), None
            except LeaderlibError as error:
                self.failure = error

    def drop(self, failure: LeaderlibError | None = None) -> None:
        if self.link:
            self.link.close()
        self.link, self.failure = None, failure

    def _dial(self, result: Future[Link]) -> None:
        try:
            result.set_result(self._admit(self.server, now() + _DIAL_TIMEOUT))
        except Exception as error:
            result.set_exception(error)


class Panel:
    """One link to each server, for one thread at a time. After an interruption it must be closed."""

    def __init__(self, servers: Sequence[Server], admit: Callable[[Server, float], Link]) -> None:
        self.seats = [Seat(server, admit) for server in servers]
        self.majority = len(servers) // 2 + 1

    def ask(self, command: Command | Callable[[Server], Command], deadline: float) -> dict[Seat, Any]:
        """The replies of at least a majority, to one command or to one for each server."""
        replies = self._gather(self.seats, command, self.majority, deadline)
        if len(replies) < self.majority:
            raise self.shortfall(f"only {len(replies)} of {len(self.seats)} Redis servers answered")
        return replies

    def tell(
        self, seats: Sequence[Seat], command: Command | Callable[[Server], Command], deadline: float
    ) -> dict[Seat, Any]:
        """Ask some servers whose answers can be done without."""
        return self._gather([seat for seat in seats if seat.link], command, 0, deadline)

    def shortfall(self, what: str) -> LeaderlibError:
        failures = [seat.failure for seat in self.seats if seat.failure]
        refusals = [failure for failure in failures if isinstance(failure, ConfigError)]
        if len(self.seats) - len(refusals) < self.majority:
            error: LeaderlibError = type(refusals[0])(str(refusals[0]))
        else:
            error = Unavailable("; ".join([f"{what}, and {self.majority} are needed", *map(str, failures)]))
        error.__cause__ = failures[0].__cause__ if failures else None
        return error

    def close(self) -> None:
        for seat in self.seats:
            seat.drop()
            if seat.dialling:
                seat.dialling.add_done_callback(_hang_up)

    def _gather(
        self, seats: Sequence[Seat], command: Command | Callable[[Server], Command], needed: int, deadline: float
    ) -> dict[Seat, Any]:
        replies: dict[Seat, Any] = {}
        asked: dict[int, tuple[Seat, Link]] = {}
        ready = select.poll()
        unasked, lingering = seats, False
        self._muster(seats, needed)
        while True:
            for seat in unasked:
                if link := seat.link:
                    try:
                        request = pack(command(seat.server) if callable(command) else command)
                        link.send(request, min(deadline, now() + 5 * _PATIENCE))
                    except LeaderlibError as error:
                        seat.drop(error)
                    else:
                        asked[link.fd] = seat, link
                        ready.register(link.fd, select.POLLIN)
            unasked = unasked and [seat for seat in unasked if seat.dialling]
            enough = len(replies) >= needed
            if not asked and not (unasked and any(not (enough and seat.failure) for seat in unasked)):
                return replies
            if enough and not lingering:
                deadline, lingering = min(deadline, now() + _PATIENCE), True
            left = max(deadline - now(), 0)
            for fd, _ in ready.poll(1000 * (min(left, _DIAL_POLL) if unasked else left)):
                seat, link = asked[fd]
                try:
                    link.receive()
                    if (reply := link.take()) is False:
                        continue
                    replies[seat] = reply
                except LeaderlibError as error:
                    seat.drop(error)
                del asked[fd]
                ready.unregister(fd)
            if not left:
                for seat in *unasked, *(seat for seat, _ in asked.values()):
                    seat.drop(seat.failure or unreachable(str(seat.server), TimeoutError()))
                return replies
            for seat in unasked:
                seat.pick_up()

    def _muster(self, seats: Sequence[Seat], needed: int) -> None:
        if absent := [seat for seat in seats if not seat.link]:
            for seat in absent:
                seat.pick_up()
            urgently = sum(bool(seat.link) for seat in seats) < needed
            for seat in absent:
                if not seat.link:
                    seat.dial(urgently=urgently)


def _hang_up(dialled: Future[Link]) -> None:
    if not dialled.exception():
        dialled.result().close()
