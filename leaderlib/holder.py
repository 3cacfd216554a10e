"""Who has a name."""

from typing import NamedTuple


class Holder(NamedTuple):
    """Who has a name, or is a member of a group."""

    identity: str
    token: int
    value: str
