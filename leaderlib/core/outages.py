"""Whether the service is answering, what its failures mean, and telling the operator once."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable

from leaderlib.contract import Refused, RefusedForNow
from leaderlib.core.reporter import Reporter, Throttle
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.events import Event

BLIP = 0.25
"""Failures that end within this many seconds are no outage."""


class Outages:
    """Every thread that makes a request writes here. It needs no mutex, since a race costs at most a log line."""

    def __init__(self, now: Callable[[], float], reporter: Reporter) -> None:
        self.served = False
        """Whether first contact has succeeded. From then on, no answer is final."""
        self.failed_at = 0.0
        """When a request last failed, or 0 if one has been answered since."""
        self.delayed_at = 0.0
        """When the service last said that it may not grant a name yet."""
        self._now = now
        self._reporter = reporter
        self._failing_since = 0.0
        self._announced = False
        self._refusals = Throttle()

    def answered(self) -> None:
        self._failing_since = self.failed_at = 0.0
        if self._announced:
            self._announced = False
            self._reporter.log_later(logging.INFO, "the service answers again")

    def failed(self, error: Exception, *, retry_forever: bool = False) -> Unavailable | ConfigError:
        """Note what a backend raised, and return the error to raise for it: an Unavailable if it is to be retried."""
        if isinstance(error, Unavailable) and not isinstance(error, ConfigError):
            self._note_outage(error)
            return error
        refusal = error if isinstance(error, ConfigError) else _unexpected(error)
        if not self.served and not (retry_forever and isinstance(refusal, Refused)):
            return refusal
        self._note_refusal(str(refusal))
        passing = RefusedForNow(str(refusal))
        passing.__cause__ = refusal.__cause__
        return passing

    def _note_outage(self, error: Unavailable) -> None:
        self.failed_at = moment = self._now()
        if not self._failing_since:
            self._failing_since = moment
        elif not self._announced and moment > self._failing_since + BLIP:
            self._announced = True
            self._reporter.log_later(logging.WARNING, f"{error}; trying again")

    def _note_refusal(self, reason: str) -> None:
        """A refusal may need an operator, so it is logged at once, and again for as long as it lasts."""
        self.failed_at = self._now()
        if self._refusals.allows(reason, self._now()):
            self._announced = True
            self._reporter.log_later(logging.ERROR, f"{reason}; trying again")
            self._reporter.emit_later(Event("refused", None, None, 0.0, reason))


def _unexpected(error: Exception) -> Refused:
    """Its text may quote a secret, so the log gets only its type and where it was raised."""
    frames = [f" at {frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
    refusal = Refused(
        f"a request to the service ended in {type(error).__name__}{''.join(frames[-1:])}: check that the URL leads "
        "to the service itself, and any provider of credentials"
    )
    refusal.__cause__ = error
    return refusal
