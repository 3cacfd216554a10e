"""A resource has one fence however it is reached, and that fence is never lost in silence."""

import contextlib
import re
import sqlite3
import subprocess
import sys
import uuid

import psycopg
import pytest
import redis

from leaderlib.errors import ConfigError, StaleToken
from leaderlib.fencing import FileFence, RedisFence, fence_sql
from tests.autogenerate import autogenerate_and_upgrade
from tests.servers import service_class
from tests.servers.base import ROOT
from tests.servers.postgresql import PgBouncer
from tests.waiting import in_thread, until

pytestmark = pytest.mark.xdist_group("fencing-own")

TABLE = "leaderlib_fences (resource TEXT PRIMARY KEY, token BIGINT NOT NULL)"


def documented(kind, word):
    blocks = re.findall(rf"^```{kind}\n(.*?)^```", (ROOT / "docs/fencing.md").read_text(), re.MULTILINE | re.DOTALL)
    return next(block for block in blocks if word in block)


def fence_as_the_first_release(connection, token):
    """Its statements, which name no schema. Returns the highest token."""
    missing = "SELECT pg_advisory_xact_lock(7810756212696310894) WHERE to_regclass('leaderlib_fences') IS NULL"
    if connection.execute(missing).fetchall():
        connection.execute(f"CREATE TABLE IF NOT EXISTS {TABLE}")
    return connection.execute(
        """INSERT INTO leaderlib_fences AS fence (resource, token) VALUES ('ledger', %s) ON CONFLICT (resource)
        DO UPDATE SET token = greatest(fence.token, excluded.token) RETURNING token""",
        [token],
    ).fetchone()[0]


@pytest.fixture(scope="module")
def server():
    with PgBouncer() as server:
        yield server


class Database:
    """With the schemas `a` and `b`."""

    def __init__(self, server):
        self.server, self.name = server, f"test_{uuid.uuid4().hex}"
        self.url = f"postgresql+psycopg://postgres@127.0.0.1:{server.port}/{self.name}"
        server.sql(f"CREATE DATABASE {self.name}")
        self.sql("CREATE SCHEMA a; CREATE SCHEMA b")

    def sql(self, statement):
        return self.server.sql(statement, database=self.name)

    def connect(self, path, **options):
        connection = psycopg.connect(self.server.direct_url, dbname=self.name, **options)
        connection.execute(f"SET search_path = {path}")
        connection.commit()
        return connection

    def fence(self, path, token, **options):
        with self.connect(path, **options) as connection:
            fence_sql(connection, "ledger", token)

    def old_fence(self, path, token):
        with self.connect(path) as connection:
            return fence_as_the_first_release(connection, token)

    def refuses(self, path, token, **options):
        with pytest.raises(StaleToken):
            self.fence(path, token, **options)

    def until_blocked(self):
        until(lambda: self.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))


@pytest.fixture
def database(server):
    return Database(server)


# PostgreSQL


@pytest.mark.parametrize("other", ["b", "public", "pg_temp, b", "''", '"100% ""odd"" $$"'])
def test_search_paths_share_one_fence(database, other):
    database.sql('CREATE SCHEMA "100% ""odd"" $$"')
    database.fence("a", 10)
    database.refuses(other, 5)
    database.fence(other, 11)
    database.refuses("a", 10)
    assert database.sql("SELECT schemaname FROM pg_tables WHERE tablename = 'leaderlib_fences'") == [("public",)]


def test_the_first_tenant_can_leave_without_taking_the_fences(database):
    database.fence("a", 10)
    database.fence("b", 11)
    database.sql("DROP SCHEMA a CASCADE")
    database.refuses("b", 10)


def test_a_temporary_table_hides_no_fence(database):
    for token, outcome in (10, contextlib.nullcontext()), (5, pytest.raises(StaleToken)):
        with outcome, database.connect("a") as connection:
            connection.execute(f"CREATE TEMPORARY TABLE {TABLE}")
            fence_sql(connection, "ledger", token)


@pytest.mark.parametrize(
    "lookalike",
    [
        "CREATE TABLE b.leaderlib_fences AS TABLE a.leaderlib_fences",
        """CREATE FOREIGN DATA WRAPPER wrapper; CREATE SERVER elsewhere FOREIGN DATA WRAPPER wrapper;
        CREATE FOREIGN TABLE b.leaderlib_fences (resource TEXT, token BIGINT) SERVER elsewhere""",
    ],
    ids=["backup", "foreign"],
)
def test_a_table_that_cannot_have_served_as_a_fence_is_left_alone(database, lookalike):
    database.fence("a", 10)
    database.sql(lookalike)
    database.fence("a", 11)
    database.refuses("a", 10)


