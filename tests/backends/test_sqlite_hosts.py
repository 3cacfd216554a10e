"""SQLite where its users do not share what they seem to: containers, links, clocks, forks and lost files."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
import textwrap

import pytest

from leaderlib import Busy, ConfigError
from leaderlib.clock import now
from tests.autogenerate import autogenerate_and_upgrade
from tests.children import _PRELUDE, Child
from tests.conformance.test_contract import soon
from tests.waiting import in_thread

pytestmark = pytest.mark.xdist_group("sqlite-own")

TTL = 3

TRY = """
    try:
        lease = coordinator.elector("x").try_acquire()
        say(lease and lease.token)
    except leaderlib.ConfigError as error:
        say(str(error))
    input()
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "host").mkdir()
    return tmp_path / "host/locks.db"


@pytest.fixture
def connect(connect_to, path):
    return lambda file=path, **options: connect_to(f"sqlite:///{file}", **{"ttl": 30} | options)


@pytest.fixture
def start(children, namespace, path):
    """Starts Python code that has a `coordinator`, behind a command such as `unshare`."""

    def start(code, *prefix, then="", file=path, **options):
        options = {"url": f"sqlite:///{file}", "namespace": namespace, "ttl": 30} | options
        command = [*prefix, sys.executable, "-c", _PRELUDE + textwrap.dedent(code) + textwrap.dedent(then)]
        child = children(Child(command, OPTIONS=json.dumps(options)))
        children(ending_group(child.pid))
        return child

    return start


@contextlib.contextmanager
def ending_group(group):
    """A forked child may have outlived the process that the test started."""
    yield
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def after(script):
    """A prefix that runs a shell script first, in a mount namespace of its own."""
    return "unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"


def shifted(seconds):
    return "unshare", "--time", f"--boottime={seconds}", "--fork", "--kill-child"


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=20)) as connection:
        return connection.execute(statement).fetchall()


# Mounts and links


def test_a_container_that_mounts_only_the_file_is_refused(start, connect, path, tmp_path):
    lease = connect().elector("x").acquire()
    inside = tmp_path / "the container.db"
    inside.touch()
    answer = start(TRY, *after(f"mount --bind {path} '{inside}'"), file=inside).hear()
    assert "mount its folder" in str(answer)
    assert lease.valid
    assert not list(tmp_path.glob("*-wal"))


def test_a_container_that_mounts_the_folder_contends(start, connect, path, tmp_path):
    connect().elector("x").acquire()
    assert start(TRY, *after(f"mount --bind {path.parent} {tmp_path}"), file=tmp_path / path.name).hear() is None


def test_a_symbolic_link_contends_and_a_hard_link_is_refused(start, connect, path, tmp_path):
    connect().elector("x").acquire()
    (tmp_path / "soft.db").symlink_to(path)
    assert start(TRY, file=tmp_path / "soft.db").hear() is None
    (tmp_path / "hard.db").hardlink_to(path)
    assert "hard link" in str(start(TRY, file=tmp_path / "hard.db").hear())


def test_a_file_system_that_is_not_known_to_be_local_is_refused_unless_vouched_for(start, path, tmp_path):
    # The kernel's own table of mounts, but for the type.
    script = f"sed 's/ - [^ ]* / - nfs4 /' /proc/$$/mountinfo > {tmp_path}/table"
    on_nfs = after(f"{script}; mount --bind {tmp_path}/table /proc/$$/mountinfo")
    assert "is on nfs4" in str(start(TRY, *on_nfs).hear())
    assert not path.exists()
    assert start(TRY, *on_nfs, file=f"{path}?single_host=true").hear() > 0


def test_a_process_that_cannot_see_its_mounts_and_clock_is_refused(start):
    assert "/proc" in str(start(TRY, *after("mount -t tmpfs none /proc")).hear())


def test_a_proc_with_only_processes_is_enough(start):
    assert start(TRY, *after("mount -t proc -o subset=pid proc /proc")).hear() > 0


def test_a_process_that_has_dropped_its_privileges_contends(start):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        drop = """
            with coordinator.lock("loads every module while it may"):
                coordinator.elector("y").try_acquire()
            os.setuid(65534)
            coordinator = leaderlib.connect(json.loads(os.environ["OPTIONS"])["url"] + "2")
        """
        assert start(drop, then=TRY, file=f"{folder}/locks.db").hear() > 0


# Clocks


