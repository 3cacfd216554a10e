"""A log with three copies, of which two must be in sync for a write. Run it three times, and kill any one:

LEADERLIB_URL=sqlite:///locks.db python replicated_log.py a

leaderlib decides who leads; moving the data is this program's job. Files stand in for the network here: a copy is
`<member>-<partition>.log`, and the leader writes to its followers' copies directly.
"""

import sys
from pathlib import Path

import leaderlib
from leaderlib import Lease, Partition
from leaderlib.fencing import FileFence

me = sys.argv[1]
coordinator = leaderlib.connect(identity=me, fast_failover=True)  # the identity names the data, so it must last


def copy_of(member: str | None, partition: Partition) -> Path:
    return Path(f"{member}-{partition.number}.log")


def read(member: str | None, partition: Partition) -> str:
    path = copy_of(member, partition)
    return path.read_text() if path.exists() else ""


def lead(partition: Partition, lease: Lease) -> None:
    log = read(me, partition)
    while not lease.wait_for_stop(0.1):
        if writable := partition.writable:
            log += f"{me}\n"
        # Every replica is written to, in sync yet or not. So one that has caught up never falls behind unseen.
        for replica in partition.replicas:
            FileFence(copy_of(replica, partition)).write(log, lease.token)
        if writable:
            print(f"{me} acknowledged entry {log.count(chr(10))}", flush=True)


def follow(partition: Partition) -> None:
    while not partition.wait_for_stop(0.1):
        if copy_of(me, partition).exists() and read(me, partition) == read(partition.leader, partition):
            partition.report(in_sync=True)


coordinator.partitions("log", count=1, replicas=3, min_in_sync=2, follow=follow).run(lead)
