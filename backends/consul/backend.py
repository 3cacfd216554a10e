"""A claim is a key locked by a session, and a token is that key's create index."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self

from leaderlib.clock import now
from leaderlib.contract import Backend, Claim, Evidence, Finding, Grant, NotYet, Record, SessionGone, Survey
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Url

from ..transport.claims import is_lease, need_own_connection
from ..transport.http_connection import Reply
from ..transport.streams import Streams
from . import dev_mode
from .api import ConsulApi
from .kv import OPERATIONS, batches, beside, decode, deletion, encode, operation, quote, record_of, topics_of
from .markers import LONGEST_LOCK_DELAY, Markers, is_marker_of, mark, unmark
from .watches import follow

_FEW_CLAIMS = 4 * OPERATIONS  # beyond this, one listing is quicker than a check of each


class ConsulBackend(Backend):
    """Under `<namespace>/<key>/` stand `claim` (exclusive), `claim/<id>` (shared), `marker` and `value`."""

    def __init__(self, url: Url) -> None:
        self._api = ConsulApi(url)
        self._granted_ttl = 0
        self._grants_from = 0.0
        self.forked()

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def bind(self, namespace: str, ttl: float) -> None:
        super().bind(namespace, ttl)
        self._api.namespace = namespace

    def open(self, deadline: float) -> Grant:
        ttl = math.ceil(min(self.ttl, LONGEST_LOCK_DELAY))
        reply = self._create_session(ttl, deadline)
        if minimum := re.search(r"must be between \[(?:(\d+)h)?(?:(\d+)m)?([\d.]+)s", reply.text):
            hours, minutes, seconds = map(float, minimum.groups("0"))
            ttl = math.ceil(3600 * hours + 60 * minutes + seconds)
            reply = self._create_session(ttl, deadline)
        session, ttl = self._api.field(reply, "ID"), min(ttl, LONGEST_LOCK_DELAY)
        self._granted_ttl = max(self._granted_ttl, ttl)
        if not dev_mode.is_dev(self._api.request("GET", "agent/self", deadline, urgent=True)):
            return Grant(session, ttl)
        warning = f"{self._api.http.name} runs with -dev, so a restart starts its tokens again: give it a data_dir"
        # No session outlives a restart, so this is the place to notice one.
        self._grants_from = now() + dev_mode.RESTART_GUARD - dev_mode.uptime(self._api, deadline)
        return Grant(session, ttl, recovery=dev_mode.RESTART_GUARD, warning=warning)

    def _create_session(self, ttl: int, deadline: float) -> Reply:
        session = {
            "Name": f"leaderlib {self.namespace}",
            "TTL": f"{ttl}s",
            "Behavior": "delete",
            # Release 0.1.0 reads no markers, so only this keeps it out after a session has ended early.
            "LockDelay": f"{min(ttl, LONGEST_LOCK_DELAY)}s",
            # The default check would end the session when its agent fails, though another agent can renew it.
            "Checks": [],
            "NodeChecks": [],
        }
        return self._api.request("PUT", "session/create", deadline, session, urgent=True)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        # A deposed leader still takes renewals, so a consistent read must follow.
        checked = list(batches(claims)) if len(claims) <= _FEW_CLAIMS else []
        reads: list[tuple[str, str, object]] = [
            ("PUT", "txn?consistent", [operation("check-index", self._path(each), Index=each.token) for each in batch])
            for batch in checked
        ]
        if not claims:
            reads.append(("GET", f"session/info/{session}?consistent", None))
        requests = [("PUT", f"session/renew/{session}", None), *reads]
        renewed, *proofs = self._api.pipeline(requests, deadline, reserve=need_own_connection(claims))
        self._check_renewed(renewed, session, deadline)
        if not claims and not self._api.parse(proofs[0]):
            raise SessionGone
        if len(claims) > _FEW_CLAIMS:
            return [record_of(entry).id for entry in self._api.entries(deadline) if entry.get("Session") == session]
        standing: list[str] = []
        for number, batch in enumerate(checked):
            _, errors = self._api.outcome(proofs[number])
            standing += [c.id for n, c in enumerate(batch) if n not in errors or self._find(c, deadline, urgent=True)]
        return standing

    def _check_renewed(self, reply: Reply, session: str, deadline: float) -> None:
        if reply.status == 404 and session.encode() in reply.body:
            # A server that restarts and is elected at once denies every session until it has replayed its log.
            if self._api.has_session(session, deadline, urgent=True):
                raise self._api.http.unavailable(reply, "its new leader was not ready")
            raise SessionGone
        if reply.status != 200 or not isinstance(reply.json(), list) or session.encode() not in reply.body:
            raise self._api.error(reply)

    def survey(self, evidence: Mapping[str, Evidence], deadline: float) -> Sequence[Survey]:
        with contextlib.suppress(Unavailable, ConfigError):
            self._markers.sweep_if_due(self._granted_ttl, deadline)
        return ()

    def close(self, session: str, deadline: float) -> None:
        entries = self._api.entries(deadline)
        markers = [entry for entry in entries if is_marker_of(entry, session)]
        # Keys that are deleted before the session ends escape the lock-delay.
        self._api.delete_all(markers + [entry for entry in entries if entry.get("Session") == session], deadline)
        reply = self._api.request("PUT", f"session/destroy/{session}", deadline, urgent=True)
        if reply.status != 200 or reply.json() is not True:
            raise self._api.error(reply)
        with contextlib.suppress(Unavailable, ConfigError):  # a brief process may never have a second sweep
            self._markers.clear_lapsed([entry for entry in entries if not is_marker_of(entry, session)], deadline)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        if (left := self._grants_from - now()) > 0 and is_lease(claim):
            raise NotYet("this -dev Consul has just started empty, and a lease from before may still be valid", left)
        return self._claim(claim, unless, 0, deadline)

    def _claim(self, claim: Claim, unless: str | None, marker_index: int, deadline: float) -> Record | None:
        """`marker_index` is that of a marker that has been waited out, or 0 to demand that there is none."""
        path = self._path(claim)
        operations = [
            operation("check-not-exists", path),  # `lock` alone would let a session take its own key twice
            operation("lock", path, Value=encode(claim.data), Session=claim.session),
        ]
        if leased := is_lease(claim):
            operations.append(mark(path, claim.session, self._granted_ttl, marker_index))
        if unless and not claim.shared:
            operations.append(operation("check-not-exists", f"{self.namespace}/{unless}/claim"))
        results, errors = self._api.transact(operations, deadline, once=True)
        if not errors:
            return Record(claim.id, results[0]["KV"]["CreateIndex"], claim.data)
        if "invalid session" in errors.get(1, ""):
            raise SessionGone
        if 0 in errors:
            entries = self._api.get(f"kv/{quote(path)}?consistent", deadline)
            return record_of(entries[0]) if entries else None
        delayed = "lock delay" in errors.get(1, "")
        if leased and (delayed or 2 in errors):
            # One transaction, or the marker could be that of a new holder.
            look = [operation("check-not-exists", path), operation("get", beside(path, "marker"))]
            found, changed = self._api.transact(look, deadline)
            if 0 in changed:  # a claim that won the race with the lock-delay, and perhaps this one
                entries = self._api.get(f"kv/{quote(path)}?consistent", deadline)
                return record_of(entries[0]) if entries else None
            if found and self._markers.wait_for(found[0]["KV"], deadline) > 0:
                delayed = True
            elif found and not delayed and not marker_index:
                self._markers.sweep_soon()  # so that no other process need wait for that session's other names
                return self._claim(claim, unless, found[0]["KV"]["ModifyIndex"], deadline)
        if delayed:
            # Consul neither says when its lock-delay ends nor wakes a blocking query then.
            raise NotYet("the last holder's Consul session ended without a release, so its TTL must pass", 0.25)
        return None

    def release(self, claim: Claim, deadline: float) -> None:
        path, leased = self._path(claim), is_lease(claim)
        if claim.token:
            operations = [
                operation("check-session", path, Session=claim.session),
                operation("delete-cas", path, Index=claim.token),
                *([unmark(path, claim.token)] if leased else []),
            ]
            if not self._api.transact(operations, deadline)[1]:
                return
        entry = self._find(claim, deadline)
        if leased and (token := entry["CreateIndex"] if entry else claim.token):
            self._api.transact([unmark(path, token)], deadline)  # by itself: the claim may be gone or have no marker
        if entry:
            self._api.transact([deletion(entry)], deadline)

    def read(self, key: str, deadline: float) -> list[Record]:
        return [record_of(entry) for entry in self._api.listing(f"{key}/claim?recurse", deadline)]

    def load(self, key: str, deadline: float) -> str | None:
        entries = self._api.get(f"kv/{quote(f'{self.namespace}/{key}')}/value?consistent", deadline)
        return decode(entries[0]) if entries else None

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        path = self._path(guard)
        while True:
            listed = self._api.listing(f"{guard.key}/?recurse", deadline, certain=True)
            entries = {entry["Key"]: entry for entry in listed}
            if path not in entries or record_of(entries[path]).id != guard.id:
                return False
            # The swap fails a write that lands late. Without the flags, an equal value would keep its index.
            index = entries.get(beside(path, "value"), {}).get("ModifyIndex", 0)
            operations = [
                operation("check-index", path, Index=entries[path]["ModifyIndex"]),
                operation("cas", beside(path, "value"), Value=encode(value), Index=index, Flags=index),
            ]
            if not self._api.transact(operations, deadline)[1]:
                return True

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        return {topics_of(path)[0] for path in self._api.listing(f"{kind}/?keys", deadline)}

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._streams.watch(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._streams.unwatch(topic)

    def resume_watches(self) -> None:
        self._streams.resume()

    def diagnose(self, deadline: float) -> list[Finding]:
        reply = self._api.request("GET", "status/peers", deadline)
        if reply.status != 200 or not isinstance(peers := reply.json(), list):
            raise self._api.error(reply)
        findings = [Finding("servers", str(len(peers)))]
        reply = self._api.request("GET", "agent/self", deadline)
        if reply.status == 403:
            result = "unknown, as is the version: the token may not read the agent, which may be a -dev one"
            return [*findings, Finding("storage", result, 'run doctor with a token that has read on agent_prefix ""')]
        findings.append(Finding("version", f"Consul {self._api.field(reply, 'Config')['Version']}"))
        if dev_mode.is_dev(reply):
            result = "in memory (-dev): a restart forgets the jobs' history and starts the tokens again"
            findings.append(Finding("storage", result, "run servers with a data_dir"))
        return findings

    def disconnect(self) -> None:
        self._streams.close()
        self._api.http.disconnect()

    def forked(self) -> None:
        self._api.http.forked()
        self._streams = Streams(partial(follow, self._api))
        self._markers = Markers(self._api)

    def _path(self, claim: Claim) -> str:
        path = f"{self.namespace}/{claim.key}/claim"
        return f"{path}/{claim.id}" if claim.shared else path

    def _find(self, claim: Claim, deadline: float, *, urgent: bool = False) -> Any:
        """The claim's entry, if it stands."""
        entries = self._api.get(f"kv/{quote(self._path(claim))}?consistent", deadline, urgent=urgent)
        return entries[0] if entries and record_of(entries[0]).id == claim.id else None