def test_fences_of_the_first_release_count_in_any_schema_and_are_raised(database):
    database.old_fence("a", 3)
    database.old_fence("b", 10)
    database.refuses("a", 5)
    database.fence("public", 11)
    assert [database.old_fence(path, 10) for path in ("a", "b", "public")] == [11] * 3


def test_the_releases_wait_for_each_others_transactions(database):
    database.old_fence("a", 1)
    database.old_fence("b", 1)
    with database.connect("b") as old:
        fence_as_the_first_release(old, 10)
        late = in_thread(database.fence, "a", 5)
        database.until_blocked()
    assert isinstance(late.exception(20), StaleToken)
    with database.connect("a") as new:
        fence_sql(new, "ledger", 20)
        late = in_thread(database.old_fence, "b", 15)
        database.until_blocked()
    assert late.result(20) == 20


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize("path", ["a", "b"])
def test_a_first_use_sees_a_table_that_was_made_during_its_transaction(database, level, path):
    with database.connect(path) as late:
        late.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
        late.execute("SELECT to_regclass('a.leaderlib_fences')")
        with database.connect("a") as first:
            fence_sql(first, "ledger", 10)
            attempt = in_thread(fence_sql, late, "ledger", 5)
            database.until_blocked()
        assert isinstance(attempt.exception(20), StaleToken | psycopg.errors.SerializationFailure)
        late.rollback()


def test_a_table_that_the_role_cannot_use_is_an_error_that_gives_the_grant(database):
    role = database.name
    database.sql(f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA b TO {role}")
    database.sql("REVOKE CREATE ON SCHEMA public FROM public")  # the default since PostgreSQL 15
    with pytest.raises(ConfigError, match="CREATE TABLE"):
        database.fence("b", 1, user=role)
    database.fence("a", 10)
    with pytest.raises(ConfigError, match="GRANT") as refusal:
        database.fence("b", 5, user=role)
    database.sql(str(refusal.value).partition(": run ")[2])
    database.refuses("b", 5, user=role)
    database.fence("b", 11, user=role)


def test_paths_share_one_fence_through_pgbouncer(server):
    server.sql("CREATE SCHEMA a; CREATE SCHEMA b")
    for path, token, outcome in ("a", 10, contextlib.nullcontext()), ("b", 5, pytest.raises(StaleToken)):
        with outcome, psycopg.connect(server.url, prepare_threshold=None) as connection:
            connection.execute(f"SET LOCAL search_path = {path}")
            fence_sql(connection, "ledger", token)


def test_the_documented_merge_keeps_every_token_and_serves_both_releases(database):
    for number in range(60):
        database.sql(f"CREATE SCHEMA t{number}; CREATE TABLE t{number}.{TABLE}")
    database.old_fence("t59", 10)
    database.refuses("t0", 9)
    database.fence("t0", 10)
    database.old_fence("t7", 20)
    database.sql(documented("sql", "LOOP"))
    assert database.sql("SELECT schemaname FROM pg_tables WHERE tablename = 'leaderlib_fences'") == [("public",)]
    database.refuses("t0", 19)
    database.fence("t0", 21)
    assert database.old_fence("t59", 20) == 21


@pytest.mark.parametrize("made_by", ["this release", "the first"])
def test_alembic_cannot_drop_the_fences_on_postgresql(database, made_by):
    if made_by == "the first":
        database.old_fence("public", 1)
    database.fence("public", 10)
    with pytest.raises(Exception, match="exclude_it_from_migrations"):
        autogenerate_and_upgrade(database.url)
    database.refuses("public", 5)


@pytest.mark.parametrize("drop", ["TABLE a.leaderlib_fences", "SCHEMA a"])
def test_fences_that_were_dropped_by_force_are_not_taken_for_none(database, drop):
    database.sql("DROP SCHEMA public")
    database.fence("a", 10)
    database.fence("b", 10)
    database.sql(f"DROP {drop} CASCADE")
    database.old_fence("b", 1)  # which makes an empty table
    with pytest.raises(ConfigError, match="was dropped") as refusal:
        database.fence("b", 5)
    database.sql(str(refusal.value).partition("and run ")[2])
    database.fence("b", 5)


# SQLite


def sqlite_fence(path, token, setup=""):
    with contextlib.closing(sqlite3.connect(path, uri=True)) as connection, connection:
        connection.executescript(setup)
        fence_sql(connection, "ledger", token)


def test_a_temporary_table_hides_no_fence_on_sqlite(tmp_path):
    sqlite_fence(tmp_path / "a", 10)
    with pytest.raises(StaleToken):
        sqlite_fence(tmp_path / "a", 5, f"CREATE TEMPORARY TABLE {TABLE}")


def test_an_attached_database_is_fenced_too(tmp_path):
    attach = f"""ATTACH '{tmp_path}/a' AS "100%s ""odd" """.rstrip() + ";"
    sqlite_fence(tmp_path / "b", 10, attach)
    with pytest.raises(StaleToken):
        sqlite_fence(tmp_path / "a", 5)
    sqlite_fence(tmp_path / "a", 20)
    with pytest.raises(StaleToken):
        sqlite_fence(tmp_path / "b", 15, attach)


def test_a_read_only_attachment_needs_no_fence(tmp_path):
    (tmp_path / "a").touch()
    sqlite_fence(tmp_path / "b", 10, f"ATTACH 'file:{tmp_path}/a?mode=ro' AS a")


def test_fences_that_alembic_dropped_on_sqlite_are_not_taken_for_none(tmp_path):
    path = tmp_path / "app.db"
    sqlite_fence(path, 10)
    assert "drop_table" in autogenerate_and_upgrade(f"sqlite:///{path}")
    for _ in range(2):
        with pytest.raises(ConfigError, match="was dropped") as refusal:
            sqlite_fence(path, 5)
    sqlite_fence(path, 5, str(refusal.value).partition("and run ")[2])


def test_the_documented_filter_hides_the_fences_from_alembic(database, tmp_path):
    names = {}
    exec(documented('python title="env.py"', "include_name").partition("\ncontext.configure")[0], names)
    database.fence("public", 10)
    sqlite_fence(tmp_path / "app.db", 10)
    for url in database.url, f"sqlite:///{tmp_path}/app.db":
        assert "leaderlib" not in autogenerate_and_upgrade(url, include_name=names["include_name"])


# Redis


@pytest.fixture(scope="module")
def redis_url():
    with service_class("redis")() as server:
        yield server.url.partition("?")[0]


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client
        client.config_set("maxmemory", 0)


def test_a_fence_that_redis_may_have_evicted_is_not_taken_for_none(client, namespace):
    fence = RedisFence(client, namespace)
    fence.execute(10, "SET", namespace, "new")
    client.config_set("maxmemory-policy", "allkeys-random")
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 500_000)
    until(lambda: client.set(uuid.uuid4().hex, "x" * 100_000) and not client.exists(f"leaderlib-fence:{namespace}"))
    with pytest.raises(ConfigError, match="maxmemory-policy"):
        fence.execute(5, "SET", namespace, "stale")
    client.config_set("maxmemory", "1gb")
    client.config_set("maxmemory-policy", "volatile-lru")
    fence.execute(11, "SET", namespace, "newer")


