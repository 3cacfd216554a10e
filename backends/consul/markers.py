"""Markers keep a successor out after a session has ended early.

Consul ends a session early when its agent leaves or an operator says so, and its lock-delay does not always keep a
successor out: it is checked before the Raft commit, and no snapshot holds it. So a lease also has a *marker*, a key
that no session owns and that a release deletes. Whoever finds a marker with no claim waits out that session's TTL.
"""

from __future__ import annotations

import contextlib
import math
import uuid
from collections.abc import Sequence
from typing import Any

from leaderlib import records
from leaderlib.clock import now

from ..transport.observations import Observations
from .api import ConsulApi
from .kv import beside, decode, encode, operation

LONGEST_LOCK_DELAY = 60
"""Consul silently cuts a longer one, so no session's TTL counts for more."""
_REMEMBERED_SESSIONS = 1000


class Markers:
    """This process's wait for the markers that it has seen without their claims."""

    def __init__(self, api: ConsulApi) -> None:
        self._api = api
        self._observations = Observations()
        self._ended: set[str] = set()
        self._sweep_at = 0.0

    def lapses_in(self, marker: Any, deadline: float) -> float:
        """For a marker that was seen without its claim. Once its session has ended, one observation serves for all."""
        session, ttl = _owner(marker)
        if session not in self._ended:
            if not session or self._api.has_session(session, deadline):
                return self._observations.lapses_in(marker["Key"], ttl, marker["ModifyIndex"])
            if len(self._ended) > _REMEMBERED_SESSIONS:
                self._ended.clear()
            self._ended.add(session)
        return self._observations.lapses_in(session, ttl)

    def wait_for(self, marker: Any, deadline: float) -> float:
        """Like `lapses_in`. It leaves what remains on the marker, so that callers who each give up early add up."""
        left = self.lapses_in(marker, deadline)
        session, ttl = _owner(marker)
        if session in self._ended and 0 < left < ttl - 1:
            shorter = mark(beside(marker["Key"], "claim"), session, math.ceil(left * 10) / 10, marker["ModifyIndex"])
            self._api.transact([shorter], deadline)
        return left

    def sweep_if_due(self, interval: float, deadline: float) -> None:
        """Wait out dead sessions on behalf of later callers, and clear their markers away."""
        if now() < self._sweep_at:
            return
        self._sweep_at = now() + interval
        paths = set(self._api.listing("?keys", deadline, urgent=True))
        self._sweep_at += len(paths) / 100  # caps the cost in a large namespace
        if any(_is_marker(path) and beside(path, "claim") not in paths for path in paths):
            self.clear_lapsed(self._api.entries(deadline), deadline)

    def sweep_soon(self) -> None:
        self._sweep_at = 0.0

    def clear_lapsed(self, entries: Sequence[Any], deadline: float) -> None:
        """`entries` are the namespace's, as of one moment."""
        paths = {entry["Key"] for entry in entries}
        left = [each for each in entries if _is_marker(each["Key"]) and beside(each["Key"], "claim") not in paths]
        self._api.delete_all([marker for marker in left if self.lapses_in(marker, deadline) <= 0], deadline)


def mark(claim_path: str, session: str, ttl: float, replacing: int) -> object:
    """The operation that writes a marker, over the one with the index `replacing`, or where there is none."""
    owner = f'{{"v":1,"session":"{session}","ttl":{ttl or LONGEST_LOCK_DELAY}}}'
    # Without the flags, an equal value would keep its index, which must be the claim's token.
    return operation("cas", beside(claim_path, "marker"), Value=encode(owner), Index=replacing, Flags=replacing)


def unmark(claim_path: str, token: int) -> object:
    """The operation that deletes the marker of one grant."""
    return operation("delete-cas", beside(claim_path, "marker"), Index=token)


def is_marker_of(entry: Any, session: str) -> bool:
    return _is_marker(entry["Key"]) and _owner(entry)[0] == session


def _is_marker(path: str) -> bool:
    return path.endswith("/marker") and path.count("/") == 3


def _owner(marker: Any) -> tuple[str, float]:
    """A marker's session and TTL. One that cannot be read is waited out for the longest that there is."""
    with contextlib.suppress(records.Unreadable, ValueError):
        fields = records.read(decode(marker), session=str, ttl=(int, float))
        if 0 < fields["ttl"] <= LONGEST_LOCK_DELAY:
            return str(uuid.UUID(fields["session"])), float(fields["ttl"])
    return "", LONGEST_LOCK_DELAY