@pytest.mark.parametrize("shifts", [(0, 1000), (1000, 0), (1000, 5000), (-20, 0)], ids=str)
def test_time_namespaces_exclude_each_other_and_fail_over_as_usual(start, shifts):
    holder = start(TRY, *shifted(shifts[0]), ttl=TTL)
    token = holder.hear()
    rival = start(TRY + '    say(coordinator.elector("x").acquire(timeout=15).token)', *shifted(shifts[1]))
    assert rival.hear() is None
    holder.kill()
    rival.tell()
    assert rival.hear() > token


def test_a_shifted_process_respects_a_session_with_no_shift_on_record(start, connect, path):
    connect().elector("x").acquire()
    sql(path, f"INSERT INTO leaderlib_sessions VALUES ('ab', 60, {now() + 60})")
    sql(path, "UPDATE leaderlib_claims SET session = 'ab'")
    assert start(TRY, *shifted(1000)).hear() is None


# Losses


def delete(pattern):
    return lambda path: [file.unlink() for file in path.parent.glob(pattern)]


def replace(path):
    delete("locks.db-*")(path)
    os.replace(path.with_name("backup"), path)


def migrate(path):
    assert "drop_table('leaderlib_claims')" in autogenerate_and_upgrade(f"sqlite:///{path}")


def migrate_and_undo(path):
    """The downgrade makes the tables again, without AUTOINCREMENT and without their cascade."""
    assert "create_table('leaderlib_claims'" in autogenerate_and_upgrade(f"sqlite:///{path}", then_downgrade=True)


