"""Forks that skip Python's hooks, as those of uWSGI and other hosts written in C."""

import http.client
import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.children import Child, is_dead
from tests.servers.base import free_port
from tests.waiting import in_thread, until, until_queued

pytestmark = pytest.mark.processes

LONG_TTL = 20

APPLICATION = """
import json, os, pathlib, time
import leaderlib
from leaderlib.clock import now

coordinator = leaderlib.connect(**json.loads(os.environ["OPTIONS"]))
with coordinator.lock("at import"):
    pass

def application(environ, start_response):
    pathlib.Path(f"arrived-{os.getpid()}").touch()
    while len(list(pathlib.Path().glob("arrived-*"))) < 2:
        time.sleep(0.01)
    with coordinator.lock("order") as lease:
        entered = now()
        time.sleep(0.3)
        visit = [entered, now(), lease.token, lease.valid]
    start_response("200 OK", [])
    return [json.dumps(visit).encode()]
"""


@pytest.mark.slow
def test_two_uwsgi_workers_take_turns_after_a_lock_at_import(service, namespace, children, tmp_path):
    (tmp_path / "app.py").write_text(APPLICATION)
    port = free_port()
    command = [Path(sys.executable).with_name("uwsgi"), "--master", "--processes", 2, "--need-app", "--no-orphans"]
    command += ["--http-socket", f"127.0.0.1:{port}", "--virtualenv", sys.prefix, "--chdir", tmp_path, "--module=app"]
    options = {"url": service.url, "ttl": LONG_TTL, "namespace": namespace}
    server = children(Child(command, OPTIONS=json.dumps(options)))
    until(lambda: "spawned uWSGI worker 2" in server.errors or server.process.poll() is not None, 90)

    def request():
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        try:
            connection.request("GET", "/")
            return json.load(connection.getresponse())
        except (OSError, ValueError) as error:
            raise AssertionError(server.errors) from error
        finally:
            connection.close()

    requests = [in_thread(request), in_thread(request)]
    (_, left, first, valid), (entered, _, second, also_valid) = sorted(each.result(90) for each in requests)
    assert left < entered
    assert first < second
    assert valid
    assert also_valid


@pytest.mark.parametrize("use", ["say(lease.valid, coordinator.elector('job').try_acquire())", "say(False, None)"],
                         ids=["used", "unused"])  # fmt: skip
def test_a_child_forked_from_c_neither_has_nor_releases_its_parents_lease(spawn, connect, use):
    parent = spawn(f"""
        import ctypes
        lease = coordinator.elector("job").acquire()
        time.sleep(0.1)  # for new threads to settle: nothing mends the GIL after such a fork
        if not (child := ctypes.PyDLL(None).fork()):
            {use}
            sys.exit()
        say(os.waitpid(child, 0)[1], lease.token)
        input()
        with coordinator.lock("another"):
            say(lease.valid)
    """, ttl=LONG_TTL)  # fmt: skip
    assert parent.hear() == [False, None]
    status, token = parent.hear()
    assert status == 0, parent.errors
    assert connect().elector("job").leader().token == token
    parent.tell()
    assert parent.hear() is True


def test_a_child_forked_from_c_has_a_guard_of_its_own(spawn, connect):
    parent = spawn("""
        import ctypes
        lease = coordinator.elector("parent").acquire()
        time.sleep(0.1)  # for new threads to settle: nothing mends the GIL after such a fork
        if not ctypes.PyDLL(None).fork():
            say(os.getpid(), coordinator.elector("job").acquire().token)
        input()
    """, ttl=LONG_TTL, fast_failover=True)  # fmt: skip
    child, token = parent.hear()
    guards = [process for process in psutil.Process(child).children() if "leaderlib.guard" in process.cmdline()]
    coordinator = connect()
    waiting = in_thread(coordinator.elector("job").acquire)
    until_queued(coordinator, "job")
    os.kill(child, signal.SIGKILL)
    assert waiting.result(LONG_TTL / 2).token > token
    assert coordinator.elector("parent").leader()
    until(lambda: all(map(is_dead, guards)))


@pytest.mark.on("memory")
def test_a_child_cannot_reach_its_parents_memory_service_by_connecting_again(spawn, service):
    parent = spawn(f"""
        import ctypes
        coordinator.elector("other").acquire()
        time.sleep(0.1)  # for new threads to settle: nothing mends the GIL after such a fork
        if not ctypes.PyDLL(None).fork():
            try:
                say(leaderlib.connect({service.url!r}).elector("job").acquire().token)
            except leaderlib.Unavailable:
                say("unavailable")
        input()
    """)
    assert parent.hear() == "unavailable"
