"""The entries of Consul's key-value store, and the operations of a transaction on them."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

from leaderlib.contract import Record, claim_id

OPERATIONS = 64  # the most that one transaction may hold


def operation(verb: str, path: str, **fields: object) -> object:
    return {"KV": {"Verb": verb, "Key": path, **fields}}


def deletion(entry: Any) -> object:
    return operation("delete-cas", entry["Key"], Index=entry["ModifyIndex"])


def batches(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + OPERATIONS] for start in range(0, len(items), OPERATIONS)]


def beside(path: str, name: str) -> str:
    return f"{path.rpartition('/')[0]}/{name}"


def quote(path: str) -> str:
    """Consul decodes a URL's path but not a transaction's keys, and both must name the same entry."""
    return path.replace("%", "%25")


def encode(text: str) -> str:
    return b64encode(text.encode()).decode()


def decode(entry: Any) -> str:
    return b64decode(entry["Value"] or "").decode(errors="replace")


def record_of(entry: Any) -> Record:
    data = decode(entry)
    return Record(claim_id(data), entry["CreateIndex"], data)


def topics_of(path: str) -> tuple[str, str]:
    """The key that a stored entry belongs to, and the topic that it has if it is a shared claim."""
    segments = path.split("/")
    key = "/".join(segments[1:3])
    return key, f"{key}/{segments[-1]}"
