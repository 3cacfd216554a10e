"""The demo's record of who led when: live lanes on a terminal, and plain lines anywhere else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from leaderlib.clock import now

_LOOKS = {"leading": ("█", "green"), "waiting": ("·", "dim"), "frozen": ("░", "cyan"), "dead": ("x", "red")}


class Term(NamedTuple):
    start: float
    end: float
    """The latest that its lease said it was valid until, or its server's death."""
    server: str
    token: int


class Timeline:
    def __init__(self, servers: Sequence[str]) -> None:
        self._began = now()
        self._terms: dict[int, Term] = {}
        self._marks = {server: [(0.0, "waiting")] for server in servers}
        self._console = Console(highlight=False)
        self._live = Live(console=self._console, get_renderable=self._lanes, refresh_per_second=10)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def note(self, text: str) -> None:
        self._console.print(Text.assemble((f"{now() - self._began:5.1f} s  ", "dim"), text), soft_wrap=True)

    def led(self, server: str, token: int, at: float, until: float) -> None:
        start = self._terms[token].start if token in self._terms else at
        self._terms[token] = Term(start, until, server, token)

    def mark(self, server: str, state: str, at: float) -> None:
        self._marks[server].append((at, state))

    def terms(self) -> list[Term]:
        deaths = {server: marks[-1][0] for server, marks in self._marks.items() if marks[-1][1] == "dead"}
        terms = self._terms.copy().values()
        return sorted(term._replace(end=min(term.end, deaths.get(term.server, term.end))) for term in terms)

    def _lanes(self) -> Text:
        terms, moment = self.terms(), now()

        def state(server: str, at: float) -> tuple[str, str]:
            marked = [state for since, state in self._marks[server] if since <= at][-1]
            token = next((term.token for term in terms if term.server == server and term.start <= at < term.end), 0)
            return ("leading", f", token {token}") if token and marked == "waiting" else (marked, "")

        width = max(self._console.width - 42, 10)
        step = max(moment - self._began, 12) / width
        lanes = Text()
        for server in self._marks:
            moments = [at for column in range(width) if (at := self._began + column * step) <= moment]
            lanes.append(f"\n{server:>7}  ")
            for at in moments:
                lanes.append(*_LOOKS[state(server, at)[0]])
            lanes.append(" " * (width - len(moments) + 1) + "".join(state(server, moment)))
        return lanes
