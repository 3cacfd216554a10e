"""Which fault comes when. A pure function of the seed; the nemesis decides whom "the holder" means at the time."""

import random
from typing import NamedTuple

CLIENT_CLOCK, SERVER_CLOCK = "step client clock", "step server clock"
CLIENT = ("kill client", "freeze client", "freeze client", CLIENT_CLOCK, "fork client")  # a pause is the classic danger
LINK = ("isolate client", "mute client", "lose replies", "lose packets", "reset connections", "delay client")
SERVER = ("kill server", "freeze server", "isolate server", "delay server")
QUORUM = ("deafen server", "split")
GATEWAY = ("gateway 401", "gateway 404")

ACTS = frozenset({"flush", "drop tables", "promote standby", "destroy session", "leave cluster"})
"""Done once, by the cluster's method of that name."""
CONDITIONS = frozenset({"evict keys", "refuse logins", "deny rights", "refuse writes"})
"""Switched on and off, by the cluster's method of that name."""
LOGIN_REFUSALS = frozenset({"refuse logins", "deny rights", "gateway 401"})
REFUSALS = LOGIN_REFUSALS | {"refuse writes", "gateway 404"}

STEPS = [-3600, -2, 2, 3600]
AT_ONCE = 3
"""With more, a cluster is mostly just down, and then nothing can go wrong."""
MEAN_OUTAGE = 1.5
"""Long faults are as frequent as makes them add this many seconds to the average fault."""


class Fault(NamedTuple):
    kind: str
    start: float = 0.0
    seconds: float = 0.0
    aimed: bool = True
    """Whether it hits the holder or the service's leader, if there is one to hit."""
    dice: int = 0
    """Chooses the victim otherwise, and the size of a clock step or a delay."""


def storms(seed, kinds, losses=(), *, count, size, expiry):
    """`count` lists of `size` faults. The service frees a silent holder's names after `expiry` seconds.

    Tokens outlive a loss of data only by the server's clock, and a step leaves them up to an hour ahead of it. So
    where there are both, the last third of the storms has all the steps of servers' clocks, and none of the `losses`.
    """
    rng = random.Random(seed)
    early = late = _dealt(rng, kinds)
    if losses and SERVER_CLOCK in kinds:
        early = _dealt(rng, [kind for kind in kinds if kind != SERVER_CLOCK])
        late = _dealt(rng, [*(kind for kind in kinds if kind not in losses), *[SERVER_CLOCK] * 3])
    for number in range(count):
        deck = early if number < round(count * 2 / 3) else late
        yield timed(rng, [next(deck) for _ in range(size)], expiry)


def timed(rng, kinds, expiry):
    """One storm, of these kinds in this order."""
    storm, start = [], 0.0
    for kind in kinds:
        ends = sorted(fault.start + fault.seconds for fault in storm)
        start = max([start + rng.uniform(0, 1), *ends[-AT_ONCE : 1 - AT_ONCE]])
        # A blip, or long enough for a successor to be elected behind the victim's back.
        long = rng.random() < MEAN_OUTAGE / expiry and kind not in ACTS | {"fork client"}
        seconds = expiry * rng.uniform(0.7, 1.5) if long else rng.uniform(0.2, 2)
        storm.append(Fault(kind, start, seconds, rng.random() < 0.6, rng.randrange(1 << 30)))
    return storm


def _dealt(rng, kinds):
    """Like cards, so that even a short run meets every kind."""
    while True:
        yield from rng.sample(kinds, len(kinds))
