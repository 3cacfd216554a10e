"""Which fault comes when. A pure function of the seed; the nemesis decides whom "the holder" means at the time."""

import random
from typing import NamedTuple

KINDS = {
    "client": ["kill client", "freeze client", "freeze client", "step clock"],  # a pause is the classic danger
    "link": ["isolate client", "mute client", "lose replies", "lose packets", "reset connections"],
    "server": ["kill server", "freeze server", "isolate server"],
    "quorum": ["deafen server", "split"],
    "data": ["wipe server"],
}
STEPS = [-3600, -2, 2, 3600]
AT_ONCE = 3
"""With more, a cluster is mostly just down, and then nothing can go wrong."""


class Fault(NamedTuple):
    kind: str
    start: float = 0.0
    seconds: float = 0.0
    aimed: bool = True
    """Whether it hits the holder or the service's leader, if there is one to hit."""
    dice: int = 0
    """Chooses the victim otherwise, and the size of a clock step."""


def storms(seed, families, *, count, size, expiry):
    """`count` lists of `size` faults. The service frees a silent holder's names after `expiry` seconds."""
    rng = random.Random(seed)
    kinds = _dealt(rng, [kind for family in KINDS if family in families for kind in KINDS[family]])
    for _ in range(count):
        storm, start = [], 0.0
        for _ in range(size):
            ends = sorted(fault.start + fault.seconds for fault in storm)
            start = max([start, *ends[-AT_ONCE : 1 - AT_ONCE]]) + rng.uniform(0, 1.5)
            # A blip, or long enough for a successor to be elected behind the victim's back.
            seconds = rng.uniform(0.2, 2) if rng.random() < 0.6 else expiry * rng.uniform(0.7, 1.5)
            storm.append(Fault(next(kinds), start, seconds, rng.random() < 0.6, rng.randrange(1 << 30)))
        yield storm


def _dealt(rng, kinds):
    """Like cards, so that even a short run meets every kind."""
    while True:
        yield from rng.sample(kinds, len(kinds))
