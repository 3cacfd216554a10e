"""PostgreSQL: sessions and claims are rows, and a session ends by a release or on a witness's evidence.

Advisory locks would die with a connection that the holder may still believe in. Here they only order transactions.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Self

from leaderlib.contract import (
    Backend,
    Claim,
    Evidence,
    Finding,
    Grant,
    NotYet,
    Record,
    SessionGone,
    Silence,
    Survey,
    overdue_holder,
)
from leaderlib.durations import seconds
from leaderlib.errors import ConfigError
from leaderlib.url import Url

from .. import restart_guard
from ..transport.claims import need_own_connection
from . import statements
from .connection import Row
from .database import Database, Parameters
from .diagnosis import diagnose
from .generations import RAISE_AGE, RECORD_SILENCE, Generation, Generations, generation_of, offset_of
from .pool import Pool, Priority
from .watches import Watches


class PostgreSQLBackend(Backend):
    _watches: Watches

    def __init__(self, url: Url) -> None:
        self._pool = Pool(url, "schema", "restart_guard")
        self._database = Database(self._pool, url.options.get("schema", "public"))
        chosen = url.options.get("restart_guard", restart_guard.DEFAULT)
        try:
            guard = seconds(chosen, "restart_guard", least=restart_guard.SHORTEST, most=restart_guard.LONGEST)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        self._generations = Generations(self._database, guard)

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def bind(self, namespace: str, ttl: float) -> None:
        super().bind(namespace, ttl)
        self._start()

    def open(self, deadline: float) -> Grant:
        generation = self._generations.latest or self._generations.current(deadline, Priority.URGENT)
        while True:
            session = generation.new_session()
            fields = {"session": session, "generation": generation.id, "ttl": f"{self.ttl:f} seconds"}
            if self._database.write(statements.OPEN + statements.SWEEP, fields, deadline, priority=Priority.URGENT)[0]:
                # A standby may miss every trace of this session, so its successor can only wait for the guard.
                guard = self._generations.guard
                warning = restart_guard.warning(restart_guard.mismatch(guard, self.ttl, generation.guard))
                return Grant(session, self.ttl, recovery=guard, warning=warning)
            generation = self._generations.current(deadline, Priority.URGENT)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        if not (reserve := need_own_connection(claims)):
            self._pool.unreserve()
        priority = Priority.RESERVED if reserve else Priority.URGENT
        _, ((standing,),) = self._write_as(session, statements.RENEW, statements.STANDING, {}, deadline, priority)
        return set(standing.split())

    def survey(self, evidence: Mapping[str, Evidence], deadline: float) -> Sequence[Survey]:
        while not (row := self._database.read(statements.SURVEY, {}, deadline, priority=Priority.URGENT)[0])[0]:
            self._generations.current(deadline, Priority.URGENT)
        generation = Generation.parse(row[0])
        sessions = [(float(ttl), oldest, newest) for ttl, oldest, newest in json.loads(row[1] or "[]")]
        age, expired, witnessed = evidence.get(generation.era) or Evidence(0, {})
        silence = _next_silence(generation.silence, witnessed, *json.loads(row[2]))
        writes = ""
        if any(oldest <= expired.get(ttl, -1) for ttl, oldest, _ in sessions):
            writes += statements.EXPIRE
        if generation.wait_left and age > generation.age:
            writes += RAISE_AGE
        if silence != generation.silence:
            writes += RECORD_SILENCE
        if writes:
            fields = {"generation": generation.id, "era": generation.era, "age": f"{age:f}"}
            fields |= {"expired": json.dumps(dict(expired)), "silence": json.dumps(silence)}
            self._database.write(writes, fields, deadline, priority=Priority.URGENT)
        stamp = max((newest for *_, newest in sessions), default=0)
        return [Survey(generation.era, generation.age, stamp, [ttl for ttl, *_ in sessions], silence)]

    def close(self, session: str, deadline: float) -> None:
        self._database.write(statements.CLOSE, {"session": session}, deadline, priority=Priority.URGENT)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        generation = self._generations.latest
        if not generation or generation.wait_left or generation.id != generation_of(claim.session):
            generation = self._check_generation(claim.session, deadline, Priority.ORDINARY)
        waiting = bool(generation.wait_left) and not claim.shared
        fields = self._row_key(claim) | {
            "namespace": self.namespace,
            "key": claim.key,
            "data": claim.data,
            "unless": unless and self._hash(unless),
            "waiting": waiting,
        }
        *_, ((won,),), rows = self._write_as(claim.session, statements.CLAIM, statements.HOLDER, fields, deadline)
        holder = _record(rows[0]) if rows else None
        # The holder on record from an earlier generation may be long gone.
        if waiting and not (holder and holder.id == claim.id):
            raise NotYet(f"{generation.cause}, so earlier leases must run out first", generation.wait_left)
        if not holder:
            return None
        self._watches.learn(claim.key, [holder.id])
        if holder.id != claim.id and holder.overdue:
            raise overdue_holder()
        if holder.id == claim.id and not won:  # an earlier try made it, whose commit may not have reached the standby
            confirmed = self._database.write(statements.CONFIRM, fields | {"generation": generation.id}, deadline)[0]
            return holder if confirmed else None
        return holder

    def release(self, claim: Claim, deadline: float) -> None:
        self._database.write(statements.RELEASE, self._row_key(claim), deadline)

    def read(self, key: str, deadline: float) -> list[Record]:
        rows = self._database.read(statements.READ, {"hash": self._hash(key)}, deadline)
        records = [_record(row) for row in rows]
        self._watches.learn(key, (record.id for record in records))
        return records

    def load(self, key: str, deadline: float) -> str | None:
        rows = self._database.read(statements.LOAD, {"hash": self._hash(key)}, deadline)
        return rows[0][0] if rows else None

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        fields = {"hash": self._hash(guard.key), "id": guard.id, "generation": generation_of(guard.session)}
        for _ in range(2):
            while rows := self._database.read(statements.GUARD_VERSION, fields, deadline):
                change = {"version": rows[0][0], "value": value}
                if self._database.write(statements.STORE, fields | change, deadline)[0]:
                    return True
            self._generations.current(deadline)  # perhaps the server has only restarted
        return False

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        rows = self._database.read(statements.KEYS, {"namespace": self.namespace, "prefix": f"{kind}/"}, deadline)
        return [key for (key,) in rows]

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._watches.watcher.add(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._watches.watcher.remove(topic)

    def resume_watches(self) -> None:
        self._watches.watcher.resume()

    def diagnose(self, deadline: float) -> list[Finding]:
        connection = self._pool.connect(deadline)
        self._pool.discard(connection)
        waiters = Finding("waiters", "poll, because of a pooler" if connection.pooled else "are notified")
        return [*diagnose(self._database, self._generations, self.ttl, deadline), waiters]

    def disconnect(self) -> None:
        watcher = self._watches.watcher
        self._start()
        watcher.stop()
        self._pool.disconnect()

    def forked(self) -> None:
        self._pool.forked()
        self._watches.watcher.abandon()
        self._start()

    def _start(self) -> None:
        self._watches = Watches(self._pool, self._database, self._hash, self.ttl)

    def _hash(self, key: str) -> str:
        return hashlib.sha256(f"{self.namespace}/{key}".encode()).hexdigest()[:40]

    def _row_key(self, claim: Claim) -> dict[str, object]:
        return {"hash": self._hash(claim.key), "seat": claim.id if claim.shared else "", "id": claim.id}

    def _write_as(
        self,
        session: str,
        script: str,
        then: str,
        fields: Parameters,
        deadline: float,
        priority: Priority = Priority.ORDINARY,
    ) -> list[list[Row]]:
        """Run a script that ends with no rows unless the session stands and the record of its generation is current."""
        fields = {**fields, "session": session, "generation": generation_of(session)}
        answers = self._database.write(script, fields, deadline, then=then, priority=priority)
        if not answers[-2]:  # perhaps the server has only restarted
            self._check_generation(session, deadline, priority)
            answers = self._database.write(script, fields, deadline, then=then, priority=priority)
        if not answers[-2]:
            raise SessionGone
        return answers

    def _check_generation(self, session: str, deadline: float, priority: Priority) -> Generation:
        # A rewind may have brought back claims that the session has released, so it cannot go on.
        if (generation := self._generations.current(deadline, priority)).id != generation_of(session):
            raise SessionGone
        return generation


def _next_silence(recorded: Silence, witnessed: Silence, first_overdue: int | None, last_overdue: int) -> Silence:
    if first_overdue is None:
        return recorded
    if first_overdue > recorded.stamp:
        return Silence(last_overdue)
    return max(recorded, witnessed) if witnessed.stamp == recorded.stamp else recorded


def _record(row: Row) -> Record:
    id, token, data, session, expires_in = row
    return Record(id, int(token) + offset_of(session), data, float(expires_in) if expires_in else None, not expires_in)
