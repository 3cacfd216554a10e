"""Requests to Consul's HTTP API, and what each of its replies means."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from leaderlib.errors import ConfigError
from leaderlib.url import Url

from ..transport.http import HttpClient, header, tls_from
from ..transport.http_connection import Reply
from .kv import batches, deletion, quote


class ConsulApi:
    namespace: str

    def __init__(self, url: Url) -> None:
        secure = url.scheme == "consuls"
        url.allow("token", tls=secure)
        if url.path:
            raise ConfigError("a Consul URL has no path: use ?namespace= to choose the prefix of the keys")
        if url.username or url.password:
            raise ConfigError("Consul has no passwords: give an ACL token with ?token= or CONSUL_HTTP_TOKEN")
        token = url.options.get("token", os.environ.get("CONSUL_HTTP_TOKEN", "").strip())
        self.headers = header("X-Consul-Token", token) if token else ""
        self.http = HttpClient("Consul", url.endpoints(8500), tls_from(url) if secure else None)
        self.http.secrets = (token,)
        self._may_read = False

    def request(
        self, method: str, path: str, deadline: float, body: object = None, *, urgent: bool = False, once: bool = False
    ) -> Reply:
        text = json.dumps(body) if body else ""
        return self.http.request(method, f"/v1/{path}", self.headers, text, deadline, urgent=urgent, once=once)

    def pipeline(self, requests: Sequence[tuple[str, str, object]], deadline: float, *, reserve: bool) -> list[Reply]:
        """Each request is a method, a path and a body. See `HttpClient.pipeline`."""
        framed = [
            (verb, f"/v1/{path}", self.headers, json.dumps(body) if body else "") for verb, path, body in requests
        ]
        return self.http.pipeline(framed, deadline, reserve=reserve)

    def get(self, path: str, deadline: float, *, urgent: bool = False) -> Any:
        return self.parse(self.request("GET", path, deadline, urgent=urgent))

    def has_session(self, session: str, deadline: float, *, urgent: bool = False) -> bool:
        return bool(self.get(f"session/info/{session}?consistent", deadline, urgent=urgent))

    def listing(self, query: str, deadline: float, *, urgent: bool = False, certain: bool = False) -> Any:
        """Unless `certain`, the right to read is checked only at first, and after a denial."""
        found = self.get(f"kv/{quote(f'{self.namespace}/{query}')}&consistent", deadline, urgent=urgent)
        if not found and (certain or not self._may_read):
            # A listing silently leaves out what the token may not see. A read of one key is refused aloud.
            self.get(f"kv/{quote(self.namespace)}/", deadline, urgent=urgent)
        self._may_read = True
        return found or ()

    def entries(self, deadline: float) -> Any:
        return self.listing("?recurse", deadline, urgent=True, certain=True)

    def transact(
        self, operations: Sequence[object], deadline: float, *, urgent: bool = False, once: bool = False
    ) -> tuple[Any, dict[int, str]]:
        """The results, or else the reason for each operation that failed, by its position."""
        return self.outcome(self.request("PUT", "txn?consistent", deadline, operations, urgent=urgent, once=once))

    def outcome(self, reply: Reply) -> tuple[Any, dict[int, str]]:
        """That of a transaction."""
        if reply.status != 409:
            return self.field(reply, "Results"), {}
        errors = {error["OpIndex"]: error["What"] for error in self.field(reply, "Errors", 409)}
        if any("Permission denied" in reason for reason in errors.values()):  # the same status as a lost race
            raise self._denied()
        return None, errors

    def delete_all(self, entries: Sequence[Any], deadline: float) -> None:
        """Those that have not changed since they were read."""
        for batch in batches(entries):
            while batch:
                _, errors = self.transact([deletion(entry) for entry in batch], deadline, urgent=True)
                batch = [entry for n, entry in enumerate(batch) if errors and n not in errors]

    def parse(self, reply: Reply) -> Any:
        """The result of a read. Only Consul's own header makes a 404 or an empty list mean that nothing is there."""
        if reply.status not in (200, 404) or b"x-consul-index" not in reply.headers:
            raise self.error(reply)
        if reply.status == 404 or reply.text == "null":
            return None
        if not isinstance(found := reply.json(), list):
            raise self.error(reply)
        return found

    def field(self, reply: Reply, name: str, status: int = 200) -> Any:
        if reply.status != status or not isinstance(body := reply.json(), dict) or name not in body:
            raise self.error(reply)
        return body[name]

    def error(self, reply: Reply) -> Exception:
        # A page may quote the request, and both sessions and tokens are UUIDs.
        reply = reply._replace(body=re.sub(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", b"...", reply.body))
        text = "" if reply.text.startswith("<") else reply.text  # a gateway's page may say anything
        consul = f"Consul at {reply.endpoint}"
        if "ACL not found" in text:
            self.http.leave(reply)
            return ConfigError(f"{consul} does not know the ACL token: check ?token= or CONSUL_HTTP_TOKEN")
        if "Permission denied" in text:
            self.http.leave(reply)
            return self._denied()
        if "HTTPS server" in text:
            return ConfigError(f"{consul} expects TLS: write consuls://")
        return self.http.unexpected(reply, "check the host and port, and any gateway before it")

    def _denied(self) -> ConfigError:
        self._may_read = False
        return ConfigError(
            f"{self.http.name} denied permission: give ?token= or CONSUL_HTTP_TOKEN an ACL token with write on "
            f'key_prefix "{self.namespace}/" and on session_prefix ""'
        )
