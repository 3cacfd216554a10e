"""A session is an etcd lease, a claim is a key bound to it, and a token is that key's create revision."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Self

from leaderlib.contract import Backend, Claim, Finding, Grant, Record
from leaderlib.errors import Unavailable
from leaderlib.url import Url

from ..transport.batches import Batches
from ..transport.claims import is_lease, need_own_connection
from ..transport.streams import Streams
from .api import EtcdApi
from .diagnosis import diagnose
from .kv import (
    ABSENT,
    DELETE,
    PUT,
    READ,
    UNCHANGED,
    decode,
    encode,
    entries_of,
    has_claim,
    has_id,
    prefix,
    record_of,
    records_of,
    topics_of,
    transaction,
)
from .leases import Lease, Leases
from .markers import Markers
from .watches import follow

_OPERATIONS = 64  # claims in one transaction, each with its marker; etcd allows 128 operations by default
_BATCHED_BYTES = 16_000  # so that a full batch stays under the 1.5 MiB of a request


class EtcdBackend(Backend):
    """Under `/<namespace>/<key>/` stand `claim` (exclusive), `claim/<id>` (shared), `marker` and `value`."""

    def __init__(self, url: Url) -> None:
        self._api = EtcdApi(url)
        self._granted_ttl = 0
        self.forked()

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def bind(self, namespace: str, ttl: float) -> None:
        super().bind(namespace, ttl)
        self._api.namespace = namespace

    def open(self, deadline: float) -> Grant:
        grant = self._leases.open(self.ttl, deadline)
        self._granted_ttl = max(self._granted_ttl, int(grant.ttl))
        return grant

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        lease = self._leases.current(session)
        reserve = need_own_connection(claims)
        standing, doubtful = self._sift(lease, claims, deadline, reserve)
        keys = [encode(self._path(claim)) for claim in doubtful] or [encode(f"/{self.namespace}/")]
        for start in range(0, len(keys), _OPERATIONS):
            reads = transaction(success=[READ % key for key in keys[start : start + _OPERATIONS]])
            if start:
                proof = self._api.post("kv/txn", reads, deadline, urgent=True)
            else:  # a keep-alive bypasses Raft and says nothing of the keys, so a linearizable read must follow
                proof = self._leases.keep_alive(lease, ("kv/txn", reads), deadline, reserve=reserve)
            entries = entries_of(proof)
            standing += [record_of(entry).id for entry in entries]
            if (term := int(proof["header"]["raft_term"])) != lease.term:
                self._leases.replace(session, term, self.ttl, deadline)
                # The next renewal lists every claim that was sent with the old lease, and moves them.
                raise Unavailable(
                    f"{self._api.http.name} changed its leader, so a deposed one may have taken the renewal"
                )
            self._move(entries, doubtful, lease, deadline, urgent=True)
        return standing

    def _sift(
        self, lease: Lease, claims: Sequence[Claim], deadline: float, reserve: bool
    ) -> tuple[list[str], Sequence[Claim]]:
        """The ids that the lease's own list of keys vouches for, and the claims that must be read."""
        if len(claims) <= _OPERATIONS:
            return [], claims
        listing = "lease/timetolive", json.dumps({"ID": str(lease.id), "keys": True})
        (bound,) = self._api.pipeline([listing], deadline, reserve=reserve)
        listed = {decode(key) for key in bound.get("keys", ())}
        paths = [self._path(claim) for claim in claims]
        claimants = Counter(paths)  # the list does not say which of two claims has a key, and it may lag
        standing, doubtful = [], []
        for claim, path in zip(claims, paths, strict=True):
            if claim.token and path in listed and claimants[path] == 1:
                standing.append(claim.id)
            else:
                doubtful.append(claim)
        return standing, doubtful

    def _move(
        self, entries: Sequence[Any], claims: Sequence[Claim], lease: Lease, deadline: float, *, urgent: bool = False
    ) -> None:
        """Bind to `lease` those of the entries that are of these claims and on an earlier one. Tokens stay."""
        # Two claims may name one key, and a transaction may put it only once.
        behind = {entry["key"]: entry for entry in entries if entry.get("lease") != str(lease.id)}.values()
        by_id = {claim.id: claim for claim in claims} if behind else {}
        ours = [(entry, claim) for entry in behind if (claim := by_id.get(record_of(entry).id))]
        if not ours:
            return
        compare = [{"key": e["key"], "target": "CREATE", "create_revision": e["create_revision"]} for e, _ in ours]
        puts = [{"request_put": {"key": e["key"], "lease": str(lease.id), "ignore_value": True}} for e, _ in ours]
        marks = [self._markers.mark(claim, lease, self._granted_ttl) for _, claim in ours if is_lease(claim)]
        request = {"compare": compare, "success": [*puts, *map(json.loads, marks)]}
        if not self._api.call("kv/txn", request, deadline, urgent=urgent).get("succeeded"):
            raise Unavailable(f"{self._api.http.name} changed its leader, and a claim went before it could be moved")

    def close(self, session: str, deadline: float) -> None:
        self._leases.close(session, deadline)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        key, lease = encode(self._path(claim)), self._leases.current(claim.session)
        keys, puts = [key], [PUT % (key, encode(claim.data), lease.id)]
        if is_lease(claim):
            keys.append(self._markers.key(claim))
            puts.append(self._markers.mark(claim, lease, self._granted_ttl))
        free = [ABSENT % each for each in keys]
        if unless and not claim.shared:  # seldom lost, and a branch takes time to parse
            free.append(ABSENT % encode(f"/{self.namespace}/{unless}/claim"))
            outcome = self._write(key, ",".join(free), ",".join(puts), deadline) or {}
        else:
            body = transaction(compare=free, success=puts, failure=[READ % each for each in keys])
            outcome = self._api.post("kv/txn", body, deadline, once=True)
        if outcome.get("succeeded") and lease == self._leases.current(claim.session):
            return Record(claim.id, int(outcome["header"]["revision"]), claim.data)
        if "responses" not in outcome or outcome.get("succeeded"):
            outcome = self._api.post("kv/txn", transaction(success=[READ % each for each in keys]), deadline)
        if not (entries := entries_of(outcome)):
            return None
        if entries[0]["key"] != key:
            self._markers.wait_out(entries[0], deadline)
            return None
        # A claim that landed late, on an earlier lease, may have been missed by the renewal that moved the others.
        self._move(entries[:1], [claim], self._leases.current(claim.session), deadline)
        return record_of(entries[0])

    def release(self, claim: Claim, deadline: float) -> None:
        key = encode(self._path(claim))
        if not is_lease(claim):
            self._write(key, has_claim(key, claim), DELETE % key, deadline)
            return
        marker = self._markers.key(claim)
        if not self._write(key, has_claim(key, claim), f"{DELETE % key},{DELETE % marker}", deadline):
            self._write(key, has_id(marker, claim.id), DELETE % marker, deadline)

    def _write(self, key: str, condition: str, operation: str, deadline: float) -> Any:
        if len(condition) + len(operation) > _BATCHED_BYTES:
            return self._api.transact([(condition, operation)], deadline)
        return self._batches.write(key, (condition, operation), deadline)

    def read(self, key: str, deadline: float) -> list[Record]:
        return records_of(self._api.call("kv/range", prefix(f"/{self.namespace}/{key}/claim"), deadline))

    def load(self, key: str, deadline: float) -> str | None:
        found = self._api.call("kv/range", {"key": encode(f"/{self.namespace}/{key}/value")}, deadline)
        return decode(found["kvs"][0].get("value", "")) if "kvs" in found else None

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        stands = has_claim(encode(self._path(guard)), guard)
        key = encode(f"/{self.namespace}/{guard.key}/value")
        look = transaction(compare=[stands], success=[json.dumps({"request_range": {"key": key, "keys_only": True}})])
        while (seen := self._api.post("kv/txn", look, deadline)).get("succeeded"):
            # The swap fails a write that lands after a later one.
            unchanged = UNCHANGED % (key, next((entry["mod_revision"] for entry in entries_of(seen)), 0))
            swap = transaction(compare=[stands, unchanged], success=[PUT % (key, encode(value), 0)])
            if self._api.post("kv/txn", swap, deadline).get("succeeded"):
                return True
        return False

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        found = self._api.call("kv/range", prefix(f"/{self.namespace}/{kind}/") | {"keys_only": True}, deadline)
        return {topics_of(entry)[0] for entry in found.get("kvs", ())}

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._streams.watch(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._streams.unwatch(topic)

    def resume_watches(self) -> None:
        self._streams.resume()

    def diagnose(self, deadline: float) -> list[Finding]:
        return list(diagnose(self._api, deadline))

    def disconnect(self) -> None:
        self._streams.close()
        self._api.http.disconnect()

    def forked(self) -> None:
        self._api.forked()
        self._leases = Leases(self._api)
        self._markers = Markers(self._api)
        self._streams = Streams(partial(follow, self._api))
        self._batches = Batches(self._api.transact)

    def _path(self, claim: Claim) -> str:
        # An exclusive claim has no id in its path: etcd indexes deleted keys until it compacts, so a search of
        # a prefix for the holder would slow down with every grant.
        path = f"/{self.namespace}/{claim.key}/claim"
        return f"{path}/{claim.id}" if claim.shared else path
