"""`leaderlib reset`."""

from argparse import Namespace

from leaderlib.cli.arguments import connect
from leaderlib.core.drivers import THREAD, run
from leaderlib.core.lease import patience
from leaderlib.scheduled import reset


def main(options: Namespace) -> int:
    with connect(options) as coordinator:
        run(reset(coordinator._engine(), THREAD, options.name, patience(options.timeout)))
    print(f"{options.name!r} has no history now")
    return 0
