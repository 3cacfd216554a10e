"""Every watch on one server, over one pub/sub connection. Only the watcher's thread touches it, as TLS demands."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from leaderlib.clock import now

from ..transport.failures import unreachable
from ..transport.watcher import Watcher
from .connection import Connection, Server, pack
from .scripts import Command

_BEAT = 1.0
_PATIENCE = 2.0


class Subscriber:
    def __init__(self, prefix: str, locate: Callable[[float], Server]) -> None:
        self.watcher = Watcher(self._serve)
        self._prefix = prefix
        self._locate = locate
        self._connection: Connection | None = None

    def forked(self) -> None:
        self.watcher.abandon()
        self.watcher = Watcher(self._serve)
        if self._connection:
            self._connection.close()

    def _serve(self, watcher: Watcher) -> None:
        deadline = now() + _PATIENCE
        self._connection, _ = self._locate(deadline).connect([], deadline)
        with contextlib.closing(self._connection) as connection:
            self._listen(watcher, connection)

    def _listen(self, watcher: Watcher, connection: Connection) -> None:
        subscribed: set[str] = set()
        next_beat, asked = now() + _BEAT, None
        while not watcher.stopped and self._locate(now() + _PATIENCE).name == connection.server.name:
            fresh = watcher.take_fresh()
            subscribed |= fresh
            commands: list[Command] = [("SUBSCRIBE", self._prefix + topic) for topic in fresh]
            if now() >= next_beat:
                ended = subscribed.difference(watcher.topics.copy())
                subscribed -= ended
                commands += [("UNSUBSCRIBE", self._prefix + topic) for topic in ended]
                commands.append(("PING",))  # finds out a silent server
                next_beat = now() + _BEAT
            if commands:
                asked = asked or now()
                connection.send(b"".join(map(pack, commands)), now() + _PATIENCE)
            watcher.sleep(next_beat - now() if subscribed else None, connection.fd)
            connection.receive()
            while (reply := connection.take()) is not False:
                asked = None
                # The confirmation wakes too, for whatever happened before the subscription was in place.
                if reply[0] in ("message", "subscribe"):
                    watcher.wake([reply[1].removeprefix(self._prefix)])
            if asked and now() > asked + _PATIENCE:
                raise unreachable(str(connection.server), TimeoutError())
