import asyncio
import inspect
import subprocess
import sys

import pytest
from mypy import api as mypy

import leaderlib
from tests.waiting import in_thread, until_queued


def test_a_call_is_skipped_only_while_another_has_its_name(fake):
    @leaderlib.singleton("sync/{account}/{region}")
    def sync(account, region="eu"):
        """Synchronise."""
        return leaderlib.current_lease().name

    with fake.held("sync/1/eu"):
        assert (sync(1), sync(account=2)) == (leaderlib.SKIPPED, "sync/2/eu")
    assert (sync.__doc__, str(inspect.signature(sync))) == ("Synchronise.", "(account, region='eu')")
    with fake.outage(), pytest.raises(leaderlib.Unavailable):
        sync(1)


def test_it_suits_methods_coroutines_and_callable_names(fake):
    singleton = fake.connect().singleton

    def name_for(number):
        return f"def/{number}"

    class Account:
        id = 7

        @singleton("account/{self.id}")
        def method(self):
            return leaderlib.current_lease().name

    @singleton
    async def bare():
        return leaderlib.current_lease().name

    def named(number):
        return leaderlib.current_lease().name

    assert Account().method() == "account/7"
    assert asyncio.run(bare()) == f"{__name__}.{bare.__qualname__}"
    assert singleton(lambda number: f"lambda/{number}")(named)(1) == "lambda/1"
    assert singleton(name_for)(named)(2) == singleton(name=name_for)(named)(2) == "def/2"


def test_with_wait_it_takes_its_turn(fake):
    coordinator = fake.connect()
    with fake.held("job"):
        with pytest.raises(leaderlib.Busy):
            coordinator.singleton("job", wait=True, timeout=0.01)(dict)()
        until_queued(coordinator, "job", 0)
        waiting = in_thread(coordinator.singleton("job", wait=True)(dict))
        until_queued(coordinator, "job")
    assert waiting.result() == {}


def test_a_busy_from_inside_the_function_is_not_a_skip(fake):
    coordinator = fake.connect()
    with fake.held("inner"), pytest.raises(leaderlib.Busy):
        coordinator.singleton("outer")(coordinator.lock("inner", timeout=0).__enter__)()


def test_a_hidden_coroutine_is_refused_rather_than_run_without_its_lease(fake):
    with pytest.raises(TypeError, match="after its lease"):
        fake.connect().singleton("job")(lambda: asyncio.sleep(0))()


def test_the_default_name_is_the_same_whether_the_file_is_run_or_imported(tmp_path):
    (package := tmp_path / "app").mkdir()
    (package / "__init__.py").touch()
    (package / "jobs.py").write_text(
        "import leaderlib\n@leaderlib.singleton\ndef sync(): print(leaderlib.current_lease().name)\nsync()"
    )
    for way in ["app/jobs.py"], ["-m", "app.jobs"], ["-c", "import app.jobs"]:
        output = subprocess.check_output([sys.executable, *way], cwd=tmp_path, env={"LEADERLIB_URL": "memory://"})
        assert output == b"app.jobs.sync\n"


TYPED = """
from typing import assert_type
import leaderlib
from leaderlib import Lease, Skipped

coordinator = leaderlib.connect()

@coordinator.singleton("sync/{account}")
def sync(account: int) -> str: return ""
@leaderlib.singleton
async def bare(account: int) -> str: return ""
@coordinator.scheduled("job", every=1)
def job(account: int) -> str: return ""
@coordinator.scheduled("job", every=1)
async def ajob() -> str: return ""
class Account:
    @coordinator.singleton
    def method(self, amount: int) -> str: return ""

async def main() -> None:
    assert_type(sync(1), str | Skipped)
    assert_type(await bare(1), str | Skipped)
    assert_type(job(1), str | Skipped)
    assert_type(await ajob(), str | Skipped)
    assert_type(Account().method(1), str | Skipped)
    if (result := sync(1)) is not leaderlib.SKIPPED:
        assert_type(result, str)
    sync("1")  # type: ignore[arg-type]
    await bare("1")  # type: ignore[arg-type]
    job("1")  # type: ignore[arg-type]
    async with coordinator.lock("a") as lease:
        assert_type(lease, Lease)
"""


def test_a_decorated_function_keeps_its_types_and_shows_that_it_may_be_skipped(tmp_path):
    report, _, status = mypy.run(
        ["--strict", "--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}", "-c", TYPED]
    )
    assert status == 0, report
