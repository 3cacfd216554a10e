"""The commands that run scripts.lua, and the meaning of their replies."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha1
from pkgutil import get_data
from typing import Any, NamedTuple, Self

from leaderlib.contract import WITNESS_SLACK, Claim, Record, claim_id

from .. import restart_guard

Command = tuple[str | int, ...]

GONE, GUARDED, OVERDUE = -1, -2, -3
"""Why a claim was neither won nor lost: no session, the restart guard, or a holder that only looks dead."""
WHOLE, HEAD = -1, 140
"""The last byte of a record to read: all of it, or enough for its token and id."""

_CONSTANTS = {
    "GONE": GONE,
    "GUARDED": GUARDED,
    "OVERDUE": OVERDUE,
    "SLACK": round(WITNESS_SLACK * 1000),
    "LONGEST_GUARD": restart_guard.LONGEST * 1000,
}
_declarations = "".join(f"local {name} = {value}\n" for name, value in _CONSTANTS.items())
# Through the importer, so that they are found in a zip archive too.
_text = b"".join(get_data(__name__, name) or b"" for name in ("scripts.lua", "survey.lua")).decode()
_preamble, *_sections = re.split(r"(?m)^--- (\w+).*", _text)


class Script(NamedTuple):
    load: Command
    run: Command
    """To be followed by the keys and the arguments."""

    @classmethod
    def of(cls, source: str, keys: int) -> Self:
        digest = sha1(source.encode(), usedforsecurity=False).hexdigest()
        return cls(("SCRIPT", "LOAD", source), ("EVALSHA", digest, str(keys)))


def _source(body: str) -> str:
    """Without comments or unused functions: each new connection sends it, and each run makes its functions anew."""
    start, *functions = re.split(r"(?m)^(?=local function)", re.sub(r"-- .*", "", _preamble))
    body = re.sub(r"-- .*", "", body)
    for function in reversed(functions):
        if re.search(rf"\b{function.split()[2].partition('(')[0]}\b", body):
            body = function + body
    return re.sub(r"(?m)^ +", "", _declarations + start + body)


_SOURCES = {name: _source(body) for name, body in zip(_sections[::2], _sections[1::2], strict=True)}


def marker(generation: str) -> Script:
    """A script that does nothing, and whose presence in the server's cache says something."""
    return Script.of(f"return '{generation}'", keys=0)


class Scripts:
    """For one namespace. Each attribute is the start of a command, to which the script's arguments are added."""

    def __init__(self, namespace: str) -> None:
        self.prefix = f"{{{namespace}}}:"  # one hash tag, so one Cluster slot
        # No other namespace's process can load this one's claim, so a restart that forgets it cannot go unnoticed.
        sources = _SOURCES | {"claim": f"{_SOURCES['claim']}-- {namespace}"}
        self._scripts = {name: Script.of(source, keys=1) for name, source in sources.items()}
        self.load_survey = self._scripts["survey"].load
        self.load_others = [script.load for name, script in self._scripts.items() if name != "survey"]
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
        self.survey = self._command("survey")

    def _command(self, name: str) -> Command:
        return *self._scripts[name].run, self.prefix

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
    if not holder:
        return Record("", 1, text, expires_in)
    return Record(holder, int(token), data, expires_in, overdue=ms_left == OVERDUE)


class StaleClaims:
    """Finds the claims that a server lists for a session although they were released.

    A restart from an old file or a failover brings them back, and renewals would keep them for ever. A claim that
    is merely new is unknown to one renewal at most. One that is unknown to the next as well is removed.
    """

    def __init__(self) -> None:
        self._suspects: set[str] = set()

    def among(self, claims: Sequence[Claim]) -> set[str]:
        return self._suspects and self._suspects.difference(claim.id for claim in claims)

    def note(self, standing: Iterable[str], claims: Sequence[Claim]) -> None:
        self._suspects = set(standing).difference(claim.id for claim in claims)
