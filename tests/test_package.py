"""The package works outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.servers.base import ROOT, program

pytestmark = pytest.mark.xdist_group("package")


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo(source, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    modules = {path.relative_to(project) for path in project.glob("backends/**/*.*")}
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        author = "-c user.name=test -c user.email=test@example.invalid"
        for step in "init", "add .", f"{author} commit --no-gpg-sign --no-verify --message=all":
            run("git", *step.split(), cwd=project)
        requirement = f"git+file://{project}"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", "env/bin/python"]
    run(*pip, "install", "--constraint", ROOT / "requirements-dev.lock", requirement, cwd=tmp_path)
    shutil.rmtree(project)
    assert "OK: never two leaders" in run("env/bin/leaderlib", "demo", cwd=tmp_path)
    (installed,) = tmp_path.glob("env/lib/*/site-packages/leaderlib")
    assert [name for name in (*modules, "py.typed") if not (installed / name).exists()] == []


def test_the_compose_file_pins_each_image_and_stays_on_loopback():
    services = json.loads(run(program("docker-compose", "compose"), "config", "--format=json", cwd=ROOT))["services"]
    assert services.keys() == {"etcd", "zookeeper", "consul", "redis", "redis-2", "redis-3", "postgresql"}
    for service in services.values():
        assert service["image"][-1].isdigit()
        assert service["healthcheck"]["retries"]
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
