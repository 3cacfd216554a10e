"""Each fence refuses a lower token, atomically with the write."""

import contextlib
import itertools
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import django
import psycopg
import pytest
import redis
import redis.asyncio
import sqlalchemy
from django.conf import settings
from django.db import connections, transaction
from psycopg.rows import dict_row
from sqlalchemy.orm import Session

from leaderlib.errors import ConfigError, StaleToken
from leaderlib.fencing import FileFence, RedisFence, fence_sql
from tests.servers import service_class
from tests.servers.postgresql import PostgreSQL

pytestmark = pytest.mark.xdist_group("fencing-own")

LARGEST = 2**63 - 1


@pytest.fixture(scope="module")
def postgresql():
    with PostgreSQL() as server:
        yield server


class Database:
    """An empty database with a ledger, reached through one of the supported layers."""

    def __init__(self, layer, path=None, server=None):
        self.layer, self.path, self.server = layer, path, server
        self.name = f"test_{uuid.uuid4().hex}"
        if server:
            server.sql(f"CREATE DATABASE {self.name}")
        with contextlib.closing(self.plain(autocommit=True)) as connection:
            connection.execute("CREATE TABLE ledger (position INTEGER, token BIGINT)")

    def plain(self, *, autocommit):
        if self.server:
            return psycopg.connect(self.server.url, dbname=self.name, autocommit=autocommit)
        return sqlite3.connect(self.path, timeout=60, isolation_level=None if autocommit else "DEFERRED")

    def ledger(self):
        with contextlib.closing(self.plain(autocommit=True)) as connection:
            return connection.execute("SELECT position, token FROM ledger ORDER BY position").fetchall()

    @contextlib.contextmanager
    def connect(self, *, autocommit=False):
        """What to give to `fence_sql`, and a function that runs SQL. Commits at the end, or rolls back."""
        if self.layer == "driver":
            with contextlib.closing(self.plain(autocommit=autocommit)) as connection, connection:
                connection.row_factory = dict_row if self.server else lambda *_: "not a row"
                yield connection, connection.execute
        elif self.layer == "django":
            with self._django() as alias, contextlib.nullcontext() if autocommit else transaction.atomic(alias):
                yield connections[alias], connections[alias].cursor().execute
        else:
            url = f"sqlite:///{self.path}?timeout=60"
            if self.server:
                url = f"postgresql+psycopg://postgres@127.0.0.1:{self.server.port}/{self.name}"
            options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
            engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **options)
            with Session(engine) if self.layer == "session" else engine.connect() as connection:
                yield connection, lambda statement: connection.execute(sqlalchemy.text(statement))
                connection.commit()

    @contextlib.contextmanager
    def _django(self):
        from django.db.utils import ConnectionHandler

        config = {"ENGINE": "django.db.backends.sqlite3", "NAME": self.path, "OPTIONS": {"timeout": 60}}
        if self.server:
            config = {"ENGINE": "django.db.backends.postgresql", "NAME": self.name, "USER": "postgres"}
            config |= {"HOST": "127.0.0.1", "PORT": self.server.port}
        connections[self.name] = connection = ConnectionHandler({"default": config})["default"]
        try:
            yield self.name
        finally:
            connection.close()

    def write(self, token, resource="ledger"):
        with self.connect() as (connection, execute):
            fence_sql(connection, resource, token)
            execute(f"INSERT INTO ledger SELECT count(*), {token} FROM ledger")


@pytest.fixture(
    params=itertools.product(["sqlite", "postgresql"], ["driver", "core", "session", "django"]), ids="-".join
)
def database(request, tmp_path):
    if not settings.configured:
        settings.configure()
        django.setup()
    kind, layer = request.param
    if kind == "sqlite":
        return Database(layer, path=tmp_path / "app.db")
    return Database(layer, server=request.getfixturevalue("postgresql"))


def race(write, writers=6, each=8):
    """Let threads write with rising tokens, which reach the fence out of order."""
    tokens, start = itertools.count(1), threading.Barrier(writers)

    def work(_):
        start.wait()
        for _ in range(each):
            with contextlib.suppress(StaleToken):
                write(next(tokens))

    with ThreadPoolExecutor(writers) as pool:
        list(pool.map(work, range(writers)))
    return writers * each


def test_sql_passes_an_equal_token_and_refuses_a_lower_one(database):
    for token in 5, 5, LARGEST:
        database.write(token)
    with pytest.raises(StaleToken, match=f"'ledger' refused token {LARGEST - 1}, having seen {LARGEST}"):
        database.write(LARGEST - 1)
    database.write(1, resource="Ledger's 100% 원장")
    assert [token for _, token in database.ledger()] == [5, 5, LARGEST, 1]


def test_sql_rollback_forgets_the_token_even_on_first_use(database):
    def fail(token):
        with database.connect() as (connection, execute):
            execute("INSERT INTO ledger VALUES (99, 99)")
            fence_sql(connection, "ledger", token)
            raise ZeroDivisionError

    for token in 1, 2:
        with pytest.raises(ZeroDivisionError):
            fail(9)
        database.write(token)
    assert database.ledger() == [(0, 1), (1, 2)]


def test_sql_writers_that_race_from_first_use_land_in_order(database):
    highest = race(database.write)
    positions, tokens = zip(*database.ledger(), strict=True)
    assert positions == tuple(range(len(positions)))
    assert list(tokens) == sorted(tokens)
    assert tokens[-1] == highest


