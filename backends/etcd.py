"""etcd, through its v3 JSON gateway. A session is a lease, a claim is a key bound to it, a token a create revision.

A lease that is revoked looks like one that has run out, though its holder still counts on it. So each session has a
second lease, which keeps a *marker* beside each of its leases' claims. A name is free only once both are gone.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from binascii import a2b_base64, b2a_base64
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

from leaderlib.clock import now
from leaderlib.contract import Backend, Claim, Finding, Grant, NotYet, Record, SessionGone, claim_id
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Url

from .transport.batches import Batches
from .transport.claims import is_lease
from .transport.http import HttpClient, header, tls_from
from .transport.http_connection import Reply, parse_object
from .transport.sightings import Sightings
from .transport.streams import CONNECT_TIMEOUT, SILENCE, Stream, Streams
from .transport.turns import Turns

# Without this, a member that is cut off from its leader keeps renewals and watches open, and silent.
_NEEDS_LEADER = "Grpc-Metadata-hasleader: true\r\n"
_OPERATIONS = 64  # claims in one transaction, each with its marker; etcd allows 128 operations by default
_RECENT_TERMS = 8  # in which `close` looks for the lease of another process
_BATCHED_BYTES = 16_000  # so that a full batch stays under the 1.5 MiB of a request
_STALE_LOGIN = ("invalid auth token", "revision of auth store is old", "user name is empty")

# The transactions are text because encoding them shows in the time of an uncontended lock. Only base64 and digits go
# into them. A comparison with nothing but a key says that its version is 0: it is absent.
_ABSENT = '{"key":"%s"}'
_PUT = '{"request_put":{"key":"%s","value":"%s","lease":"%s"}}'
_DELETE = '{"request_delete_range":{"key":"%s"}}'
_READ = '{"request_range":{"key":"%s"}}'
_UNCHANGED = '{"key":"%s","target":"MOD","mod_revision":"%s"}'
_MARKER = '{"id":"%s","v":1,"ttl":%d}'
_VALUE_IS = '{"key":"%s","target":"VALUE","value":"%s"%s}'


class _Lease(NamedTuple):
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
    def first(cls, session: str) -> _Lease:
        return cls(*map(int, session.split(":")))


class EtcdBackend(Backend):
    """Under `/<namespace>/<key>/` stand `claim` (exclusive), `claim/<id>` (shared), `marker` and `value`."""

    def __init__(self, url: Url) -> None:
        secure = url.scheme == "etcds"
        url.allow(tls=secure)
        if url.path:
            raise ConfigError("an etcd URL has no path: use ?namespace= to choose the prefix of the keys")
        if bool(url.username) != bool(url.password):
            raise ConfigError("an etcd login needs both parts: write etcd://user:password@host")
        self._url = url
        self._http = HttpClient("etcd", url.endpoints(2379), tls_from(url) if secure else None)
        self._login = None if url.username else ""
        self._granted_ttl = 0
        self.forked()

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def open(self, deadline: float) -> Grant:
        ids = _Lease(1 + (int.from_bytes(os.urandom(8)) >> 3), 0).ids
        first, _ = (self._grant(id, deadline) for id in ids)
        self._granted_ttl = max(self._granted_ttl, int(first["TTL"]))
        return Grant(f"{ids[1]}:{first['header']['raft_term']}", float(first["TTL"]))

    def _grant(self, id: int, deadline: float) -> Any:
        request = json.dumps({"ID": str(id), "TTL": math.ceil(self.ttl)})
        return self._post("lease/grant", request, deadline, urgent=True, once=True)

    def _lease(self, session: str) -> _Lease:
        return self._later_leases.get(session) or _Lease.first(session)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        lease = self._lease(session)
        for id in lease.ids:
            if int(self._call("lease/keepalive", {"ID": str(id)}, deadline, urgent=True).get("TTL", 0)) <= 0:
                raise SessionGone
        # A keep-alive bypasses Raft and says nothing of the keys, so a linearizable read must follow.
        standing, doubtful = self._sift(lease, claims, deadline)
        keys = [_encode(self._path(claim)) for claim in doubtful] or [_encode(f"/{self.namespace}/")]
        for start in range(0, len(keys), _OPERATIONS):
            reads = [_READ % key for key in keys[start : start + _OPERATIONS]]
            proof = self._post("kv/txn", _transaction(success=reads), deadline, urgent=True)
            entries = _entries(proof)
            standing += [_record(entry).id for entry in entries]
            if (term := int(proof["header"]["raft_term"])) != lease.term:
                self._replace_lease(session, term, deadline)
                # The next renewal lists every claim that was sent with the old lease, and moves them.
                raise Unavailable(f"{self._http.name} changed its leader, so a deposed one may have taken the renewal")
            self._move(entries, doubtful, lease, deadline)
        return standing

    def _replace_lease(self, session: str, term: int, deadline: float) -> None:
        lease = _Lease(_Lease.first(session).id + term, term)
        for id in lease.ids:
            try:
                self._grant(id, deadline)
            except (Unavailable, ConfigError) as error:
                if "lease already exists" not in str(error):  # else it is the repeat of a grant whose reply was lost
                    raise
        self._later_leases[session] = lease

    def _move(self, entries: Sequence[Any], claims: Sequence[Claim], lease: _Lease, deadline: float) -> None:
        """Bind to `lease` those of the entries that are of these claims and on an earlier one. Tokens stay."""
        # Two claims may name one key, and a transaction may put it only once.
        behind = {entry["key"]: entry for entry in entries if entry.get("lease") != str(lease.id)}.values()
        by_id = {claim.id: claim for claim in claims} if behind else {}
        ours = [(entry, claim) for entry in behind if (claim := by_id.get(_record(entry).id))]
        if ours:
            compare = [{"key": e["key"], "target": "CREATE", "create_revision": e["create_revision"]} for e, _ in ours]
            puts = [{"request_put": {"key": e["key"], "lease": str(lease.id), "ignore_value": True}} for e, _ in ours]
            puts += [json.loads(self._mark(claim, lease)) for _, claim in ours if is_lease(claim)]
            if not self._call("kv/txn", {"compare": compare, "success": puts}, deadline, urgent=True).get("succeeded"):
                raise Unavailable(f"{self._http.name} changed its leader, and a claim went before it could be moved")

    def _sift(self, lease: _Lease, claims: Sequence[Claim], deadline: float) -> tuple[list[str], Sequence[Claim]]:
        """The ids that the lease's own list of keys vouches for, and the claims that must be read."""
        if len(claims) <= _OPERATIONS:
            return [], claims
        bound = self._call("lease/timetolive", {"ID": str(lease.id), "keys": True}, deadline, urgent=True)
        listed = {_decode(key) for key in bound.get("keys", ())}
        paths = [self._path(claim) for claim in claims]
        claimants = Counter(paths)  # the list does not say which of two claims has a key, and it may lag
        standing, doubtful = [], []
        for claim, path in zip(claims, paths, strict=True):
            if claim.token and path in listed and claimants[path] == 1:
                standing.append(claim.id)
            else:
                doubtful.append(claim)
        return standing, doubtful

    def close(self, session: str, deadline: float) -> None:
        first, latest = _Lease.first(session), self._lease(session)
        reply = self._revoke(latest, deadline)
        reply = reply or self._call("kv/range", {"key": _encode(f"/{self.namespace}/")}, deadline, urgent=True)
        terms = range(int(reply["header"]["raft_term"]), first.term, -1)[:_RECENT_TERMS]
        for lease in (*(_Lease(first.id + term, term) for term in terms), first):
            if lease != latest:
                self._revoke(lease, deadline)
        self._later_leases.pop(session, None)

    def _revoke(self, lease: _Lease, deadline: float) -> Any:
        reply = None
        for id in lease.ids:
            with contextlib.suppress(SessionGone):
                reply = self._call("lease/revoke", {"ID": str(id)}, deadline, urgent=True)
        return reply

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        key, lease = _encode(self._path(claim)), self._lease(claim.session)
        keys, puts = [key], [_PUT % (key, _encode(claim.data), lease.id)]
        if is_lease(claim):
            keys.append(self._marker(claim))
            puts.append(self._mark(claim, lease))
        free = [_ABSENT % each for each in keys]
        if unless and not claim.shared:  # seldom lost, and a branch takes time to parse
            free.append(_ABSENT % _encode(f"/{self.namespace}/{unless}/claim"))
            outcome = self._write(key, ",".join(free), ",".join(puts), deadline) or {}
        else:
            body = _transaction(compare=free, success=puts, failure=[_READ % each for each in keys])
            outcome = self._post("kv/txn", body, deadline, once=True)
        if outcome.get("succeeded") and lease == self._lease(claim.session):
            return Record(claim.id, int(outcome["header"]["revision"]), claim.data)
        if "responses" not in outcome or outcome.get("succeeded"):
            outcome = self._post("kv/txn", _transaction(success=[_READ % each for each in keys]), deadline)
        if not (entries := _entries(outcome)):
            return None
        if entries[0]["key"] != key:
            self._wait_out(entries[0], deadline)
            return None
        # A claim that landed late, on an earlier lease, may have been missed by the renewal that moved the others.
        self._move(entries[:1], [claim], self._lease(claim.session), deadline)
        return _record(entries[0])

    def _marker(self, claim: Claim) -> str:
        return _encode(f"/{self.namespace}/{claim.key}/marker")

    def _mark(self, claim: Claim, lease: _Lease) -> str:
        return _PUT % (self._marker(claim), _encode(_MARKER % (claim.id, self._granted_ttl)), lease.ids[0])

    def _wait_out(self, marker: Any, deadline: float) -> None:
        """For a marker without its claim. Raises NotYet until it goes, or a live session has kept it for its TTL."""
        ttl = re.search(r'"ttl":(\d+)', _decode(marker.get("value", "")))
        if self._sightings.lapses_in(marker["key"], int(ttl[1]) if ttl else self.ttl, int(marker["mod_revision"])) > 0:
            raise NotYet("the last holder's etcd lease ended without a release, so its TTL must pass", 0.1)
        self._transact([(_UNCHANGED % (marker["key"], marker["mod_revision"]), _DELETE % marker["key"])], deadline)

    def release(self, claim: Claim, deadline: float) -> None:
        key = _encode(self._path(claim))
        if not is_lease(claim):
            self._write(key, _stands(key, claim), _DELETE % key, deadline)
            return
        marker = self._marker(claim)
        if not self._write(key, _stands(key, claim), f"{_DELETE % key},{_DELETE % marker}", deadline):
            self._write(key, _has_id(marker, claim.id), _DELETE % marker, deadline)

    def _write(self, key: str, condition: str, operation: str, deadline: float) -> Any:
        if len(condition) + len(operation) > _BATCHED_BYTES:
            return self._transact([(condition, operation)], deadline)
        return self._batches.write(key, (condition, operation), deadline)

    def _transact(self, writes: list[tuple[str, str]], deadline: float) -> Any:
        """The outcome if every condition held, and so every operation was applied. Else None."""
        conditions, operations = zip(*writes, strict=True)
        outcome = self._post("kv/txn", _transaction(compare=conditions, success=operations), deadline, once=True)
        return outcome if outcome.get("succeeded") else None

    def read(self, key: str, deadline: float) -> list[Record]:
        return _records(self._call("kv/range", _prefix(f"/{self.namespace}/{key}/claim"), deadline))

    def load(self, key: str, deadline: float) -> str | None:
        found = self._call("kv/range", {"key": _encode(f"/{self.namespace}/{key}/value")}, deadline)
        return _decode(found["kvs"][0].get("value", "")) if "kvs" in found else None

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        stands = _stands(_encode(self._path(guard)), guard)
        key = _encode(f"/{self.namespace}/{guard.key}/value")
        look = _transaction(compare=[stands], success=[json.dumps({"request_range": {"key": key, "keys_only": True}})])
        while (seen := self._post("kv/txn", look, deadline)).get("succeeded"):
            # The swap fails a write that lands after a later one.
            unchanged = _UNCHANGED % (key, next((entry["mod_revision"] for entry in _entries(seen)), 0))
            swap = _transaction(compare=[stands, unchanged], success=[_PUT % (key, _encode(value), 0)])
            if self._post("kv/txn", swap, deadline).get("succeeded"):
                return True
        return False

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        found = self._call("kv/range", _prefix(f"/{self.namespace}/{kind}/") | {"keys_only": True}, deadline)
        return {_topics(entry)[0] for entry in found.get("kvs", ())}

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._streams.watch(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._streams.unwatch(topic)

    def diagnose(self, deadline: float) -> list[Finding]:
        status = self._call("maintenance/status", {}, deadline)
        members = len(self._call("cluster/member/list", {}, deadline)["members"])
        listed = len(self._url.endpoints(2379))
        foreign = "list each member of one cluster once: another cluster would grant the same names"
        alarms = "; ".join(status.get("errors", ()))
        return [
            Finding("version", f"etcd {status['version']}"),
            Finding("members", f"{members}, and the URL lists {listed}", foreign if listed > members else ""),
            Finding("alarms", alarms or "none", "compact, defragment, then run etcdctl alarm disarm" if alarms else ""),
        ]

    def disconnect(self) -> None:
        self._streams.close()
        self._http.disconnect()

    def forked(self) -> None:
        self._http.forked()
        self._streams = Streams(self._follow)
        self._logging_in = Turns(1, self._http.name)
        self._batches = Batches(self._transact)
        self._sightings = Sightings()
        self._later_leases: dict[str, _Lease] = {}

    def _path(self, claim: Claim) -> str:
        # An exclusive claim has no id in its path: etcd indexes deleted keys until it compacts, so a search of
        # a prefix for the holder would slow down with every grant.
        path = f"/{self.namespace}/{claim.key}/claim"
        return f"{path}/{claim.id}" if claim.shared else path

    def _follow(self, stream: Stream) -> None:
        """Watches from the present revision, which no compaction can have removed."""
        match stream.topic.split("/") if stream.topic else ():
            case kind, name, id:
                keys = {"key": _encode(f"/{self.namespace}/{kind}/{name}/claim/{id}")}
            case segments:
                keys = _prefix("/".join(["", self.namespace, *segments, ""]))
        deadline = now() + CONNECT_TIMEOUT
        headers = _NEEDS_LEADER + self._logged_in(deadline)
        with self._http.stream(deadline) as connection, stream.over(connection):
            connection.send("POST", "/v3/watch", headers, json.dumps({"create_request": keys}), deadline)
            if connection.status(deadline) != 200:
                raise self._error(connection.reply(deadline))
            for line in connection.lines(SILENCE):
                result = parse_object(line).get("result")
                if not result or result.get("canceled"):
                    # The refusal of a watch does not tell an expired login from a narrow role. That of a read does.
                    self._call("kv/range", keys | {"count_only": True}, now() + CONNECT_TIMEOUT)
                    return
                if result.get("created"):
                    stream.in_place()
                stream.changed(*{topic for event in result.get("events", ()) for topic in _topics(event["kv"])})

    def _call(self, path: str, request: object, deadline: float, *, urgent: bool = False) -> Any:
        return self._post(path, json.dumps(request), deadline, urgent=urgent)

    def _post(self, path: str, body: str, deadline: float, *, urgent: bool = False, once: bool = False) -> Any:
        login, extra = self._logged_in(deadline), _NEEDS_LEADER if urgent else ""
        reply = self._http.request("POST", f"/v3/{path}", login + extra, body, deadline, urgent=urgent, once=once)
        if reply.status != 200 and self._url.username and any(text in reply.text for text in _STALE_LOGIN):
            login = self._logged_in(deadline, stale=login)
            reply = self._http.request("POST", f"/v3/{path}", login + extra, body, deadline, urgent=urgent, once=once)
        return self._body(reply)

    def _logged_in(self, deadline: float, *, stale: str | None = None) -> str:
        """The header of a login other than `stale`. One thread asks for it, since etcd hashes passwords slowly."""
        if self._login is not None and stale is None:
            return self._login
        return self._logging_in.run(deadline, self._log_in, stale, deadline)

    def _log_in(self, stale: str | None, deadline: float) -> str:
        if self._login is None or self._login == stale:
            body = json.dumps({"name": self._url.username, "password": self._url.password})
            reply = self._http.request("POST", "/v3/auth/authenticate", _NEEDS_LEADER, body, deadline, urgent=True)
            if "authentication is not enabled" in reply.text:
                self._login = ""  # so that clients can get their passwords before it is
            else:
                self._login = header("Authorization", self._body(reply)["token"])
        return self._login

    def _body(self, reply: Reply) -> Any:
        """Only etcd's own header makes a reply an answer: without it, `{}` would mean that nothing is there."""
        body = parse_object(reply.body)
        body = body.get("result", body)  # a stream's first message
        if reply.status != 200 or not isinstance(body, dict) or "header" not in body:
            raise self._error(reply)
        return body

    def _error(self, reply: Reply) -> Exception:
        text, etcd = reply.text, f"etcd at {reply.endpoint}"
        if "HTTPS server" in text:
            return ConfigError(f"{etcd} expects TLS: write etcds://")
        if "CommonName" in text:
            return ConfigError(
                f"{etcd} takes no login by certificate name on its gateway: use a password, and a client "
                "certificate with no common name"
            )
        if not text.startswith("{") or not re.search(r'etcdserver|auth:|grpc|mvcc|^\{"error":\{"code"', text):
            cure = "check the port and any gateway before it, and set enable-grpc-gateway: true"
            return self._http.unexpected(reply, cure)
        if "lease not found" in text:
            return SessionGone()
        for symptom, problem in {
            "authentication failed": "refused the user name or password: check those in the URL",
            "user name is empty": "needs a login: write user:password@ in the URL",
            "permission denied": f"denied permission: grant the user readwrite on the prefix /{self.namespace}/",
            "too large lease TTL": "refused the TTL: ask for a shorter one",
        }.items():
            if symptom in text:
                self._http.leave(reply)
                return ConfigError(f"{etcd} {problem}")
        if "space exceeded" in text:
            return self._http.refused(reply, "is out of space: compact, defragment, then run etcdctl alarm disarm")
        if "for learner" in text:
            return self._http.refused(reply, "is a learner: promote it, or take it out of the URL")
        if reply.status in (400, 403, 413) and not any(stale in text for stale in _STALE_LOGIN):
            return self._http.refused(reply, f"refused the request ({text}): check its limits and access rules")
        return self._http.unavailable(reply, text)


def _transaction(**branches: Sequence[str]) -> str:
    return "{" + ",".join([f'"{name}":[{",".join(parts)}]' for name, parts in branches.items()]) + "}"


def _entries(outcome: Any) -> list[Any]:
    """What the reads of a transaction found, in their order."""
    return [entry for found in outcome["responses"] for entry in found["response_range"].get("kvs", ())]


def _encode(text: str) -> str:
    return b2a_base64(text.encode(), newline=False).decode()


def _decode(text: str) -> str:
    return a2b_base64(text).decode(errors="replace")


def _prefix(path: str) -> dict[str, Any]:
    return {"key": _encode(path), "range_end": _encode(path[:-1] + chr(ord(path[-1]) + 1))}


def _stands(key: str, claim: Claim) -> str:
    """Comparisons that hold only while `key` has this claim's record."""
    return _VALUE_IS % (key, _encode(claim.data), "") if claim.data else _has_id(key, claim.id)


def _has_id(key: str, id: str) -> str:
    after, before = (_encode(f'{{"id":"{id}{end}') for end in '"#')  # between lies all that has this id
    return _VALUE_IS % (key, after, ',"result":"GREATER"') + "," + _VALUE_IS % (key, before, ',"result":"LESS"')


def _records(found: Any) -> list[Record]:
    return [_record(entry) for entry in found.get("kvs", ())]


def _record(entry: Any) -> Record:
    data = _decode(entry.get("value", ""))
    return Record(claim_id(data), int(entry["create_revision"]), data)


def _topics(entry: Any) -> tuple[str, str]:
    """The key that a stored entry belongs to, and the topic that it has if it is a shared claim."""
    segments = _decode(entry["key"]).split("/")
    key = "/".join(segments[2:4])
    return key, f"{key}/{segments[-1]}"
