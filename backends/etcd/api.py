"""Requests to etcd's JSON gateway: logging in, and what each reply means."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from leaderlib.contract import SessionGone
from leaderlib.errors import ConfigError
from leaderlib.url import Endpoint, Url

from ..transport.http import HttpClient, header, tls_from
from ..transport.http_connection import Reply, parse_object
from ..transport.limit import ConcurrencyLimit
from .kv import transaction

# Without this, a member that is cut off from its leader keeps renewals and watches open, and silent.
NEEDS_LEADER = "Grpc-Metadata-hasleader: true\r\n"
ALARM_CURE = "compact, defragment, run etcdctl alarm disarm, and put any key before a member restarts"
_STALE_LOGIN = ("invalid auth token", "revision of auth store is old", "user name is empty")


class EtcdApi:
    namespace: str

    def __init__(self, url: Url, endpoints: list[Endpoint] | None = None) -> None:
        secure = url.scheme == "etcds"
        url.allow(tls=secure)
        if url.path:
            raise ConfigError("an etcd URL has no path: use ?namespace= to choose the prefix of the keys")
        if bool(url.username) != bool(url.password):
            raise ConfigError("an etcd login needs both parts: write etcd://user:password@host")
        self._url = url
        self.endpoints = endpoints or url.endpoints(2379)
        self.http = HttpClient("etcd", self.endpoints, tls_from(url) if secure else None)
        self._passwords = (url.password, json.dumps(url.password)[1:-1]) if url.password else ()  # and as it is sent
        self.http.secrets = self._passwords
        self._login = None if url.username else ""
        self.forked()

    def only(self, endpoint: Endpoint) -> EtcdApi:
        """A client of its own for one member."""
        return EtcdApi(self._url, [endpoint])

    def forked(self) -> None:
        self.http.forked()
        self._logging_in = ConcurrencyLimit(1, self.http.name)

    def call(self, path: str, request: object, deadline: float, *, urgent: bool = False) -> Any:
        return self.post(path, json.dumps(request), deadline, urgent=urgent)

    def post(self, path: str, body: str, deadline: float, *, urgent: bool = False, once: bool = False) -> Any:
        login, extra = self.logged_in(deadline), NEEDS_LEADER if urgent else ""
        reply = self.http.request("POST", f"/v3/{path}", login + extra, body, deadline, urgent=urgent, once=once)
        if self._is_stale(reply):
            login = self.logged_in(deadline, stale=login)
            reply = self.http.request("POST", f"/v3/{path}", login + extra, body, deadline, urgent=urgent, once=once)
        return self._body(reply)

    def pipeline(self, posts: Sequence[tuple[str, str]], deadline: float, *, reserve: bool) -> Iterator[Any]:
        """The answers to urgent requests, each a path and a body, that take effect in order in one round trip."""

        def send(login: str) -> list[Reply]:
            requests = [("POST", f"/v3/{path}", login + NEEDS_LEADER, body) for path, body in posts]
            return self.http.pipeline(requests, deadline, reserve=reserve)

        replies = send(login := self.logged_in(deadline))
        if self._is_stale(replies[-1]):
            replies = send(self.logged_in(deadline, stale=login))
        return map(self._body, replies)

    def _is_stale(self, reply: Reply) -> bool:
        return reply.status != 200 and bool(self._url.username) and any(text in reply.text for text in _STALE_LOGIN)

    def transact(self, writes: list[tuple[str, str]], deadline: float) -> Any:
        """The outcome if every condition held, and so every operation was applied. Else None."""
        conditions, operations = zip(*writes, strict=True)
        outcome = self.post("kv/txn", transaction(compare=conditions, success=operations), deadline, once=True)
        return outcome if outcome.get("succeeded") else None

    def logged_in(self, deadline: float, *, stale: str | None = None) -> str:
        """The header of a login other than `stale`. One thread asks for it, since etcd hashes passwords slowly."""
        if self._login is not None and stale is None:
            return self._login
        return self._logging_in.run(deadline, self._log_in, stale, deadline)

    def _log_in(self, stale: str | None, deadline: float) -> str:
        if self._login is None or self._login == stale:
            body = json.dumps({"name": self._url.username, "password": self._url.password})
            reply = self.http.request("POST", "/v3/auth/authenticate", NEEDS_LEADER, body, deadline, urgent=True)
            if "authentication is not enabled" in reply.text:
                self._login = ""  # so that clients can get their passwords before it is
            else:
                token = self._body(reply)["token"]
                self.http.secrets = (token, *self._passwords)
                self._login = header("Authorization", token)
        return self._login

    def _body(self, reply: Reply) -> Any:
        """Only etcd's own header makes a reply an answer: without it, `{}` would mean that nothing is there."""
        body = parse_object(reply.body)
        body = body.get("result", body)  # a stream's first message
        if reply.status != 200 or not isinstance(body, dict) or "header" not in body:
            raise self.error(reply)
        return body

    def error(self, reply: Reply) -> Exception:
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
            return self.http.unexpected(reply, cure)
        if "lease not found" in text:
            return SessionGone()
        for symptom, problem in {
            "authentication failed": "refused the user name or password: check those in the URL",
            "user name is empty": "needs a login: write user:password@ in the URL",
            "permission denied": f"denied permission: grant the user readwrite on the prefix /{self.namespace}/",
            "too large lease TTL": "refused the TTL: ask for a shorter one",
        }.items():
            if symptom in text:
                self.http.leave(reply)
                return ConfigError(f"{etcd} {problem}")
        if "space exceeded" in text:
            return self.http.refused(reply, f"is out of space: {ALARM_CURE}")
        if "for learner" in text:
            return self.http.refused(reply, "is a learner: promote it, or take it out of the URL")
        if reply.status in (400, 403, 413) and not any(stale in text for stale in _STALE_LOGIN):
            return self.http.refused(reply, f"refused the request ({text}): check its limits and access rules")
        return self.http.unavailable(reply, text)
