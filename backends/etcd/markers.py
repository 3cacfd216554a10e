"""Markers keep a successor out after an etcd lease has been revoked.

A lease that is revoked looks like one that has run out, though its holder still counts on it. So each session has a
second lease, which keeps a *marker* beside each of its leases' claims. A name is free only once both are gone.
"""

from __future__ import annotations

from typing import Any

from leaderlib import records
from leaderlib.contract import Claim, NotYet

from ..transport.observations import Observations
from .api import EtcdApi
from .kv import DELETE, PUT, UNCHANGED, decode, encode
from .leases import Lease

_MARKER = '{"id":"%s","v":1,"ttl":%d}'


class Markers:
    def __init__(self, api: EtcdApi) -> None:
        self._api = api
        self._observations = Observations()

    def key(self, claim: Claim) -> str:
        return encode(f"/{self._api.namespace}/{claim.key}/marker")

    def mark(self, claim: Claim, lease: Lease, ttl: int) -> str:
        """The operation that writes the claim's marker."""
        return PUT % (self.key(claim), encode(_MARKER % (claim.id, ttl)), lease.ids[0])

    def wait_out(self, marker: Any, deadline: float) -> None:
        """For a marker without its claim. Raises NotYet until it goes, or a live session has kept it for its TTL."""
        key, revision = marker["key"], int(marker["mod_revision"])
        if (ttl := records.parse(decode(marker.get("value", "")), ttl=int).get("ttl", 0)) <= 0:
            raise NotYet(f"{decode(key)} cannot be read: upgrade leaderlib, or delete it if nobody holds the name", 1)
        if self._observations.lapses_in(key, ttl, revision) > 0:
            raise NotYet("the last holder's etcd lease ended without a release, so its TTL must pass", 0.1)
        self._api.transact([(UNCHANGED % (key, revision), DELETE % key)], deadline)
