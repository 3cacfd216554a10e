"""Guards in leaderlib, and how to break each. The simulator is worth only as much as it notices of this."""

from typing import NamedTuple

from tests.simulator import sabotage


class Guard(NamedTuple):
    module: str
    source: str
    broken_source: str
    workload: str
    promise: str
    """The workload that shows it soonest, and the promise that is violated there."""

    def broken(self):
        return sabotage.replacing(f"leaderlib.{self.module}", self.source, self.broken_source)


GUARDS = {
    # The session
    "margin-for-drift": Guard(
        "core.session.deadline",
        "else sent) + self.ttl * 2 / 3",
        "else sent) + self.ttl",
        "Locks",
        "exclusion",
    ),
    "no-reply-means-unknown": Guard(
        "core.session.ledger",
        "bool(claim.token or claim.unanswered)",
        "bool(claim.token)",
        "Locks",
        "nothing left behind",
    ),
    "release-orphans": Guard(
        "core.session.session",
        "for claim in orphans:",
        "for claim in ():",
        "Locks",
        "nothing left behind",
    ),
    "witness-a-whole-ttl": Guard(
        "core.session.witness",
        "self._count_by(now - ttl))}",
        "self._count_by(now - ttl / 3))}",
        "Electors",
        "exclusion",
    ),
    "wait-after-forgetting": Guard(
        "core.session.witness",
        "Evidence(now - self._began_by,",
        "Evidence(now - self._began_by + 60,",
        "Electors",
        "exclusion",
    ),
    # The lease
    "invalid-before-release": Guard(
        "core.lease.state",
        'return self._on("release")',
        "return True",
        "Locks",
        "exclusion",
    ),
    "lost-stays-lost": Guard(
        "core.lease.state",
        "self.asked_to_stop = True",
        "self.asked_to_stop, self.state = True, HELD if self.state is LOST else self.state",
        "Electors",
        "loss is final",
    ),
    "max-hold": Guard(
        "core.lease.state",
        "self.expires_at = expires_at",
        "pass",
        "Locks",
        "no hidden failure",
    ),
    "report-a-loss": Guard(
        "core.lease.block",
        "raise lost\n",
        "return\n",
        "Locks",
        "no hidden failure",
    ),
    # The queue
    "join-at-the-end": Guard(
        "core.waiting.acquisition",
        "min(position.number or last, last)",
        "1",
        "Queueing",
        "order of arrival",
    ),
    "end-the-turn": Guard(
        "core.waiting.local_queue",
        "ticket.turn_ends = now + TURN",
        "ticket.turn_ends = now + 60",
        "Queueing",
        "order of arrival",
    ),
    "skip-a-dead-head": Guard(
        "core.waiting.acquisition",
        "elif now >= self._head_stalls_at:",
        "elif False:",
        "Queueing",
        "prompt handover",
    ),
    "notifications-are-hints": Guard(
        "core.watches",
        "return min([self.reread_interval(), *expiries])",
        "return 1e9",
        "Queueing",
        "progress",
    ),
    "break-cycles": Guard(
        "core.waiting.deadlocks",
        "if wait in chain:",
        "if wait in chain[-2:]:",
        "Cycles",
        "progress",
    ),
    # The jobs
    "reread-under-the-lock": Guard(
        "recipes.jobs.runner",
        "await self.look()\n        if self.last and",
        "if self.last and",
        "Jobs",
        "one run for each slot",
    ),
    "record-before-running": Guard(
        "recipes.jobs.attempt",
        "await history.store(self._engine, self._driver, self.lease, history.dump(self.entry))\n",
        "pass\n",
        "Jobs",
        "one run for each slot",
    ),
    "limit-the-attempts": Guard(
        "recipes.jobs.retries",
        " and attempt <= self.attempts else",
        " else",
        "Jobs",
        "one run for each slot",
    ),
}
