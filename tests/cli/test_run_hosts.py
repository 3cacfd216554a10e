"""`leaderlib run` on hosts that hide processes or change users, and under signals that are meant for others."""

import contextlib
import fcntl
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.children import LEADERLIB, Child
from tests.waiting import in_thread, until, until_queued

pytestmark = pytest.mark.on("redis")

# The escaped child inherits a file lock, which so tells of its life in any pid namespace.
TREE = """
    exec 9>"$ALIVE"; flock 9
    setsid {prefix} sh -c 'trap "" TERM; {first}; echo 1; exec sleep 300' &
    wait
"""
WITHOUT_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def with_proc(options, *namespaces):
    return ["unshare", "--mount", *namespaces, "sh", "-c", f'mount -t proc -o {options} proc /proc && exec "$@"', "sh"]


@pytest.fixture
def run(service, namespace, children, tmp_path):
    def start(host, *arguments):
        command = [*host, *LEADERLIB, "run", "job", "--ttl", service.ttl, "--namespace", namespace, *arguments]
        return children(Child(command, LEADERLIB_URL=service.url, ALIVE=str(tmp_path / "alive")))

    return start


@pytest.fixture
def tree_is_dead_at_takeover(connect, tmp_path):
    def is_dead():
        with open(tmp_path / "alive") as file, contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def check(wrapper, fault):
        assert wrapper.hear() == 1
        assert not is_dead()
        processes, coordinator = wrapper.descendants(), connect()
        try:
            successor = in_thread(lambda: coordinator.elector("job").acquire() and is_dead())
            until_queued(coordinator, "job")
            supervisor = next(each for each in processes if "leaderlib.cli.supervisor" in each.cmdline())
            fault(supervisor.parent(), supervisor)
            return successor.result(60)
        finally:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    return check


FAULTS = {
    "wrapper frozen": lambda wrapper, _: wrapper.suspend(),
    "supervisor killed": lambda _, supervisor: supervisor.kill(),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_tree_is_dead_first_where_proc_shows_only_processes(run, tree_is_dead_at_takeover, fault):
    wrapper = run(with_proc("subset=pid"), "--", "sh", "-c", TREE.format(prefix="", first=":"))
    assert tree_is_dead_at_takeover(wrapper, fault)


def test_the_tree_is_dead_first_where_proc_hides_a_descendant(run, tree_is_dead_at_takeover):
    only_kill_and_switch = ["setpriv", "--bounding-set=-all,+kill,+setuid", "--inh-caps=-all"]
    script = TREE.format(prefix="setpriv --reuid=65534", first=":")
    wrapper = run([*with_proc("hidepid=2,gid=65533"), *only_kill_and_switch], "--", "sh", "-c", script)
    assert tree_is_dead_at_takeover(wrapper, FAULTS["wrapper frozen"])


def test_the_tree_is_dead_first_if_proc_is_covered_later(run, tree_is_dead_at_takeover):
    script = TREE.format(prefix="", first="mount -t tmpfs none /proc")
    wrapper = run(["unshare", "--mount"], "--", "sh", "-c", script)
    assert tree_is_dead_at_takeover(wrapper, FAULTS["wrapper frozen"])


def test_the_tree_is_dead_first_in_a_pid_namespace_with_its_own_proc(run, tree_is_dead_at_takeover):
    wrapper = run(with_proc("rw", "--pid", "--fork"), "--", "sh", "-c", TREE.format(prefix="", first=":"))
    assert tree_is_dead_at_takeover(wrapper, FAULTS["wrapper frozen"])


def test_the_tree_is_dead_first_if_the_supervisor_is_frozen_with_the_wrapper(run, tree_is_dead_at_takeover):
    wrapper = run([], "--", "sh", "-c", TREE.format(prefix="", first=":"))
    assert tree_is_dead_at_takeover(wrapper, lambda wrapper, supervisor: (supervisor.suspend(), wrapper.suspend()))


def test_the_tree_is_dead_first_if_the_supervisor_is_killed_with_the_wrapper(run, tree_is_dead_at_takeover):
    def kill_both(wrapper, supervisor):
        def sockets():
            return sum(path.is_socket() for path in Path(f"/proc/{supervisor.pid}/fd").iterdir())

        until(lambda: sockets() > 2 * len(supervisor.children(recursive=True)))  # it has seen them all
        wrapper.suspend()
        until(lambda: all(psutil.Process(each.id).status() == psutil.STATUS_STOPPED for each in wrapper.threads()))
        supervisor.kill()
        wrapper.kill()

    wrapper = run([], "--", "sh", "-c", TREE.format(prefix="", first=":"))
    assert tree_is_dead_at_takeover(wrapper, kill_both)


def test_a_command_with_many_children_that_come_and_go_is_left_alone(run):
    script = 'for i in $(seq 60); do sleep 0.$((i % 9)) & all="$all $!"; done; for p in $all; do wait $p || exit; done'
    assert run(["prlimit", "--nofile=64"], "--", "sh", "-c", script).wait() == 0


@pytest.mark.parametrize(
    ("host", "cure"),
    [
        (["unshare", "--pid", "--fork"], "--mount-proc"),
        (["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"], "--mount-proc"),
        (["setpriv", "--bounding-set=-kill", "--inh-caps=-all"], "CAP_KILL"),
    ],
    ids=["another namespace's proc", "no proc", "may switch users but not kill"],
)
def test_it_refuses_to_start_where_it_could_not_end_the_tree(run, host, cure):
    wrapper = run(host, "--", "echo", "ran")
    assert (wrapper.wait(), wrapper.lines.get(timeout=20)) == (78, None)
    assert cure in wrapper.errors


def test_only_a_wrapper_that_can_kill_any_user_lets_its_command_become_one(run, tmp_path):
    program = shutil.copy(shutil.which("id"), tmp_path)
    os.chown(program, 65534, -1)
    os.chmod(program, 0o4755)
    privileged, plain = (run(host, "--wait", "--", program, "-u") for host in ([], WITHOUT_CAPABILITIES))
    allowed = run(WITHOUT_CAPABILITIES, "--wait", "--allow-setuid", "--", program, "-u")
    assert (privileged.hear(), plain.hear(), allowed.hear()) == (65534, 0, 65534)


def hang_up(wrapper):
    wrapper.signal(signal.SIGHUP)

    def is_delivered():
        with open(f"/proc/{wrapper.pid}/status") as status:
            return int(next(line for line in status if line.startswith("ShdPnd")).split()[1], 16) == 0

    until(is_delivered)


def test_a_standby_that_gets_sighup_keeps_waiting(run, connect):
    coordinator = connect()
    with coordinator.lock("job"):
        standby = run([], "--wait", "--", "echo", "1")
        until_queued(coordinator, "job")
        hang_up(standby)
    assert (standby.hear(), standby.wait()) == (1, 0)


def test_a_schedule_goes_on_after_sighup_in_a_run_and_between_runs(run):
    script = """if True:
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        print(1, flush=True)
        signal.sigwait([signal.SIGHUP])
    """
    server = run([], "--every", "1s", "--", sys.executable, "-c", script)
    for _ in range(2):
        assert server.hear() == 1
        hang_up(server)
    idle = run([], "--namespace", f"idle-{server.pid}", "--every", "2s", "--", "echo", "1")
    assert idle.hear() == 1
    until(lambda: len(idle.descendants()) == 2)  # the guard and the supervisor
    hang_up(idle)
    assert idle.hear() == 1
