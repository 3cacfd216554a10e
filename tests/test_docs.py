"""The examples in the README and the docs do what they say."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import leaderlib
from tests.children import Child
from tests.servers.base import ROOT
from tests.waiting import until

pytestmark = [pytest.mark.xdist_group("docs"), pytest.mark.usefixtures("as_a_user")]

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(kind, pages=PAGES):
    pattern = re.compile(rf"^```{re.escape(kind)}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return {f"{page.stem}-{n}": code for page in pages for n, code in enumerate(pattern.findall(page.read_text()))}


def recipe(kind):
    (code,) = blocks(kind, [ROOT / "docs/scheduling.md", ROOT / "docs/hosts.md"]).values()
    return code


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


@pytest.mark.parametrize("name", blocks("python"))
def test_a_python_example_runs(name):
    result = subprocess.run([sys.executable, "-c", blocks("python")[name]], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


def test_the_readmes_example_leads_until_it_is_stopped(children):
    (code,) = blocks('python title="app.py"').values()
    program = children(Child([sys.executable, "-u", "-c", code]))
    assert [program.line().split(",")[0] for _ in range(2)] == ["charging", "dispatching"]
    program.signal(signal.SIGTERM)
    assert (program.wait(), program.errors) == (-signal.SIGTERM, "")


def test_the_shell_example_runs():
    (script,) = blocks("sh", [ROOT / "docs/command-line.md"]).values()
    assert re.match(r"my token is \d+\n\{", subprocess.check_output(["sh", "-ec", script], text=True))


def test_the_crontab_line_runs_once_on_three_servers():
    command = recipe("crontab").split(maxsplit=5)[5]
    servers = [subprocess.Popen(["sh", "-c", command]) for _ in range(3)]
    assert [server.wait() for server in servers] == [0, 0, 0]
    assert len(lines("slots")) == len(set(lines("slots"))) > 0


def test_the_systemd_unit_serves_its_schedule_and_stops_on_sigterm(children):
    command = shlex.split(re.search("ExecStart=(.*)", recipe("ini"))[1])
    servers = [children(Child(command)) for _ in range(2)]
    slots = until(lambda: len(lines("slots")) >= 3 and lines("slots"), 60)
    assert len(slots) == len(set(slots))
    for server in servers:
        server.signal(signal.SIGTERM)
        assert server.wait() == -signal.SIGTERM


def test_two_celery_beats_run_each_slot_once(children, redis_url):
    Path("tasks.py").write_text(recipe('python title="tasks.py"'))
    for name in "ab":
        command = f"celery -A tasks worker --beat --schedule {name} --concurrency 1 --hostname {name} --without-mingle"
        children(Child(command.split(), CELERY_BROKER_URL=redis_url))
    slots = until(lambda: len(lines("reports.log")) >= 3 and lines("reports.log"), 90)
    assert len(slots) == len(set(slots))


NIGHTLY = """
import os, time
from celery import Celery
import leaderlib

app = Celery("nightly")

@app.task(ignore_result=True, acks_late=True, reject_on_worker_lost=True)
@leaderlib.connect(ttl=3).scheduled("settlement", every="100000h")
def settle():
    with open("attempts", "a") as log:
        print(leaderlib.current_run().attempt, os.getpid(), file=log)
    time.sleep(300 * (leaderlib.current_run().attempt == 1))
"""


def test_celery_redelivers_a_killed_workers_task_and_the_slot_runs(children, redis_url):
    Path("nightly.py").write_text(NIGHTLY)
    broker = {"CELERY_BROKER_URL": redis_url}
    command = "celery -A nightly worker --concurrency 2 --queues nightly --without-mingle --without-gossip"
    children(Child(command.split(), **broker))
    command = "celery -A nightly call nightly.settle --queue nightly"
    assert children(Child(command.split(), **broker)).wait() == 0
    os.kill(int(until(lambda: lines("attempts"), 90)[0].split()[1]), signal.SIGKILL)
    with leaderlib.connect() as coordinator:
        job = coordinator.scheduled("settlement", every="100000h")(dict)
        until(lambda: job.last_run().outcome == "done", 60)
    assert [line.split()[0] for line in lines("attempts")] == ["1", "2"]


def test_one_gunicorn_worker_leads_and_another_takes_over(children):
    Path("gunicorn.conf.py").write_text(recipe('python title="gunicorn.conf.py"'))
    command = "gunicorn --workers 3 --preload --bind unix:socket wsgiref.simple_server:demo_app"
    server = children(Child(command.split()))
    first = server.hear()
    assert server.lines.empty()
    os.kill(first, signal.SIGKILL)
    assert server.hear() != first


def test_a_pool_runs_a_singleton(children):
    Path("pool.py").write_text(recipe('python title="pool.py"'))
    assert children(Child([sys.executable, "pool.py"])).line() == "synced 1, synced 2"


def uwsgi():
    options = f"--master --processes 3 --need-app --no-orphans --http-socket ./socket --virtualenv {sys.prefix}"
    url = os.environ["LEADERLIB_URL"] + "?ttl=3"
    return Child(["uwsgi", *options.split(), "--wsgi-file", "wsgi.py", "--logto", "log"], LEADERLIB_URL=url)


def test_one_uwsgi_worker_leads_and_another_takes_over(children):
    def leaders():
        return [int(line) for line in lines("log") if line.isdigit()]

    Path("wsgi.py").write_text(recipe('python title="wsgi.py"'))
    children(uwsgi())
    (first,) = until(leaders, 60)
    os.kill(first, signal.SIGKILL)
    assert until(lambda: leaders()[1:], 60) != [first]


def test_a_campaign_that_would_hang_uwsgis_workers_is_refused(children):
    Path("wsgi.py").write_text("import leaderlib\nleaderlib.connect().elector('x').start()\napplication = print")
    assert children(uwsgi()).wait(30)
    assert "post_fork_hook" in Path("log").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
