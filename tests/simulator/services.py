"""The service of a history: the real memory store on the virtual clock, which ends sessions in one of three ways."""

import math

from leaderlib.backends.memory import MemoryBackend, Store
from leaderlib.contract import WITNESS_SLACK, NotYet, Survey, overdue_holder


class AnnouncingService(Store):
    """Like etcd: it ends a session by its own clock, and tells the watchers."""

    def __init__(self, world):
        super().__init__(now=lambda: world.scheduler.time)
        self.ttl = world.ttl
        self.forgot_at = -math.inf
        self.renewed_at = {}
        self.on_delete, self.on_store, self.on_forget = [], [], []
        """The checks listen here."""
        self._world = world

    @property
    def has_forgotten(self):
        return self.forgot_at >= 0

    def time_left(self, session):
        """Until the names that the session had may be granted to another."""
        if session not in self.expiries:
            return self.recovery_left()
        return self.renewed_at[session] + self.ttl - self.now()

    def live_sessions(self):
        return [session for session in self.expiries if self.time_left(session) > 0]

    def session_of(self, token):
        entries = (entry for claims in self.claims.values() for entry in claims.values())
        return next((session for session, record in entries if record.token == token), None)

    def renewed(self, session):
        self.renewed_at[session] = self.now()
        self._world.scheduler.after(self.ttl + 1e-9, lambda: self._expire_if_due(session))

    def _expire_if_due(self, session):
        """By itself, the memory store looks for expired sessions only at a request."""
        if self.expiries.get(session, math.inf) <= self.now():
            self.expire(session)

    def expire(self, session):
        self._world.trace.add("service", "session", session, "expires")
        self.end(session)

    def delete(self, key, id):
        if entry := self.claims.get(key, {}).get(id):
            for listener in self.on_delete:
                listener(key.partition("/")[2], entry[1])
        super().delete(key, id)

    def forget(self):
        """Lose everything, as Redis does when it restarts empty. Only the tokens go on, since they follow the clock."""
        for table in self.expiries, self.claims, self.values:
            table.clear()
        self.forgot_at = self.now()
        for listener in self.on_forget:
            listener()
        self.wake(*self.watches)

    def recovery_left(self):
        return self.forgot_at + self.ttl - self.now()

    def describe(self, session, record):
        return record

    def survey(self, evidence):
        return []


class SilentService(AnnouncingService):
    """Like SQLite: nobody is told of an expiry, so a waiter must come back when `expires_in` is over."""

    _is_expiring = False

    def expire(self, session):
        self._is_expiring = True
        super().expire(session)
        self._is_expiring = False

    def wake(self, *topics):
        if not self._is_expiring:
            super().wake(*topics)

    def describe(self, session, record):
        return record._replace(expires_in=self.expiries[session] - self.now())


class WitnessedService(AnnouncingService):
    """Like Redis and PostgreSQL: it does not trust its clock, and acts only on what processes have witnessed."""

    def __init__(self, world):
        super().__init__(world)
        self._generation = 1
        self._age = self.ttl
        self._stamp = 0
        self._stamps = {}

    def renewed(self, session):
        self._stamp += 1
        self.renewed_at[session], self._stamps[session], self.expiries[session] = self.now(), self._stamp, math.inf

    def forget(self):
        self._generation, self._age = self._generation + 1, 0.0
        super().forget()

    def recovery_left(self):
        return self.ttl - self._age

    def describe(self, session, record):
        return record._replace(overdue=self.time_left(session) < -WITNESS_SLACK)

    def survey(self, evidence):
        if witnessed := evidence.get(str(self._generation)):
            self._age = max(self._age, witnessed.age)
            for session in list(self.expiries):
                if self._stamps[session] <= witnessed.expired.get(self.ttl, 0):
                    self.expire(session)
        return [Survey(str(self._generation), self._age, self._stamp, [self.ttl])]


SERVICES = [AnnouncingService, SilentService, WitnessedService]


class Server(MemoryBackend):
    """The service's end of one connection. It carries out each request at the moment it arrives."""

    def open(self, deadline):
        grant = super().open(deadline)
        self.service.renewed(grant.session)
        return grant._replace(recovery=self.ttl)

    def renew(self, session, claims, deadline):
        standing = super().renew(session, claims, deadline)
        self.service.renewed(session)
        return standing

    def survey(self, evidence, deadline):
        return self.service.survey(evidence)

    def claim(self, claim, unless, deadline):
        if not claim.shared and claim.session in self.service.expiries and (left := self.service.recovery_left()) > 0:
            raise NotYet("the service has lost its data", left)
        record = super().claim(claim, unless, deadline)
        if record and record.overdue and record.id != claim.id:
            raise overdue_holder()
        return record

    def store(self, guard, value, deadline):
        if stored := super().store(guard, value, deadline):
            for listener in self.service.on_store:
                listener(guard.key, value)
        return stored

    def _record(self, session, record):
        return self.service.describe(session, record)
