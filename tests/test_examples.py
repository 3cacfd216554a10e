import json
import sys
import urllib.request

import pytest

from tests.children import Child
from tests.servers.base import ROOT, free_port
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("docs")

EXAMPLES = ROOT / "examples"


@pytest.fixture
def python(tmp_path, monkeypatch, children):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: children(Child([sys.executable, *arguments], LEADERLIB_URL="sqlite:///locks.db"))


def leader_at(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/leader") as reply:
        return json.load(reply)["leader"]


def test_the_stock_is_never_oversold(python):
    assert python(EXAMPLES / "stock.py").line() == "sold 10 of 10"


def test_the_web_service_has_one_leader_among_its_workers(python):
    port = free_port()
    service = python("-m", "uvicorn", "fastapi_leader:app", f"--app-dir={EXAMPLES}", "--workers=2", f"--port={port}")
    leader = service.line().split()[0]
    until(lambda: service.errors.count("startup complete") == 2, 60)
    assert leader_at(port) == leader
    service.process.terminate()
    service.wait()
    assert "Traceback" not in service.errors


FAILS_ONCE = """
import fastapi_leader
from fastapi_leader import app, dispatch

async def fail(lease):
    fastapi_leader.dispatch = dispatch
    raise OSError("the database is away")

fastapi_leader.dispatch = fail
"""


def test_the_web_service_campaigns_again_after_its_work_has_raised(python, tmp_path):
    (tmp_path / "service.py").write_text(f"import sys; sys.path.append({str(EXAMPLES)!r})" + FAILS_ONCE)
    port = free_port()
    service = python("-m", "uvicorn", "service:app", f"--port={port}")
    until(lambda: "the database is away" in service.errors and "Uvicorn running" in service.errors, 60)
    leader = service.line(timeout=30).split()[0]
    assert leader_at(port) == leader
    service.process.terminate()
    service.wait()
    assert "shutdown complete" in service.errors


def test_the_replicated_log_survives_one_failure_and_stops_at_two(python, connect_to):
    log = connect_to("sqlite:///locks.db", namespace="leaderlib").partitions("log", count=1, replicas=3)
    members = {name: python(EXAMPLES / "replicated_log.py", name) for name in "abc"}
    until(lambda: len(log.assignment()[0].in_sync) == 3, 60)

    def kill_leader():
        leader = members.pop(log.assignment()[0].leader)
        entries = [leader.line()]
        leader.kill()
        until(lambda: log.assignment()[0].leader in members)
        return [int(line.split()[-1]) for line in [*entries, *iter(leader.lines.get, None)]]

    first, second = kill_leader(), kill_leader()
    assert second[0] > first[-1]
    (last,) = members.values()
    with pytest.raises(AssertionError, match="said no more"):
        last.line(timeout=1)
