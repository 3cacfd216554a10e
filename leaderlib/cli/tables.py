"""Output for people. Whatever a name or a value holds, it is shown as text."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from leaderlib.cli.exits import printable


def show(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(column, overflow="fold") for column in columns),
        title=Text(printable(title), style="bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        min_width=len(title),
    )
    for row in rows:
        table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 100_000)  # one row a line, for grep
    console.print(table)
    console.print()
