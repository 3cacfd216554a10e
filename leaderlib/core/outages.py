"""Whether the service is answering, what its failures mean, and telling the operator once."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

from leaderlib.clock import now
from leaderlib.contract import NotYet, Refused, RefusedForNow, SessionGone
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.events import Event

ANSWERS = (SessionGone, NotYet)
"""The exceptions of a backend that are no failures."""

_BLIP = 0.2
_REMINDER = 60.0


class Outages:
    def __init__(self, log: Callable[[int, str], None], emit: Callable[[Event], None]) -> None:
        """`log` and `emit` run no user code on the calling thread."""
        self.served = False
        """Whether first contact has succeeded. From then on, no answer is final."""
        self.reached_at = 0.0
        """When the last request that was answered left."""
        self.failed_at = 0.0
        """When a request last failed, or 0 if one has been answered since."""
        self._log = log
        self._emit = emit
        self._failing_since = 0.0
        self._announced = False
        self._last_refusal = ("", -math.inf)

    def succeeded(self) -> None:
        self._failing_since = self.failed_at = 0.0
        if self._announced:
            self._announced = False
            self._log(logging.INFO, "the service answers again")

    def failed(self, error: Exception, *, tireless: bool = False) -> Unavailable | ConfigError:
        """Note what a backend raised, and return the error to raise for it: an Unavailable if it is to be retried."""
        if isinstance(error, Unavailable) and not isinstance(error, ConfigError):
            self._note_outage(error)
            return error
        refusal = error if isinstance(error, ConfigError) else _unexpected(error)
        if not self.served and not (tireless and isinstance(refusal, Refused)):
            return refusal
        self._note_refusal(str(refusal))
        passing = RefusedForNow(str(refusal))
        passing.__cause__ = refusal.__cause__
        return passing

    def _note_outage(self, error: Unavailable) -> None:
        """One failure is a blip; failures that go on are an outage, and are logged once."""
        self.failed_at = now()
        if not self._failing_since:
            self._failing_since = now()
        elif not self._announced and now() > self._failing_since + _BLIP:
            self._announced = True
            self._log(logging.WARNING, f"{error}; trying again")

    def _note_refusal(self, reason: str) -> None:
        """A refusal may need an operator, so it is logged at once, and again each minute for as long as it lasts."""
        self.failed_at = now()
        last_reason, logged_at = self._last_refusal
        if now() > logged_at + (_REMINDER if reason == last_reason else 1):
            self._last_refusal = reason, now()
            self._announced = True
            self._log(logging.ERROR, f"{reason}; trying again")
            self._emit(Event("refused", None, None, 0.0, reason))


def _unexpected(error: Exception) -> Refused:
    """Its text may quote a secret, so the log gets only its type and place."""
    import traceback

    places = [f" at {frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)[-1:]]
    refusal = Refused(
        f"a request to the service ended in {type(error).__name__}{''.join(places)}: check that the URL leads to "
        "the service itself, and any provider of credentials"
    )
    refusal.__cause__ = error
    return refusal
