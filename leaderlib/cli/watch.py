"""`leaderlib watch`."""

import json
from argparse import Namespace
from datetime import datetime

from leaderlib.cli.arguments import connect
from leaderlib.cli.exits import printable
from leaderlib.holder import Holder


def main(options: Namespace) -> int:
    with connect(options) as coordinator:
        for leader in coordinator.elector(options.name).observe():
            time = datetime.now().astimezone().isoformat(timespec="milliseconds")
            if options.json:
                fields = leader._asdict() if leader else dict.fromkeys(Holder._fields)
                line = json.dumps({"time": time, "name": options.name, **fields})
            elif leader:
                line = printable(f"{time}  {leader.identity} leads with token {leader.token}  {leader.value}".rstrip())
            else:
                line = f"{time}  no leader"
            print(line, flush=True)
    return 0
