"""Guards in leaderlib, and how to break each. The simulator is worth only as much as it notices of this."""

from typing import NamedTuple

from tests.simulator import sabotage


class Guard(NamedTuple):
    module: str
    source: str
    broken_source: str
    promise: str
    """What is then violated, in ten or more of CI's histories: any change to the core reshuffles them."""

    def broken(self):
        return sabotage.replacing(f"leaderlib.{self.module}", self.source, self.broken_source)


GUARDS = {
    # The session
    "margin-for-drift": Guard(
        "core.session.deadline",
        "else sent) + self.ttl * 2 / 3",
        "else sent) + self.ttl",
        "exclusion",
    ),
    "no-reply-means-unknown": Guard(
        "core.session.ledger",
        "bool(claim.token or claim.unanswered)",
        "bool(claim.token)",
        "progress",
    ),
    "release-orphans": Guard(
        "core.session.session",
        "for claim in orphans:",
        "for claim in ():",
        "nothing left behind",
    ),
    "witness-a-whole-ttl": Guard(
        "core.session.witness",
        "self._count_by(now - ttl))}",
        "self._count_by(now - ttl / 3))}",
        "exclusion",
    ),
    "wait-after-forgetting": Guard(
        "core.session.witness",
        "Evidence(now - self._began_by,",
        "Evidence(now - self._began_by + 60,",
        "exclusion",
    ),
    # The lease
    "invalid-before-release": Guard(
        "core.lease.state",
        'return self._on("release")',
        "return True",
        "exclusion",
    ),
    "lost-stays-lost": Guard(
        "core.lease.state",
        "self.asked_to_stop = True",
        "self.asked_to_stop, self.state = True, HELD if self.state is LOST else self.state",
        "loss is final",
    ),
    "max-hold": Guard(
        "core.lease.state",
        "self.expires_at = expires_at",
        "pass",
        "no hidden failure",
    ),
    "report-a-loss": Guard(
        "core.lease.block",
        "raise lost\n",
        "return\n",
        "no hidden failure",
    ),
    # The queue
    "join-at-the-end": Guard(
        "core.waiting.acquisition",
        "min(position.number or last, last)",
        "1",
        "order of arrival",
    ),
    "end-the-turn": Guard(
        "core.waiting.local_queue",
        "ticket.turn_ends = now + TURN",
        "ticket.turn_ends = now + 60",
        "order of arrival",
    ),
    "skip-a-dead-head": Guard(
        "core.waiting.acquisition",
        "self._head_stalls_at = self.look_at = now +",
        "self._head_stalls_at = self.look_at = now + 60 +",
        "prompt handover",
    ),
    "notifications-are-hints": Guard(
        "core.watches",
        "return min([self.reread_interval(), *expiries])",
        "return 1e9",
        "progress",
    ),
    "break-cycles": Guard(
        "core.waiting.deadlocks",
        "if wait in chain:",
        "if wait in chain[-2:]:",
        "progress",
    ),
    # The jobs
    "reread-under-the-lock": Guard(
        "recipes.jobs.runner",
        "await self.look()\n        if self.last and",
        "if self.last and",
        "one run for each slot",
    ),
    "record-before-running": Guard(
        "recipes.jobs.attempt",
        "await history.store(self._engine, self._driver, self.lease, history.dump(self.entry))\n",
        "pass\n",
        "one run for each slot",
    ),
    "limit-the-attempts": Guard(
        "recipes.jobs.retries",
        " and attempt <= self.attempts else",
        " else",
        "one run for each slot",
    ),
}
