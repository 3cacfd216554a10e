"""`leaderlib run`: the command behaves as it would without the wrapper, and never outlives the lease."""

import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from leaderlib.clock import now
from tests.children import LEADERLIB, Child, is_dead
from tests.servers import service_class
from tests.waiting import in_thread, until, until_queued

pytestmark = pytest.mark.on("sqlite")

STUBBORN = """
    setsid sh -c 'trap "" TERM; echo $$; while :; do sleep 1; done' &
    trap 'echo \\"terminated\\"' TERM; echo $$; while :; do sleep 0.05; done
"""


def stubborn(cli):
    """A wrapper whose command and its escaped child both survive SIGTERM, and those two."""
    wrapper = cli("run", "job", "--", "sh", "-c", STUBBORN)
    return wrapper, [psutil.Process(wrapper.hear()) for _ in range(2)]


def test_it_passes_on_input_output_arguments_token_and_status(cli, connect):
    script = 'echo $LEADERLIB_FENCING_TOKEN; read line; echo "$line $1 $2"; echo oops >&2; exit 3'
    wrapper = cli("run", "job", "--", "sh", "-c", script, "sh", "--", "--url")
    assert wrapper.hear() == connect().elector("job").leader().token
    wrapper.tell("hello")
    assert (wrapper.line(), wrapper.wait(), wrapper.errors) == ("hello -- --url", 3, "oops\n")
    assert connect().elector("job").leader() is None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_reaches_the_command_and_its_death_is_the_wrappers(cli, connect, number):
    wrapper = cli("run", "job", "--", "sh", "-c", "echo 1; exec sleep 300")
    wrapper.hear()
    processes = wrapper.descendants()
    wrapper.signal(number)
    assert (wrapper.wait(), wrapper.errors) == (-number, "")
    assert all(map(is_dead, processes))
    assert connect().elector("job").leader() is None


def test_the_command_has_the_terminal_and_gets_ctrl_c_once(service):
    script = """if True:
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print("got", open("/dev/tty").readline())
        signal.sigwait([signal.SIGINT])
        print("again:", signal.sigtimedwait([signal.SIGINT], 0.5))
    """
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *LEADERLIB, "run", "tty", "--url", service.url, "--", sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as wrapper, open(ours, "r+b", 0) as tty:
        os.close(theirs)
        tty.write(b"typed\n")
        next(line for line in tty if b"got typed" in line)
        tty.write(b"\x03")
        assert b"again: None" in next(line for line in tty if b"again" in line)
        assert wrapper.wait(30) == 0


def test_the_exit_status_says_why_the_command_did_not_run(cli, connect):
    with connect(identity="peer", ttl=60).lock("job"):
        runs = {
            cli("run", "job", "--", "true"): (75, "held by 'peer'"),
            cli("run", "job", "--timeout", "0.1s", "--", "true"): (75, "waited 0.1 s"),
            cli("run", "job", "--", "true", url="etcd://127.0.0.1:1"): (69, "cannot reach etcd"),
            cli("run", "job", "--", "true", url="nonsense"): (78, "scheme://host"),
            cli("run", "job", "--", "true", url="memory://"): (78, "inside one process"),
            cli("run", "job", "--cron", "nightly", "--", "true"): (78, "bad cron"),
            cli("run", "job", "--once", "--", "true"): (78, "add --cron or --every"),
            cli("run", "job", "--", "no-such-program"): (127, "not found"),
            cli("run", "job", "true"): (2, "after --"),
        }
        for wrapper, (status, cause) in runs.items():
            assert wrapper.wait() == status
            assert cause in wrapper.errors
            assert "Traceback" not in wrapper.errors


def test_a_standby_takes_over_or_ends_cleanly_on_a_signal(cli, connect):
    coordinator = connect()
    with coordinator.lock("job"):
        quitter, standby = (cli("run", "job", "--wait", "--", "echo", "1") for _ in range(2))
        until_queued(coordinator, "job", 2)
        quitter.signal(signal.SIGTERM)
        assert quitter.wait() == -signal.SIGTERM
    assert (standby.hear(), standby.wait()) == (1, 0)


@pytest.mark.parametrize("fault", ["evicted", "frozen", "group frozen", "group killed", "supervisor killed"])
def test_the_whole_tree_is_dead_before_a_successor_starts(cli, connect, fault):
    wrapper, tree = stubborn(cli)
    coordinator = connect()
    successor = in_thread(lambda: coordinator.elector("job").acquire() and [is_dead(process) for process in tree])
    until_queued(coordinator, "job")
    (supervisor,) = (
        child for child in psutil.Process(wrapper.pid).children() if "leaderlib.cli.supervisor" in child.cmdline()
    )
    {
        "evicted": lambda: cli("evict", "job"),
        "frozen": lambda: wrapper.signal(signal.SIGSTOP),
        "group frozen": lambda: os.killpg(wrapper.pid, signal.SIGSTOP),
        "group killed": lambda: os.killpg(wrapper.pid, signal.SIGKILL),
        "supervisor killed": supervisor.kill,
    }[fault]()
    assert successor.result(30) == [True, True]
    if fault in {"evicted", "frozen"}:
        assert wrapper.hear() == "terminated"
    if fault != "group killed":
        wrapper.signal(signal.SIGCONT)
        assert wrapper.wait() == 76
        assert "was lost" in wrapper.errors


