"""Consul, through its HTTP API. A claim is a key locked by a session, and a token is that key's create index."""

from __future__ import annotations

import json
import math
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self

from leaderlib.clock import now
from leaderlib.contract import Backend, Claim, Finding, Grant, NotYet, Record, SessionGone, claim_id
from leaderlib.errors import ConfigError
from leaderlib.url import Url

from .transport.http import HttpClient, header, tls_from
from .transport.http_connection import Reply
from .transport.streams import CONNECT_TIMEOUT, SILENCE, Stream, Streams

_OPERATIONS = 64  # the most that one transaction may hold
_LONGEST_LOCK_DELAY = 60  # Consul silently cuts a longer one
_FEW_CLAIMS = 4 * _OPERATIONS  # beyond this, one listing is quicker than a check of each


class ConsulBackend(Backend):
    """Under `<namespace>/<key>/` stand `claim` (exclusive), `claim/<id>` (shared) and `value`."""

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
        return Grant(self._parse(reply)["ID"], min(ttl, _LONGEST_LOCK_DELAY))

    def _create_session(self, ttl: int, deadline: float) -> Reply:
        session = {
            "Name": f"leaderlib {self.namespace}",
            "TTL": f"{ttl}s",
            "Behavior": "delete",
            # A session can end early, as when its agent leaves. Only the lock-delay keeps a successor out then.
            "LockDelay": f"{min(ttl, _LONGEST_LOCK_DELAY)}s",
            # The default check would end the session when its agent fails, though another agent can renew it.
            "Checks": [],
            "NodeChecks": [],
        }
        return self._request("PUT", "session/create", deadline, session, urgent=True)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        reply = self._request("PUT", f"session/renew/{session}", deadline, urgent=True)
        if reply.status == 404:
            # A server that restarts and is elected at once denies every session until it has replayed its log.
            if self._get(f"session/info/{session}?consistent", deadline, urgent=True):
                raise self._http.unavailable(reply, "its new leader was not ready")
            raise SessionGone
        self._parse(reply)
        # A deposed leader still takes renewals, so a consistent read must follow.
        if not claims and not self._get(f"session/info/{session}?consistent", deadline, urgent=True):
            raise SessionGone
        if len(claims) > _FEW_CLAIMS:
            return [_record(entry).id for entry in self._held(session, deadline)]
        standing: list[str] = []
        for batch in _batches(claims):
            checks = [_operation("check-index", self._path(claim), Index=claim.token) for claim in batch]
            _, errors = self._transact(checks, deadline, urgent=True)
            standing += [c.id for n, c in enumerate(batch) if n not in errors or self._find(c, deadline, urgent=True)]
        return standing

    def close(self, session: str, deadline: float) -> None:
        # Keys that are deleted first escape the lock-delay.
        for batch in _batches(self._held(session, deadline)):
            while batch:
                _, errors = self._transact([_delete(entry) for entry in batch], deadline, urgent=True)
                batch = [entry for n, entry in enumerate(batch) if errors and n not in errors]
        self._parse(self._request("PUT", f"session/destroy/{session}", deadline, urgent=True))

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        path = self._path(claim)
        operations = [
            _operation("check-not-exists", path),  # `lock` alone would let a session take its own key twice
            _operation("lock", path, Value=_encode(claim.data), Session=claim.session),
        ]
        if unless and not claim.shared:
            operations.append(_operation("check-not-exists", f"{self.namespace}/{unless}/claim"))
        results, errors = self._transact(operations, deadline, once=True)
        if not errors:
            return Record(claim.id, results[0]["KV"]["CreateIndex"], claim.data)
        if "invalid session" in errors.get(1, ""):
            raise SessionGone
        if "lock delay" in errors.get(1, ""):
            # Consul neither says when the delay ends nor wakes a blocking query then.
            raise NotYet(
                "Consul's lock-delay is running, since the last holder's session ended without a release", 0.25
            )
        entries = self._get(f"kv/{_quote(path)}?consistent", deadline) if 0 in errors else None
        return _record(entries[0]) if entries else None

    def release(self, claim: Claim, deadline: float) -> None:
        path = self._path(claim)
        if claim.token:
            ours = _operation("check-session", path, Session=claim.session)
            if not self._transact([ours, _operation("delete-cas", path, Index=claim.token)], deadline)[1]:
                return
        if entry := self._find(claim, deadline):
            self._transact([_delete(entry)], deadline)

    def read(self, key: str, deadline: float) -> list[Record]:
        return [_record(entry) for entry in self._list(f"{key}/claim?recurse", deadline)]

    def load(self, key: str, deadline: float) -> str | None:
        entries = self._get(f"kv/{_quote(f'{self.namespace}/{key}')}/value?consistent", deadline)
        return _decode(entries[0]) if entries else None

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        if not (entry := self._find(guard, deadline)):
            return False
        operations = [
            _operation("check-index", entry["Key"], Index=entry["ModifyIndex"]),
            _operation("set", f"{self.namespace}/{guard.key}/value", Value=_encode(value)),
        ]
        return not self._transact(operations, deadline)[1]

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        return {_topics(path)[0] for path in self._list(f"{kind}/?keys", deadline)}

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._streams.watch(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._streams.unwatch(topic)

    def diagnose(self, deadline: float) -> list[Finding]:
        findings = [Finding("servers", str(len(self._get("status/peers", deadline))))]
        reply = self._request("GET", "agent/self", deadline)
        if reply.status == 403:
            return [*findings, Finding("version", "unknown, since the token may not read the agent")]
        agent = self._parse(reply)
        findings.append(Finding("version", f"Consul {agent['Config']['Version']}"))
        if agent.get("DebugConfig", {}).get("DevMode"):
            result = "in memory (-dev): a restart forgets the holders and starts the tokens again"
            findings.append(Finding("storage", result, "run servers with a data_dir"))
        return findings

    def disconnect(self) -> None:
        self._streams.close()
        self._http.disconnect()

    def forked(self) -> None:
        self._http.forked()
        self._streams = Streams(self._follow)

    def _path(self, claim: Claim) -> str:
        path = f"{self.namespace}/{claim.key}/claim"
        return f"{path}/{claim.id}" if claim.shared else path

    def _find(self, claim: Claim, deadline: float, *, urgent: bool = False) -> Any:
        """The claim's entry, if it stands."""
        entries = self._get(f"kv/{_quote(self._path(claim))}?consistent", deadline, urgent=urgent)
        return entries[0] if entries and _record(entries[0]).id == claim.id else None

    def _held(self, session: str, deadline: float) -> list[Any]:
        entries = self._list("?recurse", deadline, urgent=True)
        return [entry for entry in entries if entry.get("Session") == session]

    def _list(self, query: str, deadline: float, *, urgent: bool = False) -> Any:
        found = self._get(f"kv/{_quote(f'{self.namespace}/{query}')}&consistent", deadline, urgent=urgent)
        if not found and not self._may_read:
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
            return self._parse(reply)["Results"], {}
        errors = {error["OpIndex"]: error["What"] for error in json.loads(reply.body)["Errors"]}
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
        if reply.status == 404 and b"x-consul-index" in reply.headers:
            return None
        if reply.status != 200 or not reply.body.startswith((b"{", b"[", b"true", b"null")):
            raise self._error(reply)
        return json.loads(reply.body)

    def _error(self, reply: Reply) -> Exception:
        text, consul = reply.text, f"Consul at {reply.endpoint}"
        if "ACL not found" in text:
            return ConfigError(f"{consul} does not know the ACL token: check ?token= or CONSUL_HTTP_TOKEN")
        if reply.status == 403 or "Permission denied" in text:
            return self._denied()
        if "HTTPS server" in text:
            return ConfigError(f"{consul} expects TLS: write consuls://")
        if reply.status < 500 and reply.status not in (408, 429):
            return ConfigError(f"{consul} gave an unexpected reply ({reply.status} {text}): check the host and port")
        return self._http.unavailable(reply, text)

    def _denied(self) -> ConfigError:
        return ConfigError(
            f"{self._http.name} denied permission: give ?token= or CONSUL_HTTP_TOKEN an ACL token with write on "
            f'key_prefix "{self.namespace}/" and on session_prefix ""'
        )


def _operation(verb: str, path: str, **fields: object) -> object:
    return {"KV": {"Verb": verb, "Key": path, **fields}}


def _delete(entry: Any) -> object:
    return _operation("delete-cas", entry["Key"], Index=entry["ModifyIndex"])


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
