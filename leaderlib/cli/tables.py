"""Output for people. Whatever a name or a value holds, it is shown as text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from leaderlib.cli.exits import printable

_UNBROKEN = {"", "token", "slot", "outcome"}


def show(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(column, overflow="fold", no_wrap=column in _UNBROKEN) for column in columns),
        title=Text(printable(title), style="bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        padding=0,
        show_edge=False,
        min_width=len(title),
    )
    for row in rows:
        table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    console = Console()
    # Off a terminal, one row a line, for grep. A very narrow terminal wraps better than a table does.
    console.width = max(console.width, 72) if console.is_terminal else 100_000
    console.print(table)
    console.print()
