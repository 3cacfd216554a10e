import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import time

import psutil
import pytest
import time_machine

import leaderlib
from leaderlib import ConfigError, Unavailable
from tests.conformance.test_contract import soon
from tests.waiting import in_thread, until

pytestmark = pytest.mark.xdist_group("sqlite-own")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "locks.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


@pytest.fixture
def client(url, client_of):
    return lambda: client_of(url)


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_the_stored_layout(connect_to, url, path, namespace):
    with connect_to(url).lock("orders/42") as lease:
        ((*row, claim, data),) = sql(path, "SELECT token, namespace, key, seat, id, data FROM leaderlib_claims")
    assert row == [lease.token, namespace, "lock/orders%2F42", ""]
    assert json.loads(data)["id"] == claim
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]
    tables = {name for (name,) in sql(path, "SELECT name FROM sqlite_master WHERE type = 'table'")}
    assert tables == {"sqlite_sequence"} | {
        f"leaderlib_{x}" for x in ("sessions", "claims", "values", "changes", "boot", "file")
    }


@pytest.mark.parametrize("rest", ["", "/", "/:memory:", ":memory:", "/file::memory:", "/a.db?mode=memory", "host/a.db"])
def test_a_url_that_names_no_shared_file_is_refused(rest):
    with pytest.raises(ConfigError, match="write sqlite:///"):
        leaderlib.connect(f"sqlite://{rest}")


def test_a_relative_path_is_fixed_when_connecting(connect_to, tmp_path, path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    coordinator = connect_to("sqlite:///locks.db")
    assert not path.exists()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with coordinator.lock("x"):
        assert path.exists()


def test_an_unusable_file_is_a_config_error(connect_to, url, path):
    with pytest.raises(ConfigError, match="folder exists"), connect_to(f"{url}/missing/locks.db").lock("x"):
        pass
    path.write_text("not a database " * 100)
    with pytest.raises(ConfigError, match="name another file"), connect_to(url).lock("x"):
        pass


def test_a_step_of_the_wall_clock_expires_nothing(connect_to, url):
    with connect_to(url).lock("x"), time_machine.travel(time.time() + 86400):
        assert connect_to(url).elector("x").try_acquire() is None


def test_tokens_rise_after_a_power_cut_has_lost_the_last_grants(client, path, tmp_path):
    client().backend.disconnect()
    sql(path, "UPDATE sqlite_sequence SET seq = 2 * seq")  # the wall clock is far behind, as with no battery
    shutil.copy(path, tmp_path / "on-disk")
    before = client()
    forgotten = [before.take(f"lock/{number}").token for number in range(5)]
    before.backend.disconnect()
    shutil.copy(tmp_path / "on-disk", path)
    sql(path, "UPDATE leaderlib_boot SET id = 'the boot before'")
    assert client().take("lock/4").token > max(forgotten)


def test_a_holder_from_before_a_reboot_blocks_for_one_ttl_at_most(client, connect_to, url, path):
    client().take("lock/x")
    sql(path, "UPDATE leaderlib_sessions SET ttl = 1, expires = expires + 1e6")
    sql(path, "UPDATE leaderlib_boot SET id = 'the boot before'")
    with connect_to(url).lock("x", timeout=20):
        pass


@pytest.mark.parametrize("table", ["claims", "sessions"])
def test_the_holder_learns_that_an_operator_deleted_its_row(connect_to, url, path, table):
    lease = connect_to(url, ttl=3).elector("x").acquire()
    sql(path, f"DELETE FROM leaderlib_{table}")
    assert lease.wait_for_stop(10)
    assert connect_to(url).elector("x").acquire(timeout=10).token > lease.token


def test_a_stuck_writer_is_an_outage_and_not_busy(client, connect_to, url, path):
    client()
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as stuck:
        stuck.execute("BEGIN IMMEDIATE")
        with pytest.raises(Unavailable, match="frozen"), connect_to(url, connect_timeout=0.5).lock("x", timeout=0):
            pass


def test_a_store_that_is_still_trying_does_not_overwrite_a_later_one(client, path, monkeypatch):
    holder = client()
    guard = holder.take("lock/x")
    holder.backend.store(guard, "first", soon())
    pausing, resume, sleep = threading.Event(), threading.Event(), time.sleep

    def store_early():
        thread = threading.current_thread()

        def pause(seconds):
            if threading.current_thread() is thread:
                pausing.set()
                resume.wait()
            sleep(seconds)

        monkeypatch.setattr(time, "sleep", pause)
        holder.backend.store(guard, "running", soon())

    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as stuck:
        stuck.execute("BEGIN IMMEDIATE")
        early = in_thread(store_early)
        assert pausing.wait(20)
    assert holder.backend.store(guard, "done", soon())
    resume.set()
    early.exception(20)
    assert holder.backend.load("lock/x", soon()) == "done"


def test_no_connection_is_open_across_a_fork(client, path):
    parent = client()
    held = parent.take("lock/x")
    if not (child := os.fork()):
        os._exit(sum(str(path) in file.path for file in psutil.Process().open_files()))
    assert os.waitpid(child, 0)[1] == 0
    assert held.id in parent.backend.renew(parent.session, [held], soon())


def test_many_processes_may_create_the_file_at_once(url):
    code = (
        "import sys, leaderlib\nsys.stdin.read()\nwith leaderlib.connect(sys.argv[1], connect_timeout=30).lock('x'): 1"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code, url], stdin=subprocess.PIPE) for _ in range(8)]
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 8


def test_only_the_topic_that_changed_wakes_however_brief_the_claim(client):
    a, b = client(), client()
    woken = {key: threading.Event() for key in ("lock/x", "lock/y")}
    for key, event in woken.items():
        b.backend.watch(key, event.set)
        assert event.wait(10)
        event.clear()
    for _ in range(20):
        a.backend.release(a.take("lock/x"), soon())
        assert woken["lock/x"].wait(10)
        woken["lock/x"].clear()
    assert not woken["lock/y"].is_set()


def test_many_names_and_dead_sessions_leave_nothing(client, connect_to, url, path):
    client().take("lock/dead")
    sql(path, "UPDATE leaderlib_sessions SET expires = 0")
    with connect_to(url) as coordinator:
        for number in range(3000):
            with coordinator.lock(str(number)):
                pass
    until(lambda: not sql(path, "SELECT id FROM leaderlib_sessions UNION SELECT id FROM leaderlib_claims"))
    assert len(sql(path, "SELECT * FROM leaderlib_changes")) < 1100
    assert not list(path.parent.glob(".*"))


def test_the_last_user_leaves_only_the_file(connect_to, url, path):
    with connect_to(url) as coordinator, coordinator.lock("x"):
        (marker,) = path.parent.glob(".*")
        assert marker.name == f".locks.db.{sql(path, 'SELECT id FROM leaderlib_sessions')[0][0]}.ttl=15.000"
    assert os.listdir(path.parent) == ["locks.db"]


def test_diagnose_finds_nothing_wrong_with_a_local_file(client):
    assert [(f.check, f.cure) for f in client().backend.diagnose(soon())] == [("version", ""), ("file", "")]
