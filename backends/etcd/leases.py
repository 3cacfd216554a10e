"""The etcd leases that make up a session: one for its claims and one for its markers, anew in each Raft term."""

from __future__ import annotations

import contextlib
import json
import math
import os
from typing import Any, NamedTuple

from leaderlib.contract import Grant, SessionGone
from leaderlib.errors import ConfigError, Unavailable

from .api import EtcdApi
from .kv import encode

_RECENT_TERMS = 8  # in which `close` looks for the lease of another process


class Lease(NamedTuple):
    """An etcd lease, and the one Raft term in which renewing it counts.

    A leader that stalls and is deposed revokes, when it wakes, every lease that has run out by its own stale books,
    though its successor has been renewing them. It can only revoke those that it knows, so a session takes a new
    lease in each term. Its id is the first one's plus the term, so that any process can work it out.
    """

    id: int
    term: int

    @property
    def ids(self) -> tuple[int, int]:
        """That of the markers' lease, then its own. Renewed in this order, the markers never delay a takeover."""
        return self.id + 2**62, self.id

    @classmethod
    def first(cls, session: str) -> Lease:
        return cls(*map(int, session.split(":")))


class Leases:
    def __init__(self, api: EtcdApi) -> None:
        self._api = api
        self._later_leases: dict[str, Lease] = {}

    def open(self, ttl: float, deadline: float) -> Grant:
        ids = Lease(1 + (int.from_bytes(os.urandom(8)) >> 3), 0).ids
        first, _ = (self._grant(id, ttl, deadline) for id in ids)
        return Grant(f"{ids[1]}:{first['header']['raft_term']}", float(first["TTL"]))

    def current(self, session: str) -> Lease:
        return self._later_leases.get(session) or Lease.first(session)

    def keep_alive(self, lease: Lease, then: tuple[str, str], deadline: float, *, reserve: bool) -> Any:
        """Returns the answer to `then`, a path and a body, which follows in the same round trip."""
        posts = [("lease/keepalive", f'{{"ID":"{id}"}}') for id in lease.ids]
        answers = self._api.pipeline([*posts, then], deadline, reserve=reserve)
        for _ in posts:
            if int(next(answers).get("TTL", 0)) <= 0:
                raise SessionGone
        return next(answers)

    def replace(self, session: str, term: int, ttl: float, deadline: float) -> None:
        lease = Lease(Lease.first(session).id + term, term)
        for id in lease.ids:
            try:
                self._grant(id, ttl, deadline)
            except (Unavailable, ConfigError) as error:
                if "lease already exists" not in str(error):  # else it is the repeat of a grant whose reply was lost
                    raise
        self._later_leases[session] = lease

    def close(self, session: str, deadline: float) -> None:
        first, latest = Lease.first(session), self.current(session)
        reply = self._revoke(latest, deadline)
        reply = reply or self._api.call("kv/range", {"key": encode(f"/{self._api.namespace}/")}, deadline, urgent=True)
        terms = range(int(reply["header"]["raft_term"]), first.term, -1)[:_RECENT_TERMS]
        for lease in (*(Lease(first.id + term, term) for term in terms), first):
            if lease != latest:
                self._revoke(lease, deadline)
        self._later_leases.pop(session, None)

    def _grant(self, id: int, ttl: float, deadline: float) -> Any:
        request = json.dumps({"ID": str(id), "TTL": math.ceil(ttl)})
        return self._api.post("lease/grant", request, deadline, urgent=True, once=True)

    def _revoke(self, lease: Lease, deadline: float) -> Any:
        reply = None
        for id in lease.ids:
            with contextlib.suppress(SessionGone):
                reply = self._api.call("lease/revoke", {"ID": str(id)}, deadline, urgent=True)
        return reply
