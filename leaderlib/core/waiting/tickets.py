"""The queue as it is stored. It is advice: only the claim on the name itself grants anything.

A waiter takes a ticket, which is a shared claim, and watches one ticket ahead of its own. The head of the queue
reserves the name, which turns newcomers away, and claims it at each release. So a handover wakes three processes,
however many wait. A head that leaves the name free is dead or frozen, and those behind it remove its ticket.

Ids sort by priority and then by arrival, so the order needs no read of each record and no clock.
"""

from __future__ import annotations

import re

MAX_PRIORITY = 1_000_000

GRACE = 0.25
"""How long the head may leave the name free before it is passed over, beyond the time that its requests take."""

is_ticket = re.compile(r"\d{7}-\d{12}-\w+").fullmatch


def sibling(kind: str, key: str) -> str:
    """The key of another kind that belongs to `key`: `queue/x` for `lock/x`, `queue-partition/x` for `partition/x`."""
    return kind + key[4:] if key[:5] == "lock/" else f"{kind}-{key}"


def id_prefix(priority: int, number: int, owner: str, round_trip: float) -> str:
    return f"{MAX_PRIORITY - priority:07}-{number:012}-{owner}{distance(round_trip)}"


def number_of(ticket: str) -> int:
    return int(ticket.split("-")[1])


def owner_of(ticket: str) -> str:
    """The same in each ticket that replaces this one."""
    return ticket.rpartition("-")[2].partition("r")[0]


def process_of(ticket: str) -> str:
    """An owner's name begins with that of its process, which may have several tickets."""
    return owner_of(ticket)[:10]


def distance(round_trip: float) -> str:
    """The part of a ticket's or a reservation's id that tells others how long to wait for its owner."""
    return f"r{min(int(round_trip * 1000), 1000)}n"


def grace(id: str, own_round_trip: float) -> float:
    """For the owner of that ticket or reservation: it has to be notified, read the queue, reserve and claim."""
    theirs = re.search(r"r(\d{1,4})n", id)
    return GRACE + 5 * own_round_trip + (8 * int(theirs[1]) / 1000 if theirs else 0)
