"""PostgreSQL from Debian's packages, alone or behind PgBouncer in transaction mode."""

import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import psycopg

from tests.servers.base import Service, free_port, program
from tests.servers.clock import SteppedClock

_ACCOUNT = pwd.getpwnam("postgres") if os.getuid() == 0 else None  # neither program will run as root


def unprivileged(command):
    """The command as an ordinary user. It may follow a prefix that needs root, such as `ip netns exec`."""
    if not _ACCOUNT:
        return command
    return [program("setpriv"), f"--reuid={_ACCOUNT.pw_uid}", f"--regid={_ACCOUNT.pw_gid}", "--clear-groups", *command]


def hand_over(path):
    if _ACCOUNT:
        os.chown(path, _ACCOUNT.pw_uid, _ACCOUNT.pw_gid)
    return path


def postgres_program(name):
    versions = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), key=lambda path: float(path.parts[-3]))
    return versions[-1] if versions else program(name)


def postgres_command(folder, host, port, *, rules=("host all all all trust",), settings=None):
    """Make a cluster in `folder`/data unless there is one, and return its command. `rules` is its pg_hba.conf."""
    data = hand_over(Path(folder)) / "data"
    if not data.exists():
        initdb = [postgres_program("initdb"), "--no-sync", "--auth=trust", "-Upostgres", "-EUTF8", "--locale=C", data]
        subprocess.run(unprivileged(initdb), check=True, capture_output=True, cwd="/")
    (data / "pg_hba.conf").write_text("\n".join(rules))
    options = {
        "listen_addresses": host,
        "port": port,
        "unix_socket_directories": folder,
        "shared_buffers": "32MB",
        "shared_memory_type": "mmap",
        "dynamic_shared_memory_type": "mmap",  # in the folder, so that a killed server leaves nothing in /dev/shm
        "max_connections": 400,
        "password_encryption": "scram-sha-256",  # the default only since PostgreSQL 14
    } | (settings or {})
    return unprivileged([postgres_program("postgres"), "-D", data, *(f"--{k}={v}" for k, v in options.items())])


def family(daemon):
    """All of a server's processes. Each has a process group of its own, which `Daemon.signal` does not reach."""
    if daemon.process.poll() is not None:
        return []
    server = psutil.Process(daemon.process.pid)
    return [server, *server.children()]


def crash(daemon):
    """Kill a server with all its processes, so that it can start again at once."""
    daemon.signal(signal.SIGSTOP)  # stopped, it starts no more of them
    children = family(daemon)[1:]
    for child in children:
        try:
            child.kill()
        except psutil.NoSuchProcess:
            continue
    daemon.kill()
    psutil.wait_procs(children, timeout=2)


class PostgreSQL(Service):
    def __init__(self, host="127.0.0.1", *, stepped=False, **options):
        """With `stepped`, it has a wall clock of its own in `clock`."""
        super().__init__()
        self.stepped = stepped
        self.host, self.port, self.options = host, free_port(), options
        self.url = self.direct_url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def __exit__(self, *details):
        if self.daemons:
            crash(self.daemons[0])
        super().__exit__(*details)

    def start(self):
        self.clock = SteppedClock(self.folder) if self.stepped else None
        command = postgres_command(self.folder, self.host, self.port, **self.options)
        self.server = self.spawn(command, prefix=self.clock.prefix if self.clock else (), cwd="/")
        self.wait()

    def wait(self):
        self.server.wait_until(lambda: self.sql("SELECT 1"))

    def sql(self, statement, parameters=None, database="postgres"):
        """Run one statement as the superuser, and return its rows."""
        with psycopg.connect(self.direct_url, dbname=database, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    def configure(self, setting, value):
        self.sql(f"ALTER SYSTEM SET {setting} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        self.server.wait_until(lambda: self.sql(f"SHOW {setting}") == [(value,)])

    def install(self, path):
        """A copy of a certificate or key that the server accepts as its own."""
        copy = Path(shutil.copy(path, self.folder))
        copy.chmod(0o600)
        return hand_over(copy)


class Standby(PostgreSQL):
    def __init__(self, primary, **options):
        super().__init__(**options)
        self.primary = primary

    def start(self):
        copy = [postgres_program("pg_basebackup"), "-RN", "-cfast", "-d", self.primary.direct_url, "-Ddata"]
        subprocess.run(unprivileged(copy), check=True, capture_output=True, cwd=hand_over(self.folder))
        super().start()

    def fall_behind(self):
        """Catch up with the primary, and then receive nothing more."""
        ((position,),) = self.primary.sql("SELECT pg_current_wal_flush_lsn()")
        self.server.wait_until(lambda: self.sql("SELECT pg_last_wal_replay_lsn() >= %s", [position])[0][0])
        self.configure("primary_conninfo", "")
        self.server.wait_until(lambda: not self.sql("SELECT 1 FROM pg_stat_wal_receiver"))

    def promote(self):
        assert self.sql("SELECT pg_promote()") == [(True,)]


class PgBouncer(PostgreSQL):
    def start(self):
        super().start()
        self._pooler_port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self._pooler_port}/postgres"
        (self.folder / "users.txt").write_text('"postgres" ""\n"app" ""\n')
        self._write_settings(self.port)
        bouncer = self.spawn(unprivileged([program("pgbouncer"), self.folder / "pgbouncer.ini"]), cwd="/")
        bouncer.wait_until(lambda: psycopg.connect(self.url).close() or True)

    def lead_to(self, server):
        """Send the clients to another server, and leave their connections open."""
        self._write_settings(server.port)
        with psycopg.connect(self.url, dbname="pgbouncer", autocommit=True) as console:
            console.execute("RELOAD")

    def _write_settings(self, port):
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self._pooler_port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {self.folder}/users.txt\nadmin_users = postgres\n"
            "pool_mode = transaction\ndefault_pool_size = 5\nmax_client_conn = 1000\n"
        )