LOSSES = {
    "deleted": delete("locks.db"),
    "deleted-with-its-log": delete("locks.db*"),
    "replaced": replace,
    "migrated": migrate,
    "migrated-and-back": migrate_and_undo,
    "claims-dropped": lambda path: sql(path, "DROP TABLE leaderlib_claims"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_under_a_holder_brings_no_overlap_and_no_lower_token(start, connect, path, loss):
    with connect() as earlier, earlier.lock("x"):
        pass
    shutil.copy(path, path.with_name("backup"))
    holder = start("""
        import signal
        lease = coordinator.elector("x").acquire()
        say(lease.token, now())
        os.kill(os.getpid(), signal.SIGSTOP)
    """, ttl=TTL)  # fmt: skip
    token, granted_at = holder.hear()
    os.waitid(os.P_PID, holder.pid, os.WSTOPPED | os.WNOWAIT)
    LOSSES[loss](path)
    lease = connect(ttl=2).elector("x").acquire(timeout=30)
    assert now() > granted_at + TTL * 2 / 3
    assert lease.token > token


@pytest.mark.parametrize("loss", ["deleted", "migrated", "migrated-and-back"])
def test_a_holder_learns_of_a_loss_and_its_coordinator_goes_on(connect, path, loss):
    coordinator = connect(ttl=2)
    lease = coordinator.elector("x").acquire()
    LOSSES[loss](path)
    assert lease.wait_for_stop(10)
    lease.release()
    assert coordinator.elector("x").acquire(timeout=20).token > lease.token


def test_a_file_that_was_deleted_while_unused_serves_at_once_with_higher_tokens(connect, path):
    with connect(ttl=600) as coordinator, coordinator.lock("x") as before:
        pass
    path.unlink()
    assert in_thread(connect().elector("x").acquire).result(20).token > before.token


def test_nobody_starts_a_second_log_when_the_first_is_deleted(start, connect, path):
    with connect() as earlier, earlier.lock("x"):
        pass
    start(TRY, ttl=6).hear()
    delete("locks.db-*")(path)
    with pytest.raises(Busy):
        connect(connect_timeout=30).elector("x").acquire(timeout=0)


def test_history_that_a_migration_dropped_is_not_taken_for_none(client_of, path):
    client = client_of(f"sqlite:///{path}")
    client.backend.store(client.take("lock/job"), "done", soon())
    migrate(path)
    with pytest.raises(ConfigError, match="DROP VIEW leaderlib_values_existed"):
        client.backend.load("lock/job", soon())
    assert [finding.check for finding in client.backend.diagnose(soon()) if finding.cure] == ["history"]
    sql(path, "DROP VIEW leaderlib_values_existed")
    assert client.backend.load("lock/job", soon()) is None


@pytest.mark.parametrize(
    ("harm", "mend"),
    [
        ("cat /dev/zero > {0}/junk", "rm {0}/junk"),
        ("mount -o remount,ro {0}", "mount -o remount,rw {0}"),
    ],
    ids=["full", "read-only"],
)
def test_a_disk_that_takes_no_writes_is_waited_out(start, path, harm, mend):
    child = start(f"""
        import subprocess, threading
        subprocess.run({harm.format(path.parent)!r}, shell=True)
        try:
            coordinator.elector("x").acquire(timeout=0)
        except leaderlib.ConfigError as error:
            say(str(error))
        threading.Timer(0.5, os.system, [{mend.format(path.parent)!r}]).start()
        elector = coordinator.elector("x")
        elector.start()
        while not elector.is_leader:
            time.sleep(0.01)
        say("leads")
    """, *after(f"mount -t tmpfs -o size=2m none {path.parent}"), connect_timeout=1)  # fmt: skip
    assert "space" in child.hear()
    assert child.hear(30) == "leads"


# File locks


def test_a_holder_that_reads_the_file_keeps_its_log(start, connect, path):
    holder = start(f"""
        with coordinator.lock("warm"):
            for suffix in "", "-wal", "-shm":
                open({str(path)!r} + suffix, "rb").close()
        say("copied")
        input()
    """, then=TRY)  # fmt: skip
    holder.hear()
    with connect() as passer, passer.lock("y"):  # as the last user, it would delete the log
        pass
    holder.tell()
    assert holder.hear()
    assert connect().elector("x").try_acquire() is None


FORK = """
    import ctypes
    with coordinator.lock("at import"):
        pass
    if ctypes.PyDLL(None).fork():
        {parent}
        say("parent")
        os._exit(0)
    input()
"""


@pytest.mark.parametrize("parent", ["coordinator.close()", "pass"], ids=["closed", "died"])
def test_a_child_forked_from_c_contends_after_its_parent_has_gone(start, connect, parent):
    family = start(FORK.format(parent=parent) + TRY)
    family.hear()
    family.process.wait()

    def pass_by():
        with connect() as passer, passer.lock("y") as lease:
            return lease.token

    earlier = pass_by()
    family.tell()
    assert family.hear() > earlier
    pass_by()
    assert connect().elector("x").try_acquire() is None


def test_a_child_forked_from_c_that_exits_leaves_a_newer_log_alone(start, connect):
    family = start(FORK.format(parent="coordinator.close()"))
    family.hear()
    holder = start(TRY)
    token = holder.hear()
    holder.kill()
    family.tell()
    assert family.lines.get(timeout=30) is None
    assert connect().elector("x").leader().token == token


def test_a_child_forked_from_c_while_its_parent_is_inside_sqlite_is_refused(start):
    family = start("""
        import ctypes, threading
        with coordinator.lock("at import"):
            inside, forked = threading.Event(), threading.Event()
            database = coordinator._engine().service._backend._calls._database
            database.set_trace_callback(lambda _: (inside.set(), forked.wait()))
            threading.Thread(target=coordinator.elector("x").leader).start()
            inside.wait()
            time.sleep(0.1)  # for that thread to let go of the GIL
            if not ctypes.PyDLL(None).fork():
                try:
                    coordinator.elector("x").acquire(timeout=0)
                except leaderlib.ConfigError as error:
                    say(str(error))
                os._exit(0)
            forked.set()
    """, connect_timeout=1)  # fmt: skip
    assert "--lazy-apps" in family.hear()


def test_a_child_forked_from_c_between_two_rows_of_a_read_contends(start, connect):
    family = start("""
        import ctypes, threading
        coordinator.elector("at import").acquire()
        inside = threading.Event()
        coordinator._engine().service._backend._calls._database.text_factory = lambda _: (inside.set(), time.sleep(60))
        threading.Thread(target=coordinator.elector("at import").leader).start()
        inside.wait()
        time.sleep(0.1)  # for that thread to let go of the GIL
        if ctypes.PyDLL(None).fork():
            os._exit(0)
    """, then=TRY)  # fmt: skip
    assert family.hear() > 0
    with connect() as passer, passer.lock("y"):
        pass
    assert connect().elector("x").try_acquire() is None


def test_a_child_that_inherited_the_applications_connection_to_a_deleted_log_is_refused(start, path):
    family = start(f"""
        import sqlite3
        own = sqlite3.connect({str(path)!r})
        own.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders (id)")
        if os.fork():
            own.close()
            say("parent")
            os._exit(0)
        input()
    """, then=TRY)  # fmt: skip
    family.hear()
    start(TRY).hear()
    family.tell()
    assert "application's own connections" in str(family.hear())
