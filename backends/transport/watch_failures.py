"""What to log when watches break off. They are only hints, so no caller is told."""

from __future__ import annotations

import logging

from leaderlib.errors import ConfigError, Unavailable

log = logging.getLogger("leaderlib")


class WatchFailures:
    def __init__(self) -> None:
        self._warned = False

    def report(self, error: Exception) -> bool:
        """Says whether the cause is a lasting one, for which waiters should be woken to look for themselves."""
        if isinstance(error, Unavailable):
            log.debug("watches broke off: %s", error)  # the renewals report an outage
            return False
        if not self._warned:
            self._warned = True
            unexpected = None if isinstance(error, ConfigError) else error
            log.warning("waiters poll, for want of notifications: %s", error, exc_info=unexpected)
        return True
