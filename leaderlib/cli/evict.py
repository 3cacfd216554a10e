"""`leaderlib evict`."""

from argparse import Namespace

from leaderlib.cli.arguments import connect


def main(options: Namespace) -> int:
    with connect(options) as coordinator:
        holder = coordinator.evict(options.name, timeout=options.timeout)
    if holder:
        print(f"evicted {holder.identity!r} (token {holder.token}) from {options.name!r}")
    else:
        print(f"nobody holds {options.name!r}")
    return 0
