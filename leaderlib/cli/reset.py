"""`leaderlib reset`."""

import contextlib
from argparse import Namespace

from leaderlib.cli.arguments import connect
from leaderlib.core.drivers import THREAD, run
from leaderlib.core.lease import patience
from leaderlib.recipes.jobs.history import BadHistory, last_run, reset
from leaderlib.recipes.lock import key_of


def main(options: Namespace) -> int:
    with connect(options) as coordinator:
        with contextlib.suppress(BadHistory):  # which a reset cures
            if not run(last_run(coordinator._engine(), THREAD, key_of(options.name))):
                print(f"{options.name!r} has no history to forget: `leaderlib status` lists the jobs")
                return 0
        run(reset(coordinator._engine(), THREAD, options.name, patience(options.timeout)))
    print(f"{options.name!r} has no history now")
    return 0
