"""`fast_failover` either works or says that it does not, whatever surrounds the process."""

import contextlib
import json
import os
import shutil
import signal
import sys
import textwrap
import zipapp
from pathlib import Path

import psutil
import pytest

from tests.children import Child, is_dead
from tests.servers.base import ROOT
from tests.servers.redis import UNGUARDED
from tests.waiting import in_thread, until

pytestmark = pytest.mark.xdist_group("guard")

TTL = 300  # only a guard can free the name within a test
READY, WARNING = "is ready", "failover will take the TTL"

HOLDER = """
import json, logging, os, signal, sys, time
import leaderlib
logging.basicConfig(filename=os.environ["LOG"], level=logging.DEBUG)
options = json.loads(os.environ["OPTIONS"])
def lead():
    global lease
    lease = leaderlib.connect(**options, fast_failover=True).elector("job").acquire()
    logging.info("leading in %d", os.getpid())
"""


class Scene:
    """One holder with `fast_failover`, its log, and a rival."""

    def __init__(self, url, namespace, folder, children, rival):
        self.folder, self._children, self.rival = folder, children, rival
        options = {"url": url, "namespace": namespace, "ttl": TTL}
        self._variables = {"LOG": str(folder / "log"), "OPTIONS": json.dumps(options)}

    def start(self, command, **variables):
        self.child = self._children(Child(command, **self._variables | variables))
        self.pid = int(self.logged("leading in").split()[-1])

    def start_python(self, before="", after="", *, options=(), **variables):
        code = "\n".join([HOLDER, textwrap.dedent(before), "lead()", textwrap.dedent(after), "time.sleep(300)"])
        self.start([sys.executable, *options, "-c", code], **variables)

    @property
    def log(self):
        return (self.folder / "log").read_text() if (self.folder / "log").exists() else ""

    def logged(self, text):
        until(lambda: text in self.log or self.child.process.poll() is not None, 60)
        assert text in self.log, self.log + self.child.errors
        return next(line for line in self.log.splitlines() if text in line)

    def guard(self, besides=None):
        def running():
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(self.pid).children()
                return [each for each in children if each != besides and "leaderlib.guard" in each.cmdline()]

        return until(running, 60)[0]

    def kill(self):
        """Returns a future of the rival's lease."""
        os.kill(self.pid, signal.SIGKILL)
        return in_thread(self.rival.elector("job").acquire)

    def fails_over_quickly(self):
        return self.kill().result(30).valid


@pytest.fixture
def scene(namespace, tmp_path, children, connect_to):
    url = f"sqlite:///{tmp_path}/service.db"
    return Scene(url, namespace, tmp_path, children, connect_to(url))


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


NO_OTHER_PYTHON = "sys.exec_prefix = sys.base_exec_prefix = '/nowhere'\n"
SURROUNDINGS = {
    "empty executable": "sys.executable = ''",
    "no executable": "sys.executable = None",
    "deleted executable": "sys.executable = '/nowhere/python'",
    "closed streams": "os.closerange(0, 3)",
    "deleted folder": "os.mkdir(gone := os.environ['LOG'] + '.d'); os.chdir(gone); os.rmdir(gone)",
    "variables": "os.environ.update(PYTHONHOME='/nowhere', PYTHONINSPECT='1', PYTHONIOENCODING='no such', PATH='')",
    "ignored SIGCHLD": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "odd import path": "sys.path += [None, b'bytes', 'a:b', '\\udcff']",
}


@pytest.mark.parametrize("surroundings", SURROUNDINGS)
def test_the_guard_needs_nothing_of_its_surroundings(scene, surroundings):
    # As a daemon does, it then points its standard streams elsewhere.
    after = "[os.dup2(os.open(os.devnull, os.O_RDWR), n) for n in range(3)]" * (surroundings == "closed streams")
    scene.start_python(SURROUNDINGS[surroundings], after)
    assert scene.fails_over_quickly()
    assert WARNING not in scene.log


def test_a_host_that_is_not_python_is_never_started(scene):
    host = script(scene.folder / "host", f"touch {scene.folder}/started")
    scene.start_python(f"sys.executable = {host!r}")
    assert scene.fails_over_quickly()
    assert not (scene.folder / "started").exists()


@pytest.mark.parametrize("text", ["exit 1", f'{sys.executable} "$@"; true'], ids=["broken", "no exec"])
def test_an_interpreter_that_does_not_serve_is_passed_over(scene, text):
    scene.start_python(f"sys.executable = {script(scene.folder / 'python', text)!r}")
    scene.logged(READY)
    assert scene.fails_over_quickly()
    assert WARNING not in scene.log


