"""The entries of etcd's key-value store, and the parts of a transaction on them."""

from __future__ import annotations

from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from typing import Any

from leaderlib.contract import Claim, Record, claim_id

# The transactions are text because encoding them shows in the time of an uncontended lock. Only base64 and digits go
# into them. A comparison with nothing but a key says that its version is 0: it is absent.
ABSENT = '{"key":"%s"}'
PUT = '{"request_put":{"key":"%s","value":"%s","lease":"%s"}}'
DELETE = '{"request_delete_range":{"key":"%s"}}'
READ = '{"request_range":{"key":"%s"}}'
UNCHANGED = '{"key":"%s","target":"MOD","mod_revision":"%s"}'
_VALUE_IS = '{"key":"%s","target":"VALUE","value":"%s"%s}'


def transaction(**branches: Sequence[str]) -> str:
    return "{" + ",".join([f'"{name}":[{",".join(parts)}]' for name, parts in branches.items()]) + "}"


def has_claim(key: str, claim: Claim) -> str:
    """Comparisons that hold only while `key` has this claim's record."""
    return _VALUE_IS % (key, encode(claim.data), "") if claim.data else has_id(key, claim.id)


def has_id(key: str, id: str) -> str:
    after, before = (encode(f'{{"id":"{id}{end}') for end in '"#')  # between lies all that has this id
    return _VALUE_IS % (key, after, ',"result":"GREATER"') + "," + _VALUE_IS % (key, before, ',"result":"LESS"')


def prefix(path: str) -> dict[str, Any]:
    return {"key": encode(path), "range_end": encode(path[:-1] + chr(ord(path[-1]) + 1))}


def encode(text: str) -> str:
    return b2a_base64(text.encode(), newline=False).decode()


def decode(text: str) -> str:
    return a2b_base64(text).decode(errors="replace")


def entries_of(outcome: Any) -> list[Any]:
    """What the reads of a transaction found, in their order."""
    return [entry for found in outcome["responses"] for entry in found["response_range"].get("kvs", ())]


def records_of(found: Any) -> list[Record]:
    return [record_of(entry) for entry in found.get("kvs", ())]


def record_of(entry: Any) -> Record:
    data = decode(entry.get("value", ""))
    return Record(claim_id(data), int(entry["create_revision"]), data)


def topics_of(entry: Any) -> tuple[str, str]:
    """The key that a stored entry belongs to, and the topic that it has if it is a shared claim."""
    segments = decode(entry["key"]).split("/")
    key = "/".join(segments[2:4])
    return key, f"{key}/{segments[-1]}"
