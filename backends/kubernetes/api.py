"""The Leases of one Kubernetes namespace, over the API server's REST interface."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

from leaderlib.clock import now
from leaderlib.errors import ConfigError

from ..transport.http import HttpClient
from ..transport.http_connection import Reply, parse_object
from ..transport.streams import CONNECT_TIMEOUT, SILENCE, Stream
from .credentials import Access, Credentials

VERBS = ("get", "list", "watch", "create", "update", "delete")
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/%s/leases"
_JSON = "Content-Type: application/json\r\nUser-Agent: leaderlib\r\n"


class LeaseApi:
    """Each Lease that `call` returns has an extra field, `age`: the seconds since its last write, as the server saw."""

    def __init__(self, credentials: Credentials, namespace: str) -> None:
        self._credentials, self._namespace = credentials, namespace
        self._clients: dict[object, HttpClient] = {}

    def call(self, method: str, path: str, deadline: float, body: object = None, *, urgent: bool = False) -> Any:
        """None if the Lease is absent, or is not in the state that a write expected."""
        reply = self.request(method, self._leases(deadline) + path, deadline, body, urgent=urgent)
        # The same codes from a gateway, or for a namespace that is missing, say nothing of the Lease.
        if reply.status in (404, 409) and (_status(reply).get("details") or {}).get("kind") == "leases":
            return None
        if reply.status == 409 and _status(reply).get("reason") == "Conflict":
            return None
        found = self.parse(reply, "items" if path.startswith("?") else "metadata")
        if found.get("kind") not in ("Lease", "LeaseList", "Status" if method == "DELETE" else "Lease"):
            raise self._error(reply)
        for lease in found.get("items", [found] if found["kind"] == "Lease" else []):
            lease["age"] = _age(lease, reply)
        return found

    def update_all(self, leases: Sequence[Any], deadline: float, *, reserve: bool) -> list[Any]:
        """For a renewal, in one round trip. Returns those that were written. `call` can tell why others were not."""
        access = self._credentials.latest(deadline)
        folder = access.prefix + _LEASES % (self._namespace or access.namespace)
        headers = access.headers + _JSON
        requests = [("PUT", f"{folder}/{each['metadata']['name']}", headers, json.dumps(each)) for each in leases]
        try:
            replies = self._client(access).pipeline(requests, deadline, reserve=reserve)
        except ConfigError:  # TLS, and a plugin may have a newer certificate
            self._credentials.doubt(access)
            raise
        found = ((parse_object(reply.body), reply) for reply in replies if reply.status == 200)
        return [raw | {"age": _age(raw, reply)} for raw, reply in found if raw.get("kind") == "Lease"]

    def events(self, selector: str, stream: Stream) -> Iterator[tuple[str, Any]]:
        """What exists now, and then each change. Starting from the present needs no history."""
        deadline = now() + CONNECT_TIMEOUT
        access = self._credentials.get(deadline)
        path = f"{access.prefix}{self._leases(deadline)}?watch=true&{selector}"
        with self._client(access).stream(deadline) as connection, stream.over(connection):
            connection.send([("GET", path, access.headers + _JSON, "")], deadline)
            if (status := connection.status(deadline)) == 401:
                self._credentials.get(deadline, refused=access)
                return
            if status != 200:
                raise self._error(connection.reply(deadline))
            stream.in_place()
            for event in map(parse_object, connection.lines(SILENCE)):
                if event.get("type", "ERROR") == "ERROR":
                    return
                yield event["type"], event["object"]

    def namespace(self, deadline: float) -> str:
        return self._namespace or self._credentials.get(deadline).namespace

    def request(self, method: str, path: str, deadline: float, body: object = None, *, urgent: bool = False) -> Reply:
        reply = self._send(method, path, deadline, body, urgent)
        if reply.status != 403 or not _status(reply):
            return reply
        # A server that has just started denies everything, this probe too, until it has loaded the roles.
        probe = self._send("GET", "/readyz", deadline, None, urgent)
        if probe.status >= 500 or (probe.status == 403 and b"cannot get path" in probe.body):
            raise self._clients[reply.endpoint].unavailable(reply, "it denies permission, but is not ready yet")
        return self._send(method, path, deadline, body, urgent)

    def _send(self, method: str, path: str, deadline: float, body: object, urgent: bool) -> Reply:
        text, refused = json.dumps(body) if body else "", None
        while True:
            access = self._credentials.get(deadline, refused=refused)
            client, headers = self._client(access), access.headers + _JSON
            try:
                reply = client.request(method, access.prefix + path, headers, text, deadline, urgent=urgent)
            except ConfigError:  # TLS, and a plugin may have a newer certificate
                self._credentials.doubt(access)
                raise
            if reply.status != 401 or refused:
                return reply
            refused = access  # tokens rotate and expire
            if not access.headers:
                client.disconnect()  # a client certificate is shown only once, when connecting

    def parse(self, reply: Reply, field: str) -> Any:
        """The body, which is the API server's own only if it has this field."""
        if reply.status >= 300 or field not in (body := parse_object(reply.body)):
            raise self._error(reply)
        return body

    def disconnect(self) -> None:
        for client in list(self._clients.values()):
            client.disconnect()

    def forked(self) -> None:
        self._credentials.forked()
        for client in self._clients.values():
            client.forked()

    def _leases(self, deadline: float) -> str:
        return _LEASES % self.namespace(deadline)

    def _client(self, access: Access) -> HttpClient:
        if not (client := self._clients.get(access.endpoint)):
            client = HttpClient(
                "Kubernetes", [access.endpoint], None, access.server_name, tls_source="in the kubeconfig"
            )
            client = self._clients.setdefault(access.endpoint, client)
        client.secrets = access.headers.split()[-1:]
        client.tls = (lambda: context) if (context := access.tls) else None
        return client

    def _error(self, reply: Reply) -> Exception:
        kubernetes, client = f"Kubernetes at {reply.endpoint}", self._clients[reply.endpoint]
        if not (status := _status(reply)):
            return client.unexpected(reply, "check the server's address, and any gateway before it")
        message = str(status.get("message", ""))[:400]
        if reply.status == 401:
            return ConfigError(f"{kubernetes} refused the credentials: check the service account or the kubeconfig")
        if reply.status == 403 and "cannot " in message:  # and not a quota or an admission policy
            return ConfigError(f"{kubernetes} denied permission ({message}): allow {', '.join(VERBS)} on leases")
        if reply.status < 500 and reply.status not in (408, 410, 429):
            return client.refused(reply, f"refused the request ({message})")
        return client.unavailable(reply, message)


def _status(reply: Reply) -> dict[str, Any]:
    """The API server's account of a failure. Empty if the reply is not one."""
    body = parse_object(reply.body)
    return body if body.get("kind") == "Status" else {}


def _age(lease: Any, reply: Reply) -> float:
    """From the API server's clock alone, to within a second."""
    writes = [datetime.fromisoformat(f["time"]) for f in lease["metadata"].get("managedFields", ()) if "time" in f]
    if not writes or b"date" not in reply.headers:
        return float("inf")
    try:
        return (parsedate_to_datetime(reply.headers[b"date"].decode()) - max(writes)).total_seconds()
    except (ValueError, TypeError):  # a gateway's own Date
        return float("inf")
