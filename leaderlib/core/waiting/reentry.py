"""The waits that could never end because of the caller itself, which need no request to find."""

from __future__ import annotations

from leaderlib.core.lease import ManagedLease
from leaderlib.core.lease.block import blocked_by
from leaderlib.core.runtime import Driver
from leaderlib.core.waiting.local_queue import LocalQueues
from leaderlib.errors import Deadlock

_CLOSING_SECONDS = 5.0


async def check_reentry(
    lease: ManagedLease, driver: Driver, queues: LocalQueues, *, endless: bool
) -> list[ManagedLease]:
    """Raises Deadlock, or returns the leases that the caller cannot release while it waits."""
    end = lease.runtime.now() + _CLOSING_SECONDS
    while True:
        held = blocked_by(lease, driver)
        if all(other.key != lease.key for other in held):
            break
        if driver.blocks or lease.runtime.now() > end or not await _is_closing_a_generator():
            if any(other.key == lease.key for other in blocked_by(lease, driver)):
                raise _reentry(lease)
        else:
            await driver.sleep(0.005)
    if endless and driver.blocks:
        if _holds_on_same_thread(lease, queues):
            raise _reentry(lease)
        # Only an event loop or a signal handler can put two waiters on one thread.
        may_share_thread = lease.owner is not lease.thread or lease.runtime.host.receives_signals()
        if may_share_thread and queues.waits_on_same_thread(lease):
            cause = "a task or the code that a signal has interrupted is waiting for it on this thread"
            raise Deadlock(
                f"this call would block the wait for {lease.name!r} that is ahead of it: {cause}", [lease.name]
            )
    return held


async def _is_closing_a_generator() -> bool:
    from leaderlib.core.runtime.loop import is_closing_a_generator

    return await is_closing_a_generator()


def _holds_on_same_thread(lease: ManagedLease, queues: LocalQueues) -> bool:
    """Outside the caller's context: by an elector's `acquire`, a task, or the code that a signal has interrupted."""
    holder = queues.holder(lease.key)
    # A block that a pool's thread has entered may be left on another, so only a loop's thread is sure to be stuck.
    return bool(holder and holder.thread is lease.thread and (not holder.in_block or lease.owner is not lease.thread))


def _reentry(lease: ManagedLease) -> Deadlock:
    return Deadlock(f"{lease.name!r} is already held by this thread or task: locks are not reentrant", [lease.name])
