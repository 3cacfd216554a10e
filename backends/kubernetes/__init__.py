"""Kubernetes. A claim is a Lease, a session is a label, and a token is the resource version of the grant.

Nothing expires by itself here. A claim lapses for whoever has seen its Lease unchanged for the Lease's duration, and
every write is a compare-and-swap on the resource version, so a renewal and a takeover cannot both succeed.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
import threading
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from typing import Any, Self
from urllib.parse import unquote

from leaderlib.contract import Backend, Claim, Finding, Grant, NotYet, Record, claim_id
from leaderlib.errors import ConfigError
from leaderlib.url import Url

from ..transport.claims import need_own_connection
from ..transport.observations import Observations
from ..transport.streams import Stream, Streams
from .api import VERBS, LeaseApi
from .credentials import Credentials
from .lease import CLAIM, KEY, NAMESPACE, SESSION, TOKEN, VALUE, WRITE, Lease

_WRITERS = 8
_BATCH = 8


class KubernetesBackend(Backend):
    _written: dict[str, Lease]
    """The last write of each claim, by id. It saves the read before a compare-and-swap."""

    def __init__(self, url: Url) -> None:
        url.allow("kubeconfig", "context")
        if url.username or url.password or url.path or not re.fullmatch(r"[a-z0-9-]{0,63}", url.host):
            raise ConfigError("write kubernetes:// or kubernetes://namespace: the pod or a kubeconfig names the server")
        self._api = LeaseApi(Credentials(url.options.get("kubeconfig"), url.options.get("context")), url.host)
        self.forked()

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def open(self, deadline: float) -> Grant:
        session = os.urandom(16).hex()
        self.renew(session, (), deadline)
        return Grant(session, math.ceil(self.ttl))

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        if not claims:
            self._get(self._name("session/none"), deadline, urgent=True)  # so that an outage is not hidden
        standing: list[str] = []

        reserve = need_own_connection(claims)

        def extend(lease: Lease) -> Lease | None:
            return self._write(self._extending(lease, {}), deadline, urgent=True)

        def extend_all(batch: Sequence[Claim]) -> None:
            known = [self._extending(lease, {}) for claim in batch if (lease := self._written.get(claim.id))]
            written = map(self._note_written, self._api.update_all(known, deadline, reserve=reserve))
            extended = {lease.record.id for lease in written if lease.record}
            standing.extend(c.id for c in batch if c.id in extended or self._change(c, extend, deadline, urgent=True))

        _for_each([claims[start : start + _BATCH] for start in range(0, len(claims), _BATCH)], extend_all, 1)
        self._written = {each: lease for each in standing if (lease := self._written.get(each))}
        return standing

    def close(self, session: str, deadline: float) -> None:
        while leases := self._list(f"{SESSION}={session}", deadline):
            _for_each(leases, lambda lease: self._vacate(lease, deadline), _BATCH)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        name = self._name_of(claim)
        # No transaction spans two objects. `unless` serves only fairness, so a look beforehand will do.
        blocker = self._get(self._name(unless), deadline) if unless and not claim.shared else None
        blocked = bool(blocker and self._alive(blocker, deadline))
        if not blocked and (granted := self._write(self._granting(claim, None), deadline)):
            return self._checked(granted, deadline)
        if not (lease := self._get(name, deadline)):
            return None
        if lease.holds(claim):
            return self._checked(lease, deadline)
        if lease.record and (left := self._lapses_in(lease)) > 0:
            if record := self._alive(lease, deadline):
                return record
            reason = f"the Lease {name} looks abandoned, but must be seen unchanged for {lease.duration:g} s"
            raise NotYet(reason, min(left, 0.5))
        granted = None if blocked else self._write(self._granting(claim, lease), deadline)
        return self._checked(granted, deadline) if granted else None

    def _checked(self, granted: Lease, deadline: float) -> Record | None:
        if granted.raw["metadata"].get("ownerReferences"):  # each write of ours removes them
            self._vacate(granted, deadline)
            raise ConfigError(
                f"the Lease {granted.name} was given an owner, so the garbage collector could delete it under its "
                f"holder: exempt Leases with the label {NAMESPACE} from the admission policy that adds ownerReferences"
            )
        return granted.record

    def release(self, claim: Claim, deadline: float) -> None:
        self._change(claim, lambda lease: self._vacate(lease, deadline), deadline)
        self._written.pop(claim.id, None)

    def read(self, key: str, deadline: float) -> list[Record]:
        leases = self._list(f"{KEY}={self._hash(key)}", deadline)
        return [record for lease in leases if (record := self._standing(lease, deadline))]

    def load(self, key: str, deadline: float) -> str | None:
        lease = self._get(self._name(key), deadline)
        return lease.notes.get(VALUE) if lease else None

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        return self._change(
            guard, lambda lease: self._write(self._extending(lease, {VALUE: value}), deadline), deadline
        )

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        keys = {lease.notes.get(KEY, "") for lease in self._list(f"{NAMESPACE}={self._hash('')}", deadline)}
        return {key for key in keys if key.startswith(f"{kind}/")}

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._streams.watch(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._streams.unwatch(topic)

    def resume_watches(self) -> None:
        self._streams.resume()

    def diagnose(self, deadline: float) -> list[Finding]:
        version = self._api.parse(self._api.request("GET", "/version", deadline), "gitVersion")["gitVersion"]
        namespace = self._api.namespace(deadline)

        def allowed(verb: str) -> Any:
            action = {"namespace": namespace, "verb": verb, "group": "coordination.k8s.io", "resource": "leases"}
            path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
            reply = self._api.request("POST", path, deadline, {"spec": {"resourceAttributes": action}})
            return self._api.parse(reply, "status")["status"]["allowed"]

        missing = ", ".join(verb for verb in VERBS if not allowed(verb))
        result = f"leases in {namespace}: " + (f"may not {missing}" if missing else "all that is needed")
        return [Finding("version", f"Kubernetes {version}"), Finding("role", result, missing and f"allow {missing}")]

    def disconnect(self) -> None:
        self._streams.close()
        self._api.disconnect()

    def forked(self) -> None:
        self._api.forked()
        self._streams = Streams(self._follow)
        self._observations = Observations()
        self._written = {}

    def _lapses_in(self, lease: Lease) -> float:
        """Having seen a Lease unchanged for its duration is the only ground for taking it over."""
        return self._observations.lapses_in(lease.name, lease.duration, lease.version)

    def _standing(self, lease: Lease, deadline: float) -> Record | None:
        """The record, unless it has lapsed. Then it is cleared away."""
        if not (record := lease.record):
            return None
        if (left := self._lapses_in(lease)) <= 0:
            with contextlib.suppress(ConfigError):  # an observer may have no right to write
                self._vacate(lease, deadline)
            return None
        # Without this hint, a dead holder would look alive to every short-lived caller. It never grants anything.
        # A write in the future means that the server's clock has stepped back, and proves no life either.
        return record._replace(expires_in=left, overdue=abs(lease.raw["age"]) > lease.duration)

    def _alive(self, lease: Lease, deadline: float) -> Record | None:
        record = self._standing(lease, deadline)
        return record if record and not record.overdue else None

    def _change(self, claim: Claim, write: Callable[[Lease], object], deadline: float, *, urgent: bool = False) -> bool:
        """Applies a compare-and-swap to the newest version, if the claim stands."""
        lease = self._written.get(claim.id) or self._get(self._name_of(claim), deadline, urgent=urgent)
        while lease and lease.holds(claim):
            if write(lease):
                return True
            lease = self._get(lease.name, deadline, urgent=urgent)
        return False

    def _granting(self, claim: Claim, vacant: Lease | None) -> Any:
        labels = {NAMESPACE: self._hash(""), KEY: self._hash(claim.key), SESSION: claim.session}
        notes = {KEY: claim.key, CLAIM: claim.data}
        if vacant and VALUE in vacant.notes:
            notes[VALUE] = vacant.notes[VALUE]
        metadata = vacant.raw["metadata"] if vacant else {"name": self._name_of(claim)}
        spec = {
            "holderIdentity": str(json.loads(claim.data).get("identity", claim.id)),
            "leaseDurationSeconds": math.ceil(self.ttl),
            "acquireTime": _timestamp(),
            "renewTime": _timestamp(),
        }
        return {"metadata": metadata | {"labels": labels, "annotations": notes}, "spec": spec}

    def _extending(self, lease: Lease, changes: dict[str, str]) -> Any:
        # A write that changes nothing keeps its version, and the wall clock may stand still.
        notes = {TOKEN: str(lease.version)} | lease.notes | changes | {WRITE: str(lease.version)}
        spec = lease.raw["spec"] | {"renewTime": _timestamp()}
        metadata = lease.raw["metadata"] | {"annotations": notes}
        metadata.pop("ownerReferences", None)  # as in `_write`
        return {"metadata": metadata, "spec": spec}

    def _vacate(self, lease: Lease, deadline: float) -> object:
        """Deletes the Lease, unless it must stay for its value."""
        metadata = lease.raw["metadata"]
        self._observations.forget(lease.name)
        if VALUE not in lease.notes:
            unchanged = {"preconditions": {"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]}}
            return self._api.call("DELETE", f"/{lease.name}", deadline, unchanged)
        labels = {name: text for name, text in metadata["labels"].items() if name != SESSION}
        notes = {name: text for name, text in lease.notes.items() if name not in (CLAIM, TOKEN, WRITE)}
        return self._write({"metadata": metadata | {"labels": labels, "annotations": notes}, "spec": {}}, deadline)

    def _write(self, body: Any, deadline: float, *, urgent: bool = False) -> Lease | None:
        body["metadata"].pop("ownerReferences", None)  # the garbage collector deletes a Lease with its owner
        # An update would create a Lease that has been deleted, if it did not carry the old one's uid.
        if "uid" in body["metadata"]:
            raw = self._api.call("PUT", f"/{body['metadata']['name']}", deadline, body, urgent=urgent)
        else:
            raw = self._api.call("POST", "", deadline, body)
        return self._note_written(raw) if raw else None

    def _note_written(self, raw: Any) -> Lease:
        lease = Lease.parse(raw)
        if record := lease.record:
            self._written[record.id] = lease
        return lease

    def _get(self, name: str, deadline: float, *, urgent: bool = False) -> Lease | None:
        raw = self._api.call("GET", f"/{name}", deadline, urgent=urgent)
        return Lease.parse(raw) if raw else None

    def _list(self, selector: str, deadline: float) -> list[Lease]:
        return [Lease.parse(raw) for raw in self._api.call("GET", f"?labelSelector={selector}", deadline)["items"]]

    def _follow(self, stream: Stream) -> None:
        if not stream.topic:
            selector = f"labelSelector={NAMESPACE}={self._hash('')}"
        elif stream.topic.count("/") == 1:
            selector = f"labelSelector={KEY}={self._hash(stream.topic)}"
        else:
            selector = f"fieldSelector=metadata.name={self._name(stream.topic)}"
        known: dict[str, int] = {}
        for change, raw in self._api.events(selector, stream):
            lease = Lease.parse(raw)
            notes, before = lease.notes, known.pop(lease.name, None)
            if change == "DELETED":
                self._observations.forget(lease.name)
            else:
                self._lapses_in(lease)  # dates each renewal, so that the last one starts the countdown
                known[lease.name] = hash((notes.get(CLAIM), notes.get(VALUE)))
            if change == "DELETED" or known[lease.name] != before:
                key = notes.get(KEY, "")
                stream.changed(key, f"{key}/{claim_id(notes.get(CLAIM, ''))}")

    def _name_of(self, claim: Claim) -> str:
        return self._name(f"{claim.key}/{claim.id}" if claim.shared else claim.key)

    def _name(self, topic: str) -> str:
        """A DNS name: the words are for people, and the hash keeps names apart."""
        words = re.findall(r"[a-z0-9]+", unquote("/".join([self.namespace, *topic.split("/")[:2]])).lower())
        return f"{'-'.join(words)[:60]}-{self._hash(topic)}"

    def _hash(self, topic: str) -> str:
        return hashlib.sha256(f"{self.namespace}/{topic}".encode()).hexdigest()[:32]


def _timestamp() -> str:
    """For people and for kubectl. Nothing is decided by it."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _for_each(items: Sequence[Any], action: Callable[[Any], object], per_writer: int) -> None:
    """Each Lease takes a request of its own, so many are written side by side. Raises the first error."""
    pending, errors = iter(list(items)), []

    def work() -> None:
        try:
            for item in pending:
                action(item)
        except Exception as error:
            errors.append(error)

    # An executor would refuse work once the main thread has ended, while other threads may still hold leases.
    writers: list[threading.Thread] = []
    with contextlib.suppress(RuntimeError):  # no thread to spare, so fewer do the work
        while len(writers) < min(_WRITERS, (len(items) - 1) // per_writer):
            (writer := threading.Thread(target=work, daemon=True)).start()
            writers.append(writer)
    work()
    for writer in writers:
        writer.join()
    if errors:
        raise errors[0]