def test_sql_refuses_autocommit_outside_a_transaction(database):
    with database.connect(autocommit=True) as (connection, execute):
        with pytest.raises(ConfigError, match="one transaction"):
            fence_sql(connection, "ledger", 9)
        execute("BEGIN")
        fence_sql(connection, "ledger", 1)
        execute("COMMIT")


def test_sql_needs_no_right_to_create_once_the_table_exists(postgresql):
    database = Database("driver", server=postgresql)
    database.write(1)
    postgresql.sql("CREATE ROLE writer LOGIN")
    postgresql.sql("GRANT SELECT, INSERT, UPDATE ON leaderlib_fences TO writer", database=database.name)
    with psycopg.connect(postgresql.url, user="writer", dbname=database.name) as connection:
        fence_sql(connection, "ledger", 2)
    assert postgresql.sql("SELECT resource, token FROM leaderlib_fences", database=database.name) == [("ledger", 2)]


@pytest.mark.parametrize(
    ("token", "error"), [(0, ValueError), (2**63, ValueError), (True, TypeError), ("7", TypeError)]
)
def test_what_is_not_a_token_is_refused(tmp_path, token, error):
    with pytest.raises(error):
        FileFence(tmp_path / "file").write(b"", token)
    with contextlib.closing(sqlite3.connect(":memory:")) as connection, pytest.raises(error):
        fence_sql(connection, "ledger", token)


def test_a_client_that_would_defer_the_check_is_refused():
    with pytest.raises(TypeError, match="blocking"):
        fence_sql(sqlalchemy.create_engine("sqlite://"), "ledger", 1)
    for client in redis.asyncio.Redis(), redis.Redis().pipeline():
        with pytest.raises(TypeError, match="blocking"):
            RedisFence(client, "ledger")


def test_importing_the_fences_loads_no_client_library():
    check = "import sys, leaderlib.fencing; assert not {'sqlite3','psycopg','redis','django'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.fixture(scope="module")
def client():
    with service_class("redis")() as server, redis.Redis.from_url(server.url.partition("?")[0]) as client:
        yield client


@pytest.mark.parametrize(("low", "high"), [(9, 10), (2**53, 2**53 + 1), (LARGEST - 1, LARGEST)])
def test_redis_tells_neighbouring_tokens_apart(client, namespace, low, high):
    fence = RedisFence(client, namespace)
    assert fence.execute(low, "GET", namespace) is None
    assert [fence.execute(token, "RPUSH", namespace, token) for token in (low, high, high)] == [1, 2, 3]
    client.script_flush()
    with pytest.raises(StaleToken, match=f"having seen {high}"):
        fence.execute(low, "DEL", namespace)
    assert client.llen(namespace) == 3
    assert client.get(f"leaderlib-fence:{namespace}") == str(high).encode()


def test_redis_writers_that_race_land_in_order(client, namespace):
    fence = RedisFence(client, namespace)
    race(lambda token: fence.execute(token, "RPUSH", namespace, token), each=100)
    tokens = [int(token) for token in client.lrange(namespace, 0, -1)]
    assert tokens == sorted(tokens)


def test_the_file_holds_exactly_the_data_and_keeps_its_mode(tmp_path):
    path = tmp_path / "report.csv"
    FileFence(path).write(b"\0first", 9)
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    FileFence(path).write("둘째", 10)
    FileFence(path).write("셋째", 10)
    with pytest.raises(StaleToken):
        FileFence(tmp_path / "link").write(b"late", 9)
    assert path.read_bytes() == "셋째".encode()
    assert path.stat().st_mode & 0o777 == 0o600
    assert os.listdir(tmp_path / ".report.csv.fence") == ["10"]


def test_file_writers_that_race_end_with_the_highest(tmp_path):
    path = tmp_path / "file"
    fence = FileFence(path)

    def write(token):
        fence.write(str(token), token)
        assert int(path.read_text()) >= token

    assert race(write, each=30) == int(path.read_text())


# Sends itself a signal just before the given line of the write.
INTERRUPTED_WRITER = """
import os, sys
from leaderlib import fencing
path, token, left, number = sys.argv[1], *map(int, sys.argv[2:])
def trace(frame, event, _):
    global left
    if event == "line" and (left := left - 1) == 0:
        os.kill(os.getpid(), number)
    return trace if frame.f_code.co_name == "write" else None
fence = fencing.FileFence(path)
sys.settrace(trace)
try:
    fence.write(str(token) * 1000, token)
except fencing.StaleToken:
    pass
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_file_writer_stopped_at_any_line_neither_blocks_nor_overwrites_its_successor(tmp_path, number):
    path = tmp_path / "file"
    fence = FileFence(path)
    for line in itertools.count(1):
        old, own, new = range(3 * line, 3 * line + 3)
        fence.write(str(old) * 1000, old)
        writer = subprocess.Popen([sys.executable, "-c", INTERRUPTED_WRITER, path, *map(str, (own, line, +number))])
        try:
            fate = os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            assert path.read_text() in (str(old) * 1000, str(own) * 1000)
            if path.read_text() == str(own) * 1000:
                with pytest.raises(StaleToken):
                    fence.write("late", old)
            fence.write("successor", new)
        finally:
            writer.send_signal(signal.SIGCONT)
        assert writer.wait() in (0, -signal.SIGKILL)
        assert path.read_text() == "successor"
        if fate.si_code == os.CLD_EXITED:
            break
    assert line > 15
    assert os.listdir(tmp_path / ".file.fence") == [str(new)]
