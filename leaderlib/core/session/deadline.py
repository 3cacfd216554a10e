"""When a session's leases end, on the holder's own clock. A pure state machine: time comes in as arguments.

Counted from when the last successful renewal was *sent*:

    TTL/5  renew again      2/3 TTL  the leases are invalid      0.9 TTL  kill      TTL  the service may free them
"""

LONGEST_INTERVAL = 3.0
"""Bounds how late a holder with a long TTL hears of an eviction or of a restarted Redis."""


class Deadline:
    __slots__ = ("_lagging", "_lapsed", "_last_sent", "interval", "ttl", "valid_until")

    def __init__(self, ttl: float, sent: float, *, lagging: bool = False) -> None:
        """`sent` is when the request that opened the session left."""
        self.ttl = ttl
        self.valid_until = sent + ttl * 2 / 3
        # A lagging service's proof is one renewal old, so renewing twice as often keeps the same margin.
        self.interval = min(ttl / 5, LONGEST_INTERVAL) / (2 if lagging else 1)
        self._lagging = lagging
        self._last_sent = sent
        self._lapsed = False

    def remaining(self, now: float) -> float:
        """Seconds of validity. Once this has returned 0 it always will, even if a renewal raced with it."""
        left = self.valid_until - now
        if left <= 0:
            self._lapsed = True
        return 0.0 if self._lapsed else left

    def is_near(self, now: float) -> bool:
        """Whether renewals are so late that a new lease might be lost before its work has begun."""
        return self.valid_until - now < self.ttl / 3

    def renewed(self, sent: float, now: float) -> None:
        """A renewal that left at `sent` was confirmed at `now`."""
        if self.remaining(now):
            self.valid_until = (self._last_sent if self._lagging else sent) + self.ttl * 2 / 3
            self._last_sent = sent

    def lapse(self) -> None:
        self._lapsed = True

    @property
    def renew_at(self) -> float:
        return self._last_sent + self.interval

    @property
    def attempt_timeout(self) -> float:
        """With `longest_backoff` this makes at most 2/15 TTL, so that an outage of TTL/3 costs no lease."""
        return min(self.ttl / 10, LONGEST_INTERVAL)

    @property
    def longest_backoff(self) -> float:
        return min(self.ttl / 30, 0.5)

    @property
    def time_to_kill(self) -> float:
        """How long after a lease turns invalid its work may be left to end by itself."""
        return self.ttl * (0.9 - 2 / 3)

    @property
    def time_to_free(self) -> float:
        """How long after a lease turns invalid its name is kept for a block that is still running."""
        return self.ttl / 3
