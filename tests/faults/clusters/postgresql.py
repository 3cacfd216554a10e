import shutil
import subprocess
import time

import psycopg

from tests.faults.clusters.base import Cluster
from tests.faults.processes import PostgreSQLProcess
from tests.faults.schedule import CLIENT, LINK, SERVER, SERVER_CLOCK
from tests.servers import postgresql

RULES = ["host all all all trust", "host replication all all trust"]
SETTINGS = {"wal_keep_size": "128MB", "wal_retrieve_retry_interval": "200ms", "wal_receiver_timeout": "3s"}


class PostgreSQL(Cluster):
    size = 1
    process = PostgreSQLProcess
    faults = (*CLIENT, *LINK, *SERVER, SERVER_CLOCK, "drop tables", "refuse logins", "refuse writes")
    loses_history_to = frozenset({"drop tables"})

    def __exit__(self, *details):
        for daemon in self.daemons:
            postgresql.crash(daemon)
        super().__exit__(*details)

    def start(self):
        postgresql.hand_over(self.folder)
        self._spawn(0).wait_until(lambda: self._sql(0, "SELECT 1"))
        self._sql(
            0, "CREATE ROLE app LOGIN; GRANT CREATE ON DATABASE postgres TO app; GRANT ALL ON SCHEMA public TO app"
        )
        self.url = f"postgresql://app@{','.join(self.addresses)}/postgres"

    def _home(self, number):
        (home := self.folder / f"s{number}").mkdir(exist_ok=True)
        return postgresql.hand_over(home)

    def _spawn(self, number):
        host = self.hosts_of_servers[number]
        command = postgresql.postgres_command(self._home(number), host.address, 5432, settings=SETTINGS, rules=RULES)
        return self.spawn(command, prefix=self.on(host), cwd="/")

    def _sql(self, number, *statements):
        """The rows of the last statement."""
        options = "-c default_transaction_read_only=off -c lock_timeout=500"
        login = {"host": self.addresses[number], "user": "postgres", "connect_timeout": 2, "options": options}
        with psycopg.connect(**login, autocommit=True) as connection:
            cursor = [connection.execute(statement) for statement in statements][-1]
            return cursor.fetchall() if cursor.description else None

    def _on_primary(self, *statements):
        return self._sql(self.servers.index(self.leader()), *statements)

    def serves(self, number):
        return self._sql(number, "SELECT 1")

    def drop_tables(self, rng):
        """What a migration does to tables that its models do not have, only more forcefully."""
        tables = self._on_primary("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        self._on_primary(f"DROP TABLE {', '.join(name for [name] in rng.sample(tables, len(tables)))} CASCADE")
        return [self.leader()]

    def refuse_logins(self, on):
        dismiss = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'"
        self._on_primary(*["ALTER ROLE app NOLOGIN", dismiss] if on else ["ALTER ROLE app LOGIN"])

    def refuse_writes(self, on):
        """As hosted services do when the disk is nearly full."""
        assert self.running()
        for number in self.running():
            self._sql(number, f"ALTER SYSTEM SET default_transaction_read_only = {on}", "SELECT pg_reload_conf()")


class WithStandby(PostgreSQL):
    """A primary and an asynchronous standby, which change places at each promotion."""

    size = 2
    faults = (*PostgreSQL.faults, "promote standby", "promote standby")
    loses_history_to = PostgreSQL.loses_history_to | {"promote standby"}
    _primary = 0

    def start(self):
        super().start()
        self._copy_primary()
        self._spawn(1)

    def _copy_primary(self):
        data = self._home(1 - self._primary) / "data"
        shutil.rmtree(data, ignore_errors=True)
        copy = [postgresql.postgres_program("pg_basebackup"), "-RN", "-cfast", "--no-manifest", "-Upostgres"]
        copy += ["-h", self.addresses[self._primary], "-D", data]
        subprocess.run(postgresql.unprivileged(copy), check=True, capture_output=True, cwd="/")

    def serves(self, number):
        return self._sql(number, "SELECT 1 WHERE NOT pg_is_in_recovery() UNION SELECT 1 FROM pg_stat_wal_receiver")

    def leads(self, number):
        return number == self._primary

    def promote_standby(self, rng):
        """The standby falls behind, the primary is killed, and its host gets a copy of the new one."""
        assert len(self.running()) == 2
        old, new = self.servers[self._primary], 1 - self._primary
        self._sql(new, "ALTER SYSTEM SET primary_conninfo = ''", "SELECT pg_reload_conf()")
        time.sleep(rng.uniform(0.3, 1.5))
        old.become("dead")
        self._sql(new, "SELECT pg_promote(false)")
        self.daemons[new].wait_until(lambda: self._sql(new, "SELECT 1 WHERE NOT pg_is_in_recovery()"))
        self._primary = new
        self._copy_primary()
        old.become("running")
        return [old]
