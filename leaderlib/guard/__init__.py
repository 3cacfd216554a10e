"""Failover in milliseconds: a small process that closes this one's sessions as soon as it has died.

The guard acts only on proof. Its standard input is a pipe that forked children inherit, so end-of-file means that
all of them are gone, and it also waits until its parent has exited. A frozen or cut-off holder gives neither sign,
and there the TTL decides, as it does if the guard dies too. URLs and sessions are secrets, and travel by that pipe.

`client` runs in the holder, `process` starts and ends the guard, and `server` is the guard itself.
"""

from leaderlib.guard.client import Guarded, current
from leaderlib.guard.server import main

__all__ = ["Guarded", "current", "main"]
