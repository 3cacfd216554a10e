"""`leaderlib reset`."""

import contextlib
from argparse import Namespace

from leaderlib.cli.arguments import connect
from leaderlib.core.lease import patience
from leaderlib.core.runtime import run
from leaderlib.recipes.jobs.history import BadHistory, last_run, reset
from leaderlib.recipes.lock import key_of


def main(options: Namespace) -> int:
    with connect(options) as coordinator:
        engine = coordinator._engine()
        with contextlib.suppress(BadHistory):  # which a reset cures
            if not run(last_run(engine, engine.runtime.blocking, key_of(options.name))):
                print(f"{options.name!r} has no history to forget: `leaderlib status` lists the jobs")
                return 0
        run(reset(engine, engine.runtime.blocking, options.name, patience(options.timeout)))
    print(f"{options.name!r} has no history now")
    return 0
