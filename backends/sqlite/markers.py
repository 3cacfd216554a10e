"""An empty, hidden file beside the database for each open session.

Markers outlive a deleted file and dropped tables. They tell whoever finds the tables new that leases may still be
valid, and for how long.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Marker(NamedTuple):
    path: Path
    session: str
    ttl: float

    def remove(self) -> None:
        with suppress(OSError):  # gone already, or another user's in a sticky folder
            self.path.unlink()


def marker_for(database: str, session: str, ttl: float) -> Marker:
    path = Path(database)
    return Marker(path.with_name(f".{path.name}.{session}.ttl={ttl:.3f}"), session, ttl)


def markers_of(database: str) -> list[Marker]:
    folder, name = os.path.split(database)
    pattern = re.compile(rf"\.{re.escape(name)}\.([0-9a-f]{{32}}@[-.0-9]+)\.ttl=(\d+\.\d+)")
    matches = filter(None, map(pattern.fullmatch, os.listdir(folder)))
    return [Marker(Path(folder, match[0]), match[1], float(match[2])) for match in matches]
