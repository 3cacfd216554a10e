"""The errors that leaderlib raises. A bad name or value raises ValueError or TypeError instead."""

from __future__ import annotations

from collections.abc import Sequence

from leaderlib.holder import Holder


class LeaderlibError(Exception):
    """The base of every error below."""


class ConfigError(LeaderlibError):
    """Bad options, refused credentials or an unsafe server. Its text names the cure."""


class Unavailable(LeaderlibError):
    """The service gave no answer in time. It says nothing about who holds a name."""


class Busy(LeaderlibError, TimeoutError):
    """Another has the name. `holder` says who has it, or who is next in the queue."""

    def __init__(self, message: str, holder: Holder | None = None) -> None:
        super().__init__(message)
        self.holder = holder


class LeaseLost(LeaderlibError):
    """The lease ended before its work did: another may have held the name since."""


class JobFailed(LeaderlibError):
    """A scheduled job has used up its attempts for the slot."""


class StaleToken(LeaderlibError):
    """A fence refused a write, because it has seen a larger token."""


class Deadlock(LeaderlibError):
    """This wait could never end. `cycle` lists the names on it, starting with the one that was asked for."""

    def __init__(self, message: str, cycle: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.cycle = tuple(cycle)
