"""The requests of ZooKeeper 3.6 that kazoo has no record for."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from kazoo.exceptions import EXCEPTIONS, ZookeeperError
from kazoo.protocol import serialization as wire
from kazoo.protocol.states import ZnodeStat


class Outcome(NamedTuple):
    """Of a `Multi`: the first new container's zxid, or else which operation failed and why."""

    zxid: int = 0
    failed: int | None = None
    error: Exception | None = None


class Multi(wire.Transaction):  # type: ignore[misc]
    """kazoo's transaction, whose own parser cannot read the reply to the creation of a container."""

    @staticmethod
    def deserialize(reply: bytes, offset: int) -> Outcome:
        zxid = 0
        for index in itertools.count():
            kind, done, code = wire.multiheader_struct.unpack_from(reply, offset)
            offset += wire.multiheader_struct.size
            if done:
                break
            if kind == -1:  # all failed: those before the culprit with code 0
                if code:
                    return Outcome(0, index, error_for(code))
                offset += 4
            if kind in (wire.Create.type, wire.Create2.type):
                _, offset = wire.read_string(reply, offset)
            if kind in (wire.SetData.type, wire.Create2.type):
                zxid = zxid or ZnodeStat._make(wire.stat_struct.unpack_from(reply, offset)).czxid
                offset += wire.stat_struct.size
        return Outcome(zxid)


class _Request(NamedTuple):
    type: int
    body: bytes
    deserialize: Callable[[bytes, int], Any] | None = None

    def serialize(self) -> bytes:
        return self.body


def get_ephemerals(prefix: str) -> _Request:
    return _Request(103, wire.write_string(prefix), wire.GetChildren.deserialize)


def add_watch(path: str) -> _Request:
    """A persistent watch of a znode and its list of children. It lasts as long as the connection."""
    return _Request(106, wire.write_string(path) + wire.int_struct.pack(0))


def remove_watches(path: str) -> _Request:
    return _Request(18, wire.write_string(path) + wire.int_struct.pack(3))  # of any kind


def error_for(code: int) -> Exception:
    error: Exception = EXCEPTIONS[code]() if code in EXCEPTIONS else ZookeeperError(f"error {code}")
    return error
