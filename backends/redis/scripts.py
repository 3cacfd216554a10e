"""The commands that run scripts.lua, and the meaning of their replies."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha1
from pathlib import Path
from typing import Any

from leaderlib.contract import Claim, Record, claim_id

Command = tuple[str | int, ...]

GONE, GUARDED = -1, -2
WHOLE, HEAD = -1, 139
"""The last byte of a record to read: all of it, or enough for its token and id."""

_preamble, *_sections = re.split(r"(?m)^--- (\w+).*", Path(__file__).with_suffix(".lua").read_text())
_SOURCES = {
    name: re.sub(r"(?m)^ +|-- .*", "", _preamble + body)  # each new connection sends them
    for name, body in zip(_sections[::2], _sections[1::2], strict=True)
}
LOAD: list[Command] = [("SCRIPT", "LOAD", source) for source in _SOURCES.values()]


class Scripts:
    """For one namespace. Each attribute is the start of a command, to which the script's arguments are added."""

    def __init__(self, namespace: str) -> None:
        self.prefix = f"{{{namespace}}}:"  # one hash tag, so one Cluster slot
        self.open = self._command("open")
        self.renew = self._command("renew")
        self.close = self._command("close")
        self.claim = self._command("claim")
        self.seal = self._command("seal")
        self.release = self._command("release")
        self.read = self._command("read")
        self.load = self._command("load")
        self.store = self._command("store")
        self.scan = self._command("scan")
        self.probe = self._command("probe")
        self.epoch = self._command("epoch")

    def _command(self, name: str) -> Command:
        return "EVALSHA", sha1(_SOURCES[name].encode(), usedforsecurity=False).hexdigest(), "1", self.prefix

    def keys(self, kind: str, run: Callable[[Command], Any]) -> set[str]:
        """Scan one server for the keys of a kind."""
        pattern = re.compile(rf"{re.escape(self.prefix)}(?:value:)?({re.escape(kind)}/[^/]+)")
        found, cursor = set[str](), "0"
        while True:
            cursor, names = run((*self.scan, kind, cursor))
            found.update(match[1] for match in map(pattern.match, names) if match)
            if cursor == "0":
                return found


def address(claim: Claim) -> str:
    return f"{claim.key}/{claim.id}" if claim.shared else claim.key


def record(text: str, ms_left: int) -> Record:
    """A token of 0 marks a Redlock proposal. What leaderlib did not write still holds the key, under no id."""
    token, _, data = text.partition(" ")
    expires_in = (ms_left + 1) / 1000 if ms_left >= 0 else None
    holder = claim_id(data) if token.isdecimal() else ""
    return Record(holder, int(token), data, expires_in) if holder else Record("", 1, text, expires_in)


class Strays:
    """Finds the claims that a server lists for a session although they were released.

    A restart from an old file or a failover brings them back, and renewals would keep them for ever. A claim that
    is merely new is unknown to one renewal at most. One that is unknown to the next as well is left to expire.
    """

    def __init__(self) -> None:
        self._suspects: set[str] = set()

    def among(self, claims: Sequence[Claim]) -> set[str]:
        return self._suspects and self._suspects.difference(claim.id for claim in claims)

    def note(self, standing: Iterable[str], claims: Sequence[Claim]) -> None:
        self._suspects = set(standing).difference(claim.id for claim in claims)