def test_the_hosts_start_up_code_does_not_run_in_the_guard(scene):
    (scene.folder / "sitecustomize.py").write_text(f"open({str(scene.folder / 'starts')!r}, 'a').write('.')")
    scene.start_python(PYTHONPATH=str(scene.folder))
    assert scene.fails_over_quickly()
    assert (scene.folder / "starts").read_text() == "."


def test_a_zipapp_has_a_guard_and_its_redis_scripts(namespace, tmp_path, children, connect_to, redis_url):
    source, caches = tmp_path / "source", shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "leaderlib", source / "leaderlib", ignore=caches)
    shutil.copytree(ROOT / "backends", source / "leaderlib/backends", ignore=caches)
    libraries = f"import sys; sys.path += {[each for each in sys.path if each.endswith('site-packages')]!r}"
    (source / "__main__.py").write_text(f"{libraries}\n{HOLDER}\nlead()\ntime.sleep(300)")
    zipapp.create_archive(source, tmp_path / "app.pyz")
    url = f"{redis_url}?{UNGUARDED}"
    scene = Scene(url, namespace, tmp_path, children, connect_to(url))
    scene.start([sys.executable, "-I", "-S", tmp_path / "app.pyz"])
    assert scene.fails_over_quickly()


def test_a_uwsgi_worker_has_a_guard_that_keeps_none_of_its_sockets(scene):
    (scene.folder / "app.py").write_text(f"{HOLDER}\nimport uwsgi\nuwsgi.post_fork_hook = lead\napplication = print")
    options = f"--need-app --http-socket socket --virtualenv {sys.prefix} --chdir {scene.folder} --module app"
    scene.start([Path(sys.executable).with_name("uwsgi"), *options.split()])
    scene.logged(READY)
    assert scene.guard().net_connections("all") == []
    assert scene.fails_over_quickly()


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "no Python interpreter"), ("echo no library >&2", "no library"), ("exec sleep 300", "has not answered")],
    ids=["missing", "broken", "silent"],
)
def test_a_guard_that_does_not_confirm_is_a_warning_with_its_cause(scene, text, cause):
    python = text and script(scene.folder / "python", text)
    impatient = "import leaderlib.guard.client as client; client.CONFIRM_SECONDS = 0" * (cause == "has not answered")
    scene.start_python(f"{NO_OTHER_PYTHON}sys.executable = {python!r}\n{impatient}")
    assert cause in scene.logged(WARNING)


def test_a_guard_that_lacks_the_client_library_is_a_warning(namespace, tmp_path, children, redis_url):
    scene = Scene(f"{redis_url}?{UNGUARDED}", namespace, tmp_path, children, None)
    scene.start_python("""
        with leaderlib.connect(**options) as first, first.lock("load everything"):
            sys.path[:] = [each for each in sys.path if "site-packages" not in each]
    """)
    assert "No module named" in scene.logged(WARNING)


def test_a_guard_that_dies_is_replaced_and_still_waits_for_forked_children(scene):
    scene.start_python(
        "signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
        """
        if not os.fork():
            logging.info("forked %d", os.getpid())
            os.read(0, 1)
            os._exit(0)
        """,
    )
    scene.logged("forked")
    scene.logged(READY)
    scene.guard().kill()
    scene.logged("another was started")
    until(lambda: scene.log.count(READY) == 2, 60)
    successor = scene.kill()
    with pytest.raises(TimeoutError):
        successor.result(1)
    scene.child.tell()
    assert successor.result(30).valid


def test_a_guard_that_keeps_dying_is_given_up_with_a_warning(scene):
    scene.start_python()
    guard = None
    for count in range(1, 5):
        until(lambda: scene.log.count(READY) == count, 60)  # noqa: B023
        guard = scene.guard(besides=guard)
        guard.kill()
    assert "keeps being killed" in scene.logged(WARNING)


def test_a_frozen_guard_holds_up_no_lock_and_catches_up(scene):
    scene.start_python(
        after="""
        input()
        options["url"] += " " * 30_000  # a few such requests fill a pipe
        leases = [leaderlib.connect(**options, fast_failover=True).elector(f"{n}").acquire() for n in range(6)]
        logging.info("took them all")
        input()
        while leaderlib.guard.current().awaits_reply():
            time.sleep(0.01)
        logging.info("caught up")
        """
    )
    guard = scene.guard()
    guard.suspend()
    scene.child.tell()
    scene.logged("took them all")
    guard.resume()
    scene.child.tell()
    scene.logged("caught up")
    assert scene.fails_over_quickly()
    until(lambda: is_dead(guard), 60)
    assert [scene.rival.elector(f"{n}").leader() for n in range(6)] == [None] * 6
