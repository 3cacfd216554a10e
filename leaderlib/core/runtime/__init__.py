"""The clock, threads, timers, event loops, signals and forks. Nothing here knows of leases."""

from leaderlib.core.runtime.drivers import FOREVER, Driver, Flag, Stopped, Wakeup, run
from leaderlib.core.runtime.host import Host
from leaderlib.core.runtime.runtime import Runtime, interruption

__all__ = ["FOREVER", "Driver", "Flag", "Host", "Runtime", "Stopped", "Wakeup", "interruption", "run"]
