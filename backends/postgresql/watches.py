"""Waking waiters: by LISTEN, or behind a pooler by polling."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

import psycopg

from leaderlib.clock import now
from leaderlib.errors import Unavailable

from ..transport.watcher import Watcher
from . import statements
from .connection import Connection
from .database import Database
from .pool import Pool

_POLL = 0.025


class Watches:
    def __init__(self, pool: Pool, database: Database, hash_of: Callable[[str], str], ttl: float) -> None:
        self.watcher = Watcher(self._serve)
        self._pool = pool
        self._database = database
        self._hash = hash_of
        self._ttl = ttl
        self._known: dict[str, set[str]] = {}
        self._knowing = threading.Lock()

    def _serve(self, watcher: Watcher) -> None:
        connection = self._pool.connect(now() + 5)
        try:
            # A pooler would leave the LISTEN on a server connection that it then lends to others.
            if not connection.pooled:
                return self._listen(watcher, connection)
        except psycopg.Error as error:
            raise Unavailable(f"PostgreSQL stopped notifying ({error})") from error
        finally:
            self._pool.discard(connection)
        return self._poll(watcher)

    def _listen(self, watcher: Watcher, connection: Connection) -> None:
        channels: dict[str, str] = {}
        beat, next_beat = max(self._ttl / 5, 1), 0.0
        while not watcher.stopped:
            fresh = watcher.take_fresh()
            new = {self._hash(key): key for key in map(_key, fresh)}
            script = "".join(f'LISTEN "{channel}";' for channel in new.keys() - channels.keys())
            channels |= new
            if now() >= next_beat:  # channels linger until then, as a contended key is watched again and again
                wanted = set(map(_key, watcher.topics.copy()))
                for channel in [channel for channel, key in channels.items() if key not in wanted]:
                    script += f'UNLISTEN "{channel}";'
                    del channels[channel]
                script += "SELECT"  # finds out a silent server
                next_beat = now() + beat
            if script:
                self._pool.run_on(connection, script, now() + beat)
            for channel, seat in connection.notifications():
                if key := channels.get(channel):
                    fresh.update((key, f"{key}/{seat}"))
            watcher.wake(fresh)
            watcher.sleep(next_beat - now() if channels else None, connection.socket)

    def _poll(self, watcher: Watcher) -> None:
        """One query for all topics. It wakes those that differ from what this process last learned of them."""
        while not watcher.stopped:
            started = now()
            changed = watcher.take_fresh()
            keys = {self._hash(key): key for key in map(_key, watcher.topics.copy())}
            with self._knowing:
                before, self._known = self._known, {key: set() for key in keys.values()}
            found: dict[str, set[str]] = {key: set() for key in keys.values()}
            hashes = f"{{{','.join(keys)}}}"
            for hashed, name in self._database.read(statements.POLL, {"hashes": hashes}, now() + 2) if keys else ():
                found[keys[hashed]].add(name)
            for key, names in found.items():
                self.learn(key, names)
                if names != (earlier := before.get(key, set())):
                    changed.update([key], (f"{key}/{name}" for name in earlier - names))
            watcher.wake(changed)
            watcher.sleep(max(_POLL, 10 * (now() - started)) if keys else None)

    def learn(self, key: str, names: Iterable[str]) -> None:
        """Note records that a caller is shown. One that came and went between two polls would else wake nobody."""
        with self._knowing:
            if key in self._known:
                self._known[key].update(names)


def _key(topic: str) -> str:
    return "/".join(topic.split("/")[:2])
