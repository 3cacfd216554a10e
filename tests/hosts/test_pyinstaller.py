"""One program, built by PyInstaller with no option for leaderlib."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.servers.base import ROOT
from tests.servers.redis import UNGUARDED

pytestmark = [pytest.mark.xdist_group("pyinstaller"), pytest.mark.timeout(600)]

PROGRAM = """
import os, sys, time
import leaderlib, leaderlib.cli

with open("starts", "a+") as starts:
    starts.write(".")
    if starts.tell() > 1:
        sys.exit("started again")
if sys.argv[1] != "exec":
    sys.exit(leaderlib.cli.main())
exec(sys.argv[2])
"""
LEFT_OUT = ["kubernetes", "markdown_it", "pygments", "setuptools"]  # only to save time


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    project = folder / "project"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests"))
    (folder / "app.py").write_text(PROGRAM)
    install = ["pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target=installed", project]
    build = ["PyInstaller", "--log-level=WARN", *(f"--exclude-module={name}" for name in LEFT_OUT), "app.py"]
    variables = os.environ | {"PYTHONPATH": str(folder / "installed"), "PYINSTALLER_CONFIG_DIR": str(folder / "cache")}
    for step in install, build:
        result = subprocess.run([sys.executable, "-m", *step], cwd=folder, env=variables, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
    for name in "project", "installed":
        shutil.rmtree(folder / name)
    return folder / "dist/app/app"


@pytest.fixture
def frozen(program, tmp_path):
    def run(*arguments):
        return subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=90)

    return run


def test_every_backend_is_found(frozen):
    hosts = ["etcd", "zookeeper", "consul", "redis", "redis+cluster", "postgresql"]
    urls = [f"{scheme}://127.0.0.1" for scheme in hosts]
    urls += ["redis+sentinel://127.0.0.1/main", "redlock://127.0.0.1:1,127.0.0.1:2,127.0.0.1:3"]
    urls += ["kubernetes://", "sqlite:///service.db", "memory://"]
    result = frozen("exec", f"for url in {urls}: leaderlib.connect(url)")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_job_runs_on_redis_in_a_time_zone_that_the_machine_lacks(frozen, redis_url):
    code = f"""
import zoneinfo
zoneinfo.reset_tzpath([])
@leaderlib.connect("{redis_url}?{UNGUARDED}", ttl="10s").scheduled("report", cron="0 0 1 1 *", timezone="Asia/Seoul")
def report():
    print(leaderlib.current_run().slot.utcoffset())
report()
"""
    result = frozen("exec", code)
    assert (result.returncode, result.stdout) == (0, "9:00:00\n"), result.stderr


def test_a_client_library_that_was_left_out_is_named_with_the_cure(frozen):
    result = frozen("exec", "sys.modules['kazoo'] = None; leaderlib.connect('zookeeper://127.0.0.1')")
    assert "pip install 'leaderlib[zookeeper]', and then build this program again" in result.stderr


def test_fast_failover_warns_and_never_starts_the_program_again(frozen, tmp_path):
    code = "with leaderlib.connect('sqlite:///service.db', fast_failover=True).lock('x'): time.sleep(1)"
    result = frozen("exec", code)
    assert result.returncode == 0, result.stderr
    assert "failover will take the TTL" in result.stderr
    assert "frozen" in result.stderr
    assert (tmp_path / "starts").read_text() == "."


def test_the_command_line_inspects(frozen):
    result = frozen("status", "--url=sqlite:///service.db", "--json")
    assert result.returncode == 0, result.stderr
    json.loads(result.stdout)


@pytest.mark.parametrize("command", [["run", "--url=sqlite:///service.db", "x", "--", "touch", "ran"], ["demo"]])
def test_a_command_that_needs_an_interpreter_refuses(frozen, tmp_path, command):
    result = frozen(*command)
    assert result.returncode == 78, result.stderr
    assert "frozen" in result.stderr
    assert not (tmp_path / "ran").exists()
    assert (tmp_path / "starts").read_text() == "."
