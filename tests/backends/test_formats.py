"""Each store's own structures, as a later release or a stranger may have left them."""

import base64
import contextlib
import json
import sqlite3
import time
import uuid

import pytest
import redis

from leaderlib import Busy, ConfigError
from leaderlib.contract import NotYet
from leaderlib.fencing import FileFence, RedisFence, fence_sql
from tests.backends.probes import bare
from tests.backends.test_sqlite import sql
from tests.conformance.test_contract import soon
from tests.servers.postgresql import PostgreSQL


def is_busy(coordinator):
    try:
        with coordinator.lock("x", timeout=0):
            return False
    except Busy:
        return True


def stays_out(client, seconds):
    """Whether its claim is still put off that long after the first try."""
    claim = client.new("lock/x")
    for pause in 0, seconds, 0:
        time.sleep(pause)
        with contextlib.suppress(NotYet):
            if client.backend.claim(claim, None, soon()):
                return False
    return True


@pytest.mark.on("kubernetes")
@pytest.mark.parametrize(
    "change",
    [
        {"metadata": {"annotations": {"leaderlib/claim": None, "leaderlib/holder": "later"}}},
        {"metadata": {"annotations": {"leaderlib/claim": "<html>", "leaderlib/token": "v2-7"}}},
        {"spec": {"leaseDurationSeconds": None}},
    ],
    ids=["no record", "garbage", "no duration"],
)
def test_a_kubernetes_lease_that_cannot_be_read_is_held(service, namespace, client_of, connect, change):
    holder = client_of(service.url)
    holder.take("lock/x")
    service.kubectl("patch", "lease", holder.backend._name("lock/x"), "--type=merge", "--patch", json.dumps(change))
    assert is_busy(connect())


@pytest.mark.on("etcd")
@pytest.mark.parametrize("marker", ['{"id":"7","v":2,"ttl":0}', '{"id":"7","v":1,"ttl":"0"}', "<html>"])
def test_an_etcd_marker_that_cannot_be_read_is_never_removed(service, namespace, client_of, marker):
    client = client_of(service.url)
    client.backend.ttl = 0.1  # which must not stand in for the marker's
    service.ctl("put", f"/{namespace}/lock/x/marker", marker)
    assert stays_out(client, 0.2)
    service.ctl("del", f"/{namespace}/lock/x/marker")
    client.take("lock/x")


@pytest.mark.on("consul")
@pytest.mark.parametrize("change", [{"v": 2}, {"ttl": -1}, {"ttl": "nan"}, {"ttl": True}, {"session": 7}], ids=str)
def test_a_consul_marker_that_cannot_be_read_counts_for_the_longest_ttl(service, namespace, client_of, change):
    client = client_of(service.url)
    client.take("lock/other")
    marker = json.dumps({"v": 1, "session": str(uuid.uuid4()), "ttl": 0.1} | change).encode()
    write = {"Verb": "set", "Key": f"{namespace}/lock/x/marker", "Value": base64.b64encode(marker).decode()}
    service.api("PUT", "txn", [{"KV": write}])
    assert stays_out(client, 1.1 if change == {"ttl": True} else 0.2)


@pytest.mark.on("redis")
@pytest.mark.parametrize("entry", ["<html>", '{"v": 2, "session": "7"}'])
def test_an_entry_of_redis_register_that_cannot_be_read_is_held(service, namespace, connect, entry):
    coordinator, client, register = connect(), service.nodes[0].client, f"{{{namespace}}}:register"
    assert not is_busy(coordinator)
    client.hset(register, "lock/x", entry)
    assert is_busy(coordinator)
    assert client.hget(register, "lock/x") == entry


@pytest.mark.on("redis")
@pytest.mark.parametrize("fields", [{"v": "2", "generation": "7"}, {"epoch": "7"}], ids=str)
def test_a_redis_register_that_cannot_be_read_is_refused_and_left_alone(service, namespace, connect, fields):
    client, register = service.nodes[0].client, f"{{{namespace}}}:register"
    client.hset(register, mapping=fields)
    with pytest.raises(ConfigError, match="upgrade"):
        is_busy(connect())
    assert client.hgetall(register) == fields


def test_a_postgresql_generation_that_cannot_be_read_is_refused_and_left_alone():
    row = "leaderlib_values WHERE hash = 'generation'"
    with PostgreSQL() as server:
        with bare(server.url, "app") as backend:
            backend.open(soon())
        good = json.loads(server.sql(f"SELECT value FROM {row}")[0][0])
        changes = {"v": 2}, {"wait": "60"}, {"wait": None}, {"offset": 0.5}, {"silence": 7}, {"silence": ["a", "b"]}
        for record in "<html>", "[]", '{"v":1}', *(json.dumps(good | change) for change in changes):
            server.sql("UPDATE leaderlib_values SET value = %s WHERE hash = 'generation'", [record])
            with bare(server.url, "app") as backend, pytest.raises(ConfigError, match="upgrade"):
                backend.open(soon())
            assert server.sql(f"SELECT value FROM {row}") == [(record,)]


def test_sqlite_tables_of_another_layout_are_refused_and_left_alone(tmp_path, connect_to):
    path = tmp_path / "locks.db"
    sql(path, "CREATE TABLE leaderlib_claims (name TEXT PRIMARY KEY, holder TEXT)")
    sql(path, "INSERT INTO leaderlib_claims VALUES ('x', 'later')")
    with pytest.raises(ConfigError, match="upgrade"):
        is_busy(connect_to(f"sqlite:///{path}"))
    assert sql(path, "SELECT * FROM leaderlib_claims") == [("x", "later")]


def test_a_sqlite_session_whose_expiry_cannot_be_read_keeps_its_names(tmp_path, client_of, connect_to):
    path = tmp_path / "locks.db"
    client_of(f"sqlite:///{path}").take("lock/x")
    sql(path, "UPDATE leaderlib_sessions SET expires = 'in a while'")
    assert is_busy(connect_to(f"sqlite:///{path}"))


@pytest.mark.parametrize("highest", ["", "v2", "v2:100000", "-9"])
def test_a_redis_fence_that_cannot_be_read_passes_nothing(redis_url, namespace, highest):
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        client.set(f"leaderlib-fence:{namespace}", highest)
        with pytest.raises(ConfigError, match="cannot be read"):
            RedisFence(client, namespace).execute(1000, "SET", namespace, "written")
        assert client.mget(f"leaderlib-fence:{namespace}", namespace) == [highest, None]


def test_a_file_fence_that_cannot_be_read_passes_nothing(tmp_path):
    fence, folder = FileFence(tmp_path / "file"), tmp_path / ".file.fence"
    folder.mkdir()
    (folder / ".DS_Store").touch()
    fence.write("first", 1)
    (folder / "v2-9").touch()
    with pytest.raises(ConfigError, match="v2-9"):
        fence.write("second", 2)
    assert fence.path.read_text() == "first"


def test_a_sql_fence_that_cannot_be_read_passes_nothing():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        fence_sql(connection, "ledger", 1)
        connection.execute("UPDATE leaderlib_fences SET token = 'v2:9'")
        with pytest.raises(ConfigError, match="cannot be read"):
            fence_sql(connection, "ledger", 2)
        assert connection.execute("SELECT token FROM leaderlib_fences").fetchall() == [("v2:9",)]
