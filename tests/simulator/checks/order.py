"""Order of arrival, which only a calm history can promise."""

from typing import NamedTuple

TURN = 0.02
"""A process that re-acquires within 0.5 ms stays first in the queue for up to 20 ms."""
ROUND_TRIPS_TO_JOIN = 6
"""To open a session, be refused, read the queue, take a ticket, and at the head to claim and reserve the name."""
ROUND_TRIPS_TO_TAKE_OVER = 6
"""For the new head: to be notified, read the queue, claim, and reserve, if need be over a stale reservation."""
SLACK = 0.002


class Use(NamedTuple):
    """One pass through a lock, in true time."""

    actor: object
    arrived: float
    entered: float
    left: float

    @property
    def round_trip(self):
        return self.actor.process.connection.round_trip

    @property
    def queued_by(self):
        return self.arrived + ROUND_TRIPS_TO_JOIN * self.round_trip + SLACK

    def comes_straight_after(self, other):
        return other.actor.process is self.actor.process and abs(self.arrived - other.left) < SLACK


def check(world, uses):
    uses = sorted(uses, key=lambda use: use.entered)
    head_gone_at = 0.0  # by when the last that was served in order has left the queue
    for position, use in enumerate(uses):
        waiting = [other for other in uses[position + 1 :] if other.arrived < use.entered]
        passed = [other for other in waiting if other.queued_by < use.arrived]
        if not passed:
            turn = TURN if any(use.comes_straight_after(other) for other in uses[:position]) else 0
            head_gone_at = max(head_gone_at, use.entered + turn + 2 * use.round_trip)
            continue
        # Until the new head has reserved the name, a newcomer that finds it free gets it.
        round_trip = max(other.round_trip for other in waiting)
        first_queued_by = min(other.arrived for other in waiting) + ROUND_TRIPS_TO_JOIN * round_trip
        reserved_by = max(head_gone_at, first_queued_by) + ROUND_TRIPS_TO_TAKE_OVER * round_trip + SLACK
        world.require(
            use.arrived < reserved_by,
            "order of arrival",
            f"{use.actor.name} came at {use.arrived:.6f} and was served before {passed[0].actor.name}, "
            f"who had waited since {passed[0].arrived:.6f}",
        )
