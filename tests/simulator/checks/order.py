"""Order of arrival, which only a calm history can promise. Each exception is one that the docs state."""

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


def check(world, uses):
    uses = sorted(uses, key=lambda use: use.entered)
    head = uses[0]  # the last that was served in order
    for position, use in enumerate(uses):
        waiting = [other for other in uses[position + 1 :] if other.arrived < use.entered]
        passed = [
            each for each in waiting if each.arrived + ROUND_TRIPS_TO_JOIN * each.round_trip + SLACK < use.arrived
        ]
        if not passed:
            head = use
        elif not _may_pass(use, head, waiting):
            world.scheduler.fail(
                "order of arrival",
                f"{use.actor.name} came at {use.arrived:.6f} and was served before {passed[0].actor.name}, "
                f"who had waited since {passed[0].arrived:.6f}",
            )


def _may_pass(newcomer, old_head, waiting):
    """Only during the old head's turn, or if it finds the name free before the new head has reserved it."""
    gone = old_head.entered + TURN + 2 * old_head.round_trip
    return newcomer.arrived < gone + ROUND_TRIPS_TO_TAKE_OVER * max(each.round_trip for each in waiting) + SLACK
