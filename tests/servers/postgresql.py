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
    def __init__(self, host="127.0.0.1", **options):
        super().__init__()
        self.host, self.port, self.options = host, free_port(), options
        self.url = self.direct_url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def __exit__(self, *details):
        if self.daemons:
            crash(self.daemons[0])
        super().__exit__(*details)

    def start(self):
        self.server = self.spawn(postgres_command(self.folder, self.host, self.port, **self.options), cwd="/")
        self.wait()

    def wait(self):
        self.server.wait_until(lambda: self.sql("SELECT 1"))

    def sql(self, statement, parameters=None, database="postgres"):
        """Run one statement as the superuser, and return its rows."""
        with psycopg.connect(self.direct_url, dbname=database, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    def install(self, path):
        """A copy of a certificate or key that the server accepts as its own."""
        copy = Path(shutil.copy(path, self.folder))
        copy.chmod(0o600)
        return hand_over(copy)


class Standby(PostgreSQL):
    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def start(self):
        copy = [postgres_program("pg_basebackup"), "-RN", "-cfast", "-d", self.primary.direct_url, "-Ddata"]
        subprocess.run(unprivileged(copy), check=True, capture_output=True, cwd=hand_over(self.folder))
        super().start()


class PgBouncer(PostgreSQL):
    def start(self):
        super().start()
        port = free_port()
        (self.folder / "users.txt").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {self.folder}/users.txt\n"
            "pool_mode = transaction\ndefault_pool_size = 5\nmax_client_conn = 1000\n"
        )
        self.url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        bouncer = self.spawn(unprivileged([program("pgbouncer"), self.folder / "pgbouncer.ini"]), cwd="/")
        bouncer.wait_until(lambda: psycopg.connect(self.url).close() or True)
