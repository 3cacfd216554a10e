"""What `leaderlib doctor` says of a PostgreSQL server."""

from __future__ import annotations

from collections.abc import Iterator

from leaderlib.contract import Finding

from .. import restart_guard
from .database import Database
from .generations import Generation, Generations

_SETTINGS = """
    SELECT current_setting('server_version'), current_setting('fsync'), current_setting('synchronous_standby_names'),
        current_user, pg_get_serial_sequence('public.leaderlib_claims', 'token'),
        current_setting('archive_mode') <> 'off' OR EXISTS (SELECT FROM pg_replication_slots),
        count(*), count(sync_state), count(*) FILTER (WHERE sync_state IN ('sync', 'quorum'))
    FROM pg_stat_replication"""


def diagnose(database: Database, generations: Generations, ttl: float, deadline: float) -> Iterator[Finding]:
    ((version, fsync, names, user, sequence, shipped, *standbys),) = database.read(_SETTINGS, {}, deadline)
    facts = generations.facts(deadline)
    yield Finding("version", f"PostgreSQL {version}")
    yield Finding("fsync", fsync, "" if fsync == "on" else "turn it on: a power cut could lose a job's last run")
    yield _replication(names, user, shipped == "t", *map(int, standbys))
    if facts.protected:
        yield Finding("migrations", "cannot drop the tables by accident")
    elif facts.may_create and not facts.record:
        yield Finding("migrations", "could drop the tables until their first use", "run doctor again")
    else:
        yield Finding("migrations", "could drop the tables unnoticed", "run the SQL in docs/backends/postgresql.md")
    if not facts.may_advance:
        result = "could fall after a restore from files, or for leaderlib 0.1 after a promotion"
        yield Finding("tokens", result, f'GRANT UPDATE ON SEQUENCE {sequence} TO "{user}"')
    on_record = Generation.parse(facts.record).guard if facts.record else 0
    if problem := restart_guard.mismatch(generations.guard, ttl, on_record):
        yield problem


def _replication(names: str, user: str, shipped: bool, connected: int, visible: int, synchronous: int) -> Finding:
    if visible < connected:
        result = f"{connected} standbys, whose state this user may not see"
        return Finding("replication", result, f'GRANT pg_read_all_stats TO "{user}", or run doctor as one who may')
    if names and not synchronous:
        return Finding("replication", "no synchronous standby is there", "bring one back: until then nothing commits")
    if names:
        return Finding("replication", f"{connected} standbys, {synchronous} synchronous")
    if connected:
        cure = "set synchronous_standby_names: a promotion could lose a job's last run, and so repeat it"
        return Finding("replication", f"{connected} standbys, none synchronous", cure)
    if shipped:
        cure = "promote no standby that lags: it could lose a job's last run, and so repeat it"
        return Finding("replication", "an archive or a slot may feed a standby that cannot be seen from here", cure)
    return Finding("replication", "no standby is connected, and there is no slot or archive")
