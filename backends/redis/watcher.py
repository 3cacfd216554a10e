"""Every watch on one server, over one pub/sub connection and one thread."""

from __future__ import annotations

import contextlib
import logging
import select
import socket
import threading
from collections import deque
from collections.abc import Callable

from leaderlib.clock import now
from leaderlib.errors import ConfigError, Unavailable

from .link import Link, Server, pack
from .scripts import Command

log = logging.getLogger("leaderlib")

_QUIET = 1.0  # after so much silence, ask whether the link lives
_PATIENCE = 2.0
_PAUSE = 0.2


class Watcher:
    """Only its thread touches the link, since a TLS socket cannot be shared. The others ring a bell."""

    def __init__(self, prefix: str, locate: Callable[[float], Server]) -> None:
        self._prefix = prefix
        self._locate = locate
        self._wakes: dict[str, Callable[[], None]] = {}
        self._changed: deque[str] = deque()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._bell: tuple[socket.socket, ...] = ()
        self._link: Link | None = None

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._wakes[self._prefix + topic] = wake
        self._tell(self._prefix + topic)

    def unwatch(self, topic: str) -> None:
        if self._wakes.pop(self._prefix + topic, None):
            self._tell(self._prefix + topic)

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            self._ring()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_PAUSE)  # one that is connecting ends by itself

    def abandon(self) -> None:
        """In a forked child, which has the sockets but not the thread."""
        for end in (*self._bell, self._link):
            if end:
                end.close()

    def _tell(self, channel: str) -> None:
        with self._lock:
            if self._stopped.is_set():
                return
            self._changed.append(channel)
            if not self._thread:
                self._bell = socket.socketpair()
                self._bell[1].setblocking(False)
                self._thread = threading.Thread(target=self._run, name="leaderlib-redis-watch", daemon=True)
                self._thread.start()
            self._ring()

    def _ring(self) -> None:
        if self._bell:
            with contextlib.suppress(OSError):  # full, so it is ringing already
                self._bell[1].send(b".")

    def _run(self) -> None:
        warned = False
        while not self._stopped.is_set():
            self._changed.clear()
            try:
                if self._wakes:
                    deadline = now() + _PATIENCE
                    self._link, _ = self._locate(deadline).connect([], deadline)
                    with contextlib.closing(self._link):
                        self._listen(self._link)
            except Unavailable as error:
                log.debug("notifications are interrupted: %s", error)
            except Exception as error:
                if not warned:
                    unexpected = not isinstance(error, ConfigError)
                    log.warning("waiters poll, for want of notifications: %s", error, exc_info=unexpected)
                warned = True
                for wake in list(self._wakes.values()):
                    wake()
            self._stopped.wait(_PAUSE)
        with self._lock:
            self.abandon()

    def _listen(self, link: Link) -> None:
        ready = select.poll()
        for fd in link.fd, self._bell[0].fileno():
            ready.register(fd, select.POLLIN)
        self._changed.extend(list(self._wakes))
        heard, asked = now(), None
        while not self._stopped.is_set():
            commands: list[Command] = []
            while self._changed:
                channel = self._changed.popleft()
                commands.append(("SUBSCRIBE" if channel in self._wakes else "UNSUBSCRIBE", channel))
            if self._wakes and not asked and now() > heard + _QUIET:
                commands.append(("PING",))
            if commands:
                asked = asked or now()
                link.send(b"".join(map(pack, commands)), now() + _PATIENCE)
            for fd, _ in ready.poll(_QUIET * 1000 if self._wakes or asked else None):
                if fd == link.fd:
                    link.receive()
                    heard, asked = now(), None
                    self._deliver(link)
                else:
                    self._bell[0].recv(4096)
            if asked and now() > asked + _PATIENCE:
                raise Unavailable(f"Redis at {link.server.name} has fallen silent")
            if self._locate(now() + _PATIENCE).name != link.server.name:
                return

    def _deliver(self, link: Link) -> None:
        while (reply := link.take()) is not False:
            # The confirmation wakes too, for whatever happened before the subscription was in place.
            if reply[0] in ("message", "subscribe") and (wake := self._wakes.get(reply[1])):
                wake()