def test_a_redis_that_hides_its_policy_must_be_vouched_for(client, redis_url, namespace):
    client.execute_command("ACL", "SETUSER", namespace, "on", ">secret", "~*", "+@all", "-info")
    with redis.Redis.from_url(redis_url, username=namespace, password="secret") as narrow:
        with pytest.raises(ConfigError, match=r"\+info"):
            RedisFence(narrow, namespace).execute(1, "SET", namespace, 1)
        RedisFence(narrow, namespace, never_evicted=True).execute(1, "SET", namespace, 1)
        RedisFence(narrow, namespace).execute(2, "SET", namespace, 2)


def test_a_fenced_flush_keeps_its_fence(client, namespace):
    fence = RedisFence(client, namespace)
    fence.execute(10, "FLUSHDB")
    with pytest.raises(StaleToken):
        fence.execute(5, "SET", namespace, "stale")


# Files


def test_a_hard_link_is_no_way_round_a_files_fence(tmp_path):
    FileFence(tmp_path / "file").write("new", 10)
    (tmp_path / "link").hardlink_to(tmp_path / "file")
    FileFence(tmp_path / "link").write("stale", 5)
    assert (tmp_path / "file").read_text() == "new"


@pytest.mark.parametrize(
    ("script", "cure"),
    [
        ("touch inside; mount --bind file inside", "mount its folder"),
        (
            "sed 's/ - [^ ]* / - nfs4 /' /proc/$$/mountinfo > table; mount --bind table /proc/$$/mountinfo",
            "single_host=True",
        ),
    ],
    ids=["mounted-alone", "nfs"],
)
def test_a_file_whose_fence_others_may_not_see_is_refused(tmp_path, script, cure):
    FileFence(tmp_path / "file").write("new", 10)
    write = "from leaderlib.fencing import FileFence; FileFence('inside').write('stale', 5)"
    command = ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh", sys.executable, "-c", write]
    assert cure in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