def test_what_the_command_leaves_behind_is_ended(cli):
    wrapper = cli("run", "job", "--", "sh", "-c", "setsid sleep 300 & echo $!; read _; exit 0")
    leftover = psutil.Process(wrapper.hear())
    wrapper.tell()
    assert (wrapper.wait(), is_dead(leftover)) == (0, True)


def test_once_runs_a_slot_on_one_server_only(cli):
    def once():
        wrapper = cli("run", "job", "--every", "100000h", "--once", "--", "sh", "-c", "echo $LEADERLIB_ATTEMPT")
        return wrapper.wait(), list(iter(wrapper.lines.get, None))

    assert [once(), once()] == [(0, ["1"]), (0, [])]
    assert cli("reset", "job").wait() == 0
    assert once() == (0, ["1"])


ONCE = "run", "job", "--every", "100000h", "--once"
ATTEMPT = "echo $LEADERLIB_ATTEMPT"


def test_once_waits_for_the_runner_and_finishes_the_slot_if_it_is_killed(cli, connect):
    runner = cli(*ONCE, "--", "sh", "-c", f"{ATTEMPT}; exec sleep 300")
    runner.hear()
    waiting, impatient = cli(*ONCE, "--", "sh", "-c", ATTEMPT), cli(*ONCE, "--timeout", "0", "--", "true")
    assert impatient.wait() == 75
    until_queued(connect(), "job")
    runner.kill()
    assert (waiting.hear(), waiting.wait()) == (2, 0)


def test_once_exits_with_70_when_the_slot_is_out_of_attempts(cli):
    assert cli(*ONCE, "--attempts", "1", "--", "false").wait() == 1
    later = cli(*ONCE, "--attempts", "1", "--", "true")
    assert later.wait() == 70
    assert "used up its attempts" in later.errors


def test_a_call_that_waited_leaves_the_retry_delay(cli, connect):
    runner = cli(*ONCE, "--", "sh", "-c", f"{ATTEMPT}; read _; exit 1")
    runner.hear()
    waiting = cli(*ONCE, "--retry-delay", "0.5s", "--", "sh", "-c", ATTEMPT)
    until_queued(connect(), "job")
    failed_at = time.monotonic()
    runner.tell()
    assert waiting.hear() == 2
    assert 0.5 <= time.monotonic() - failed_at < 10


def test_a_restart_uses_no_attempt(cli):
    for send in os.kill, os.killpg, os.kill:
        runner = cli(*ONCE, "--attempts", "1", "--", "sh", "-c", f"{ATTEMPT}; exec sleep 300")
        assert runner.hear() == 1
        send(runner.pid, signal.SIGTERM)
        assert runner.wait() == -signal.SIGTERM


def test_a_history_that_cannot_be_read_is_shown_and_can_be_reset(cli, connect):
    coordinator = connect()
    with coordinator.lock("job") as lease:
        coordinator._engine().service._backend.store(lease._managed.claim, '{"v":1,"slot":7}', now() + 10)
    status = cli("status")
    assert (status.wait(), cli(*ONCE, "--", "true").wait()) == (0, 78)
    assert "unreadable" in "".join(iter(status.lines.get, None))
    assert "leaderlib reset" in status.errors
    assert (cli("reset", "job").wait(), cli(*ONCE, "--", "true").wait()) == (0, 0)


def test_a_standby_that_starts_while_the_service_is_down_keeps_waiting(cli):
    modes = [["--wait"], ["--wait", "--timeout", "5m"], ["--wait", "--every", "100000h", "--once"], ["--every", "1"]]
    with service_class("etcd")() as etcd:
        (daemon,) = etcd.daemons
        daemon.kill()
        standbys = [cli("run", f"job{n}", *mode, "--", "echo", "1", url=etcd.url) for n, mode in enumerate(modes)]
        for standby in standbys:
            until(lambda standby=standby: "trying again" in standby.errors, 60)
        assert cli("run", "job", "--", "true", url=etcd.url).wait() == 69  # so the usual patience has run out
        assert [standby.process.poll() for standby in standbys] == [None] * len(modes)
        daemon.start()
        assert [standby.hear() for standby in standbys] == [1] * len(modes)


def test_a_served_schedule_retries_a_failed_slot_and_goes_on(cli):
    script = 'echo "$LEADERLIB_SLOT $LEADERLIB_ATTEMPT"; [ $LEADERLIB_ATTEMPT = 2 ]'
    wrapper = cli("run", "job", "--every", "1s", "--", "sh", "-c", script)
    (first, one), (again, two), (later, _) = (wrapper.line().split() for _ in range(3))
    assert (again, one, two) == (first, "1", "2")
    assert later > first
    wrapper.signal(signal.SIGTERM)
    assert wrapper.wait() == -signal.SIGTERM
    assert "Traceback" not in wrapper.errors


def test_a_password_does_not_stay_in_the_process_list(children, service):
    url = "etcd://user:hunter2@127.0.0.1:1"
    wrapper = children(Child([*LEADERLIB, "run", "job", "--every", "1", "--url", url, "--", "true"]))
    until(lambda: "trying again" in wrapper.errors)
    processes = [psutil.Process(wrapper.pid), *wrapper.descendants()]
    assert "hunter2" not in wrapper.errors + str([process.cmdline() for process in processes])
