"""The examples that an earlier release documents run on this one."""

import os
import re
import shlex
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.children import Child
from tests.servers.base import free_port
from tests.upgrade.releases import RELEASES
from tests.waiting import until

pytestmark = [pytest.mark.xdist_group("upgrade-examples"), pytest.mark.usefixtures("as_a_user")]

SCHEDULING = "docs/scheduling.md"


@pytest.fixture
def example(release):
    """Copies a program from the release's `examples` folder."""

    def copy(name):
        Path(name).write_text(release.read(f"examples/{name}"))
        return name

    return copy


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def runs_each_slot_once(log):
    slots = until(lambda: len(lines(log)) >= 2 and lines(log), 90)
    return len(slots) == len(set(slots))


@pytest.mark.parametrize(
    "code",
    [pytest.param(code, id=f"{each}-{name}") for each in RELEASES for name, code in each.blocks("python").items()],
)
def test_a_python_example_runs(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


def test_the_readmes_example_leads_until_it_is_stopped(release, children):
    program = children(Child([sys.executable, "-u", "-c", release.block('python title="app.py"', "README.md")]))
    assert [program.line().split(",")[0] for _ in range(2)] == ["charging", "dispatching"]
    program.signal(signal.SIGTERM)
    assert (program.wait(), program.errors) == (-signal.SIGTERM, "")


def test_the_shell_example_runs(release):
    script = release.block("sh", "docs/command-line.md")
    assert re.match(r"my token is \d+\n\{", subprocess.check_output(["sh", "-ec", script], text=True))


def test_the_crontab_line_runs_once_on_two_servers(release, children):
    command = release.block("crontab", SCHEDULING).split(maxsplit=5)[5]
    servers = [children(Child(["sh", "-c", command])) for _ in range(2)]
    assert {server.wait() for server in servers} <= {0, 75}
    assert len(lines("slots")) == len(set(lines("slots"))) > 0


def test_the_systemd_unit_serves_its_schedule(release, children):
    server = children(Child(shlex.split(re.search("ExecStart=(.*)", release.block("ini", SCHEDULING))[1])))
    assert runs_each_slot_once("slots")
    server.signal(signal.SIGTERM)
    assert server.wait() == -signal.SIGTERM


def test_celery_beat_runs_the_task(release, children, redis_url):
    Path("tasks.py").write_text(release.block('python title="tasks.py"', SCHEDULING))
    command = "celery -A tasks worker --beat --concurrency 1 --without-mingle"
    worker = children(Child(command.split(), CELERY_BROKER_URL=redis_url))
    assert runs_each_slot_once("reports.log")
    assert "Traceback" not in worker.errors


def test_one_gunicorn_worker_leads_and_another_takes_over(release, children):
    Path("gunicorn.conf.py").write_text(release.block('python title="gunicorn.conf.py"', SCHEDULING))
    command = "gunicorn --workers 2 --preload --bind unix:socket wsgiref.simple_server:demo_app"
    server = children(Child(command.split()))
    os.kill(first := server.hear(), signal.SIGKILL)
    assert server.hear() != first


def test_the_stock_is_never_oversold(example, children):
    assert children(Child([sys.executable, example("stock.py")])).line() == "sold 10 of 10"


def test_the_web_service_leads_and_says_so(example, children):
    example("fastapi_leader.py")
    port = free_port()
    server = children(Child(["uvicorn", "fastapi_leader:app", f"--port={port}"]))
    leader = server.line().split()[0]
    until(lambda: "Uvicorn running" in server.errors, 60)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/leader") as reply:
        assert leader in reply.read().decode()
    server.signal(signal.SIGTERM)
    server.wait()
    assert "Traceback" not in server.errors


def test_the_replicated_log_takes_writes(example, children):
    program = example("replicated_log.py")
    members = [children(Child([sys.executable, program, name])) for name in "ab"]
    assert until(lambda: [member.line() for member in members if not member.lines.empty()], 60)
    assert [member.errors for member in members] == ["", ""]
