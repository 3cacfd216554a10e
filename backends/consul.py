"""Consul, through its HTTP API. A claim is a key locked by a session, and a token is that key's create index.

Consul ends a session early when its agent leaves or an operator says so, and its lock-delay does not always keep a
successor out: it is checked before the Raft commit, and no snapshot holds it. So a lease also has a *marker*, a key
that no session owns and that a release deletes. Whoever finds a marker with no claim waits out that session's TTL.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import uuid
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from typing import Any, Self

from leaderlib.clock import now
from leaderlib.contract import Backend, Claim, Finding, Grant, NotYet, Record, SessionGone, claim_id
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Url

from .transport.claims import is_lease
from .transport.http import HttpClient, header, tls_from
from .transport.http_connection import Reply, parse_object
from .transport.sightings import Sightings
from .transport.streams import CONNECT_TIMEOUT, SILENCE, Stream, Streams

_OPERATIONS = 64  # the most that one transaction may hold
_LONGEST_LOCK_DELAY = 60  # Consul silently cuts a longer one
_FEW_CLAIMS = 4 * _OPERATIONS  # beyond this, one listing is quicker than a check of each
_RESTART_GUARD = 15  # for how long a -dev agent, which starts empty, grants no lease


class ConsulBackend(Backend):
    """Under `<namespace>/<key>/` stand `claim` (exclusive), `claim/<id>` (shared), `marker` and `value`."""

    def __init__(self, url: Url) -> None:
        secure = url.scheme == "consuls"
        url.allow("token", tls=secure)
        if url.path:
            raise ConfigError("a Consul URL has no path: use ?namespace= to choose the prefix of the keys")
        if url.username or url.password:
            raise ConfigError("Consul has no passwords: give an ACL token with ?token= or CONSUL_HTTP_TOKEN")
        token = url.options.get("token", os.environ.get("CONSUL_HTTP_TOKEN", "").strip())
        self._headers = header("X-Consul-Token", token) if token else ""
        self._http = HttpClient("Consul", url.endpoints(8500), tls_from(url) if secure else None)
        self._may_read = False
        self._granted_ttl = 0
        self._grants_from = 0.0
        self.forked()

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def open(self, deadline: float) -> Grant:
        ttl = math.ceil(min(self.ttl, _LONGEST_LOCK_DELAY))
        reply = self._create_session(ttl, deadline)
        if minimum := re.search(r"must be between \[(?:(\d+)h)?(?:(\d+)m)?([\d.]+)s", reply.text):
            hours, minutes, seconds = map(float, minimum.groups("0"))
            ttl = math.ceil(3600 * hours + 60 * minutes + seconds)
            reply = self._create_session(ttl, deadline)
        session, ttl = self._field(reply, "ID"), min(ttl, _LONGEST_LOCK_DELAY)
        self._granted_ttl = max(self._granted_ttl, ttl)
        if not _is_dev(self._request("GET", "agent/self", deadline, urgent=True)):
            return Grant(session, ttl)
        warning = f"{self._http.name} runs with -dev, so a restart starts its tokens again: give it a data_dir"
        self._grants_from = now() + _RESTART_GUARD - self._uptime(deadline)  # no session outlives a restart
        return Grant(session, ttl, recovery=_RESTART_GUARD, warning=warning)

    def _uptime(self, deadline: float) -> float:
        """A lower bound, which is 0 if the server does not tell."""
        from email.utils import parsedate_to_datetime  # slow to import

        reply = self._request("GET", "operator/autopilot/health", deadline, urgent=True)
        try:
            since = max(datetime.fromisoformat(server["StableSince"]) for server in reply.json()["Servers"])
            age = (parsedate_to_datetime(reply.headers[b"date"].decode()) - since).total_seconds()
        except (ValueError, LookupError, TypeError):
            return 0
        return max(age - 1, 0) if since.year > 1 else 0  # both are in whole seconds

    def _create_session(self, ttl: int, deadline: float) -> Reply:
        session = {
            "Name": f"leaderlib {self.namespace}",
            "TTL": f"{ttl}s",
            "Behavior": "delete",
            # Release 0.1.0 reads no markers, so only this keeps it out after a session has ended early.
            "LockDelay": f"{min(ttl, _LONGEST_LOCK_DELAY)}s",
            # The default check would end the session when its agent fails, though another agent can renew it.
            "Checks": [],
            "NodeChecks": [],
        }
        return self._request("PUT", "session/create", deadline, session, urgent=True)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        standing = self._renew(session, claims, deadline)
        if now() >= self._sweep_at:
            with contextlib.suppress(Unavailable, ConfigError):
                self._sweep(deadline)
        return standing

    def _renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        reply = self._request("PUT", f"session/renew/{session}", deadline, urgent=True)
        if reply.status == 404 and session.encode() in reply.body:
            # A server that restarts and is elected at once denies every session until it has replayed its log.
            if self._get(f"session/info/{session}?consistent", deadline, urgent=True):
                raise self._http.unavailable(reply, "its new leader was not ready")
            raise SessionGone
        if reply.status != 200 or not isinstance(reply.json(), list) or session.encode() not in reply.body:
            raise self._error(reply)
        # A deposed leader still takes renewals, so a consistent read must follow.
        if not claims and not self._get(f"session/info/{session}?consistent", deadline, urgent=True):
            raise SessionGone
        if len(claims) > _FEW_CLAIMS:
            return [_record(entry).id for entry in self._entries(deadline) if entry.get("Session") == session]
        standing: list[str] = []
        for batch in _batches(claims):
            checks = [_operation("check-index", self._path(claim), Index=claim.token) for claim in batch]
            _, errors = self._transact(checks, deadline, urgent=True)
            standing += [c.id for n, c in enumerate(batch) if n not in errors or self._find(c, deadline, urgent=True)]
        return standing

    def _sweep(self, deadline: float) -> None:
        """Wait out dead sessions on behalf of later callers, and clear their markers away."""
        self._sweep_at = now() + self._granted_ttl
        paths = set(self._list("?keys", deadline, urgent=True))
        self._sweep_at += len(paths) / 100  # caps the cost in a large namespace
        if any(_is_marker(path) and _beside(path, "claim") not in paths for path in paths):
            self._delete_all(self._lapsed(self._entries(deadline), deadline), deadline)

    def _lapsed(self, entries: Sequence[Any], deadline: float) -> list[Any]:
        paths = {entry["Key"] for entry in entries}
        left = [each for each in entries if _is_marker(each["Key"]) and _beside(each["Key"], "claim") not in paths]
        return [marker for marker in left if self._lapses_in(marker, deadline) <= 0]

    def close(self, session: str, deadline: float) -> None:
        entries = self._entries(deadline)
        markers = [entry for entry in entries if _is_ours(entry, session)]
        # Keys that are deleted before the session ends escape the lock-delay.
        self._delete_all(markers + [entry for entry in entries if entry.get("Session") == session], deadline)
        reply = self._request("PUT", f"session/destroy/{session}", deadline, urgent=True)
        if reply.status != 200 or reply.json() is not True:
            raise self._error(reply)
        # A brief process may never sweep again, and the next would have to wait for these.
        with contextlib.suppress(Unavailable, ConfigError):
            self._delete_all(
                self._lapsed([each for each in entries if not _is_ours(each, session)], deadline), deadline
            )

    def _delete_all(self, entries: Sequence[Any], deadline: float) -> None:
        """Those that have not changed since they were read."""
        for batch in _batches(entries):
            while batch:
                _, errors = self._transact([_delete(entry) for entry in batch], deadline, urgent=True)
                batch = [entry for n, entry in enumerate(batch) if errors and n not in errors]

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        if (left := self._grants_from - now()) > 0 and is_lease(claim):
            raise NotYet("this -dev Consul has just started empty, and a lease from before may still be valid", left)
        return self._claim(claim, unless, 0, deadline)

    def _claim(self, claim: Claim, unless: str | None, marker_index: int, deadline: float) -> Record | None:
        """`marker_index` is that of a marker that has been waited out, or 0 to demand that there is none."""
        path = self._path(claim)
        operations = [
            _operation("check-not-exists", path),  # `lock` alone would let a session take its own key twice
            _operation("lock", path, Value=_encode(claim.data), Session=claim.session),
        ]
        if leased := is_lease(claim):
            owner = f'{{"v":1,"session":"{claim.session}","ttl":{self._granted_ttl or _LONGEST_LOCK_DELAY}}}'
            marker = {"Value": _encode(owner), "Index": marker_index, "Flags": marker_index}
            operations.append(_operation("cas", _beside(path, "marker"), **marker))
        if unless and not claim.shared:
            operations.append(_operation("check-not-exists", f"{self.namespace}/{unless}/claim"))
        results, errors = self._transact(operations, deadline, once=True)
        if not errors:
            return Record(claim.id, results[0]["KV"]["CreateIndex"], claim.data)
        if "invalid session" in errors.get(1, ""):
            raise SessionGone
        if 0 in errors:
            entries = self._get(f"kv/{_quote(path)}?consistent", deadline)
            return _record(entries[0]) if entries else None
        delayed = "lock delay" in errors.get(1, "")
        if leased and (delayed or 2 in errors):
            # One transaction, or the marker could be that of a new holder.
            look = [_operation("check-not-exists", path), _operation("get", _beside(path, "marker"))]
            found, changed = self._transact(look, deadline)
            if 0 in changed:  # a claim that won the race with the lock-delay, and perhaps this one
                entries = self._get(f"kv/{_quote(path)}?consistent", deadline)
                return _record(entries[0]) if entries else None
            if found and self._lapses_in(found[0]["KV"], deadline) > 0:
                delayed = True
            elif found and not delayed and not marker_index:
                self._sweep_at = 0.0  # so that no other process need wait for that session's other names
                return self._claim(claim, unless, found[0]["KV"]["ModifyIndex"], deadline)
        if delayed:
            # Consul neither says when its lock-delay ends nor wakes a blocking query then.
            raise NotYet("the last holder's Consul session ended without a release, so its TTL must pass", 0.25)
        return None

    def _lapses_in(self, marker: Any, deadline: float) -> float:
        """For a marker that was seen without its claim. Once its session has ended, one sighting serves for all."""
        session, ttl = _owner(marker)
        if session and not self._has_ended.get(session):
            self._has_ended[session] = not self._get(f"session/info/{session}?consistent", deadline, urgent=True)
        if self._has_ended.get(session):
            return self._sightings.lapses_in(session, ttl)
        return self._sightings.lapses_in(marker["Key"], ttl, marker["ModifyIndex"])

    def release(self, claim: Claim, deadline: float) -> None:
        path = self._path(claim)

        def unmark(token: int) -> list[object]:
            return [_operation("delete-cas", _beside(path, "marker"), Index=token)] if is_lease(claim) else []

        if claim.token:
            ours = _operation("check-session", path, Session=claim.session)
            delete = _operation("delete-cas", path, Index=claim.token)
            if not self._transact([ours, delete, *unmark(claim.token)], deadline)[1]:
                return
        entry = self._find(claim, deadline)
        if (token := entry["CreateIndex"] if entry else claim.token) and unmark(token):
            self._transact(unmark(token), deadline)  # by itself, since the claim may be gone or have no marker
        if entry:
            self._transact([_delete(entry)], deadline)

    def read(self, key: str, deadline: float) -> list[Record]:
        return [_record(entry) for entry in self._list(f"{key}/claim?recurse", deadline)]

    def load(self, key: str, deadline: float) -> str | None:
        entries = self._get(f"kv/{_quote(f'{self.namespace}/{key}')}/value?consistent", deadline)
        return _decode(entries[0]) if entries else None

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        path = self._path(guard)
        while True:
            entries = {entry["Key"]: entry for entry in self._list(f"{guard.key}/?recurse", deadline, certain=True)}
            if path not in entries or _record(entries[path]).id != guard.id:
                return False
            # The swap fails a write that lands late. Without the flags, an equal value would keep its index.
            index = entries.get(_beside(path, "value"), {}).get("ModifyIndex", 0)
            operations = [
                _operation("check-index", path, Index=entries[path]["ModifyIndex"]),
                _operation("cas", _beside(path, "value"), Value=_encode(value), Index=index, Flags=index),
            ]
            if not self._transact(operations, deadline)[1]:
                return True

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        return {_topics(path)[0] for path in self._list(f"{kind}/?keys", deadline)}

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._streams.watch(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._streams.unwatch(topic)

    def diagnose(self, deadline: float) -> list[Finding]:
        reply = self._request("GET", "status/peers", deadline)
        if reply.status != 200 or not isinstance(peers := reply.json(), list):
            raise self._error(reply)
        findings = [Finding("servers", str(len(peers)))]
        reply = self._request("GET", "agent/self", deadline)
        if reply.status == 403:
            result = "unknown, as is the version: the token may not read the agent, which may be a -dev one"
            return [*findings, Finding("storage", result, 'run doctor with a token that has read on agent_prefix ""')]
        findings.append(Finding("version", f"Consul {self._field(reply, 'Config')['Version']}"))
        if _is_dev(reply):
            result = "in memory (-dev): a restart forgets the jobs' history and starts the tokens again"
            findings.append(Finding("storage", result, "run servers with a data_dir"))
        return findings

    def disconnect(self) -> None:
        self._streams.close()
        self._http.disconnect()

    def forked(self) -> None:
        self._http.forked()
        self._streams = Streams(self._follow)
        self._sightings = Sightings()
        self._has_ended: dict[str, bool] = {}
        self._sweep_at = 0.0

    def _path(self, claim: Claim) -> str:
        path = f"{self.namespace}/{claim.key}/claim"
        return f"{path}/{claim.id}" if claim.shared else path

    def _find(self, claim: Claim, deadline: float, *, urgent: bool = False) -> Any:
        """The claim's entry, if it stands."""
        entries = self._get(f"kv/{_quote(self._path(claim))}?consistent", deadline, urgent=urgent)
        return entries[0] if entries and _record(entries[0]).id == claim.id else None

    def _entries(self, deadline: float) -> Any:
        return self._list("?recurse", deadline, urgent=True, certain=True)

    def _list(self, query: str, deadline: float, *, urgent: bool = False, certain: bool = False) -> Any:
        """Unless `certain`, the right to read is checked only at first, and after a denial."""
        found = self._get(f"kv/{_quote(f'{self.namespace}/{query}')}&consistent", deadline, urgent=urgent)
        if not found and (certain or not self._may_read):
            # A listing silently leaves out what the token may not see. A read of one key is refused aloud.
            self._get(f"kv/{_quote(self.namespace)}/", deadline, urgent=urgent)
        self._may_read = True
        return found or ()

    def _follow(self, stream: Stream) -> None:
        match stream.topic.split("/") if stream.topic else ():
            case kind, name, id:
                for reply in self._changes(stream, f"{self.namespace}/{kind}/{name}/claim/{id}?keys", queued=True):
                    stream.in_place()
                    if reply.status == 404:  # gone for good, and a query for it would block for nothing
                        stream.lingers = False
                        stream.ended.wait(SILENCE if stream.wakes else 0)
            case kind, name:
                for _ in self._changes(stream, f"{self.namespace}/{kind}/{name}/?keys"):
                    stream.in_place()
            case _:
                self._follow_namespace(stream)

    def _follow_namespace(self, stream: Stream) -> None:
        """Consul reports no events, only the new state of all that a query covers."""
        before: set[tuple[str, int]] = set()
        for reply in self._changes(stream, f"{self.namespace}/?recurse"):
            entries = self._parse(reply) or ()
            after = {(entry["Key"], entry["ModifyIndex"]) for entry in entries}
            claimed = {topic for entry in entries if "Session" in entry for topic in _topics(entry["Key"])}
            vacant = set(stream.wakes) - claimed  # a claim may have come and gone between two replies
            if stream.live:
                stream.changed(*vacant.union(*(_topics(path) for path, _ in before ^ after)))
            else:
                stream.in_place()
            before = after
            stream.ended.wait(min(1, len(entries) / 10_000 + len(vacant) / 200))  # caps the cost in a busy namespace

    def _changes(self, stream: Stream, query: str, *, queued: bool = False) -> Iterator[Reply]:
        """The reply to a query now, and after each change.

        A waiter that is `queued` behind another makes do with this one connection, so that a hundred fit on a host.
        """
        index, wait = 0, 1
        while stream.wakes:
            # An agent counts an abandoned query against its 200 connections until the query ends. So waits start
            # short and run out, and only a watch that has lasted gets a long one that may be abandoned.
            stream.lingers = wait == 1
            deadline = now() + CONNECT_TIMEOUT
            with self._http.stream(deadline, pooled=True, frugal=queued) as connection, stream.over(connection):
                path = f"/v1/kv/{_quote(query)}&index={index}&wait={wait}s"
                connection.send("GET", path, self._headers, "", deadline)
                reply = connection.reply(deadline + wait * 17 / 16)  # Consul adds up to a sixteenth
            if reply.status not in (200, 404) or b"x-consul-index" not in reply.headers:
                raise self._error(reply)
            latest = max(1, int(reply.headers[b"x-consul-index"]))
            if latest == index:
                wait = min(2 * wait, SILENCE)
            else:
                index, wait = latest if latest > index else 0, 1  # a restore can move the index backwards
                yield reply

    def _transact(
        self, operations: Sequence[object], deadline: float, *, urgent: bool = False, once: bool = False
    ) -> tuple[Any, dict[int, str]]:
        """The results, or else the reason for each operation that failed, by its position."""
        reply = self._request("PUT", "txn?consistent", deadline, operations, urgent=urgent, once=once)
        if reply.status != 409:
            return self._field(reply, "Results"), {}
        errors = {error["OpIndex"]: error["What"] for error in self._field(reply, "Errors", 409)}
        if any("Permission denied" in reason for reason in errors.values()):  # the same status as a lost race
            raise self._denied()
        return None, errors

    def _get(self, path: str, deadline: float, *, urgent: bool = False) -> Any:
        return self._parse(self._request("GET", path, deadline, urgent=urgent))

    def _request(
        self, method: str, path: str, deadline: float, body: object = None, *, urgent: bool = False, once: bool = False
    ) -> Reply:
        text = json.dumps(body) if body else ""
        return self._http.request(method, f"/v1/{path}", self._headers, text, deadline, urgent=urgent, once=once)

    def _parse(self, reply: Reply) -> Any:
        """The result of a read. Only Consul's own header makes a 404 or an empty list mean that nothing is there."""
        if reply.status not in (200, 404) or b"x-consul-index" not in reply.headers:
            raise self._error(reply)
        if reply.status == 404 or reply.text == "null":
            return None
        if not isinstance(found := reply.json(), list):
            raise self._error(reply)
        return found

    def _field(self, reply: Reply, name: str, status: int = 200) -> Any:
        if reply.status != status or not isinstance(body := reply.json(), dict) or name not in body:
            raise self._error(reply)
        return body[name]

    def _error(self, reply: Reply) -> Exception:
        # A page may quote the request, and both sessions and tokens are UUIDs.
        reply = reply._replace(body=re.sub(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", b"...", reply.body))
        text = "" if reply.text.startswith("<") else reply.text  # a gateway's page may say anything
        consul = f"Consul at {reply.endpoint}"
        if "ACL not found" in text:
            self._http.leave(reply)
            return ConfigError(f"{consul} does not know the ACL token: check ?token= or CONSUL_HTTP_TOKEN")
        if "Permission denied" in text:
            self._http.leave(reply)
            return self._denied()
        if "HTTPS server" in text:
            return ConfigError(f"{consul} expects TLS: write consuls://")
        return self._http.unexpected(reply, "check the host and port, and any gateway before it")

    def _denied(self) -> ConfigError:
        self._may_read = False
        return ConfigError(
            f"{self._http.name} denied permission: give ?token= or CONSUL_HTTP_TOKEN an ACL token with write on "
            f'key_prefix "{self.namespace}/" and on session_prefix ""'
        )


def _is_dev(agent: Reply) -> bool:
    return bool(parse_object(agent.body).get("DebugConfig", {}).get("DevMode"))


def _operation(verb: str, path: str, **fields: object) -> object:
    return {"KV": {"Verb": verb, "Key": path, **fields}}


def _delete(entry: Any) -> object:
    return _operation("delete-cas", entry["Key"], Index=entry["ModifyIndex"])


def _beside(path: str, name: str) -> str:
    return f"{path.rpartition('/')[0]}/{name}"


def _is_marker(path: str) -> bool:
    return path.endswith("/marker") and path.count("/") == 3


def _is_ours(entry: Any, session: str) -> bool:
    return _is_marker(entry["Key"]) and _owner(entry)[0] == session


def _owner(marker: Any) -> tuple[str, float]:
    """A marker's session and TTL. One that cannot be read is waited out for the longest that there is."""
    try:
        fields = json.loads(_decode(marker))
        return str(uuid.UUID(str(fields["session"]))), float(fields["ttl"])
    except (ValueError, LookupError, TypeError):
        return "", _LONGEST_LOCK_DELAY


def _batches(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + _OPERATIONS] for start in range(0, len(items), _OPERATIONS)]


def _quote(path: str) -> str:
    """Consul decodes a URL's path but not a transaction's keys, and both must name the same entry."""
    return path.replace("%", "%25")


def _encode(text: str) -> str:
    return b64encode(text.encode()).decode()


def _decode(entry: Any) -> str:
    return b64decode(entry["Value"] or "").decode(errors="replace")


def _record(entry: Any) -> Record:
    data = _decode(entry)
    return Record(claim_id(data), entry["CreateIndex"], data)


def _topics(path: str) -> tuple[str, str]:
    """The key that a stored entry belongs to, and the topic that it has if it is a shared claim."""
    segments = path.split("/")
    key = "/".join(segments[1:3])
    return key, f"{key}/{segments[-1]}"
