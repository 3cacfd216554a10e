"""Acting on a scheduled job by its name, with no need for its function or its schedule."""

from __future__ import annotations

from leaderlib.coordinator import Coordinator
from leaderlib.core.lease import patience
from leaderlib.core.runtime import run
from leaderlib.durations import Duration
from leaderlib.recipes.jobs import history
from leaderlib.recipes.lock import key_of


def reset_job(coordinator: Coordinator, name: str, *, timeout: Duration | None = None) -> bool:
    """Forget the job's history, even a damaged one, once no run is under way. Says whether there was any.

    Raises Busy if the name is still held after `timeout`, and ConfigError for a history in a later format.
    """
    engine = coordinator._engine()
    engine.service.check_open()
    if found := run(history.exists(engine, engine.runtime.blocking, key_of(name))):
        run(history.reset(engine, engine.runtime.blocking, name, patience(timeout)))
    return found
