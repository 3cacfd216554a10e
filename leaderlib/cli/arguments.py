"""The command line's grammar and help."""

from __future__ import annotations

import argparse
import os
import textwrap
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter

import leaderlib
from leaderlib.cli import exits

_OVERVIEW = """\
Leader election and distributed locks on etcd, ZooKeeper, Consul, Redis,
PostgreSQL, Kubernetes or SQLite.

  leaderlib demo                         see a failover, with nothing to set up
  export LEADERLIB_URL=redis://localhost
  leaderlib doctor                       is this service fit for locks?
  leaderlib run backup -- ./backup.sh    on one server at a time
"""
_RUN = """\
examples:
  give up at once if another server has it:
    leaderlib run backup -- ./backup.sh
  be a hot standby:
    leaderlib run api --wait -- ./server
  stay up, and run once a night in the whole fleet:
    leaderlib run settle --cron '0 0 * * *' -- ./settle
  the same, from a line in each server's crontab:
    leaderlib run settle --cron '0 0 * * *' --once -- ./settle

The command gets LEADERLIB_FENCING_TOKEN and LEADERLIB_NAME, and under a
schedule LEADERLIB_SLOT and LEADERLIB_ATTEMPT. If the lease is lost it gets
SIGTERM, then SIGKILL. Nothing that it starts outlives the lease.

exit status: the command's own; 0 if the slot is done; or
  69 service unavailable   70 the slot is out of attempts
  75 held by another       76 lease lost
  78 bad configuration
"""


def parse(words: list[str]) -> Namespace:
    parser = ArgumentParser("leaderlib", description=_OVERVIEW, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=f"leaderlib {leaderlib.__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)

    def add_service_options(to: ArgumentParser, default: object) -> None:
        group = to.add_argument_group("the service")
        for flag, text in {
            "--url": "such as etcd://a:2379,b:2379 (default: $LEADERLIB_URL)",
            "--ttl": "the longest that a dead holder blocks the others: 30, 30s, 5m (default: 15; 3 in the demo)",
            "--namespace": "keeps applications apart (default: leaderlib)",
            "--identity": "how others see this process (default: host:pid)",
        }.items():
            group.add_argument(flag, default=default, help=text)

    def command(name: str, summary: str, *, json: bool = False, **details: str) -> ArgumentParser:
        sub = commands.add_parser(
            name,
            help=summary,
            description=textwrap.fill(summary, 78),
            usage=details.get("usage"),
            epilog=details.get("epilog"),
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        add_service_options(sub, argparse.SUPPRESS)  # they may stand before the command or after it
        if json:
            sub.add_argument("--json", action="store_true", help="print JSON, for scripts")
        return sub

    add_service_options(parser, None)
    command("demo", "watch three processes elect a leader, fail over and fence a zombie; on SQLite unless given a URL")
    run = command("run", "run a command under a lease", usage="%(prog)s NAME [options] -- COMMAND...", epilog=_RUN)
    run.add_argument("name", metavar="NAME")
    run.add_argument("--wait", action="store_true", help="wait for the holder, and for a service that is down")
    run.add_argument("--timeout", metavar="T", help="wait for the holder, but only this long")
    schedule = run.add_mutually_exclusive_group()
    schedule.add_argument("--cron", metavar="C", help="run once for each slot of this cron expression")
    schedule.add_argument("--every", metavar="T", help="run once in each period")
    run.add_argument("--timezone", metavar="Z", help="of --cron, such as Asia/Seoul (default: UTC)")
    run.add_argument("--attempts", metavar="N", type=int, help="how often a slot is tried in all (default: 3)")
    run.add_argument("--retry-delay", metavar="T", help="between the first two attempts; it doubles (default: 10s)")
    run.add_argument("--once", action="store_true", help="run the current slot, or wait until another has, and exit")
    run.add_argument(
        "--allow-setuid", action="store_true", help="let sudo and its like work; what they start may outlive the lease"
    )
    status = command("status", "show who holds what, each job's last run, the groups and the partitions", json=True)
    status.add_argument("name", metavar="NAME", nargs="?", help="show only this name")
    command("watch", "print each change of leader", json=True).add_argument("name", metavar="NAME")
    for name, summary in {
        "evict": "make the holder let go; never leaves two valid leases",
        "reset": "forget a scheduled job's history, as after a wrong clock recorded a slot in the future",
    }.items():
        sub = command(name, summary)
        sub.add_argument("name", metavar="NAME")
        sub.add_argument("--timeout", metavar="T", default="2m", help="how long to wait for the holder (default: 2m)")
    command("doctor", "try the service for reach, rights, granted TTL and unsafe settings", json=True)

    end = words.index("--") if "--" in words else len(words)
    head, unknown = parser.parse_known_args(words[:end]) if "run" in words[:end] else (None, [])
    if not head or head.subcommand != "run":
        return parser.parse_args(words or ["--help"])
    if not words[end + 1 :]:
        run.error("put the command after --, as in: leaderlib run backup -- ./backup.sh")
    if unknown:
        run.error(f"unrecognized arguments: {unknown[0].partition('=')[0]}")
    head.command = words[end + 1 :]
    return head


def connect(options: Namespace, *, fast_failover: bool = False) -> leaderlib.Coordinator:
    if (options.url or os.environ.get("LEADERLIB_URL", "")).strip().lower().startswith("memory:"):
        raise leaderlib.ConfigError("memory:// lives inside one process: for one machine, use sqlite:///locks.db")
    coordinator = leaderlib.connect(
        options.url,
        ttl=options.ttl,
        namespace=options.namespace,
        identity=options.identity,
        fast_failover=fast_failover,
    )
    exits.coordinators.append(coordinator)
    return coordinator
