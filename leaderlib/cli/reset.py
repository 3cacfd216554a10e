"""`leaderlib reset`."""

from argparse import Namespace

from leaderlib.cli.arguments import connect
from leaderlib.operations import reset_job


def main(options: Namespace) -> int:
    with connect(options) as coordinator:
        forgotten = reset_job(coordinator, options.name, timeout=options.timeout)
    if forgotten:
        print(f"{options.name!r} has no history now")
    else:
        print(f"{options.name!r} has no history to forget: `leaderlib status` lists the jobs")
    return 0
