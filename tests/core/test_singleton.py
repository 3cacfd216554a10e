import asyncio
import dataclasses
import functools
import inspect
import subprocess
import sys
import uuid
import weakref
from unittest import mock

import pytest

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
    assert singleton(name=name_for)(named)(2) == "def/2"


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
    # In this process, mypy would change the recursion limit and the garbage collector for every later test.
    options = ["--strict", "--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}", "-c", TYPED]
    result = subprocess.run([sys.executable, "-m", "mypy", *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


class Printer:
    def __repr__(self):
        return f"Printer({id(self):#x})"


@dataclasses.dataclass
class Order:
    parts: object


UNSHARED = {
    "function": (until_queued, "address"),
    "method": (Printer().__eq__, "address"),
    "generator": ((each for each in ""), "address"),
    "partial": (functools.partial(until_queued), "address"),
    "weak reference": (weakref.ref(Order), "address"),
    "own repr": ([Printer()], "address"),
    "mock": (mock.Mock(), "address"),
    "set": ({"a", "b"}, "set"),
    "nested set": (Order({"tags": frozenset("ab")}), "set"),
}


@pytest.mark.parametrize("name", ["run/{thing}", lambda thing, note: f"run/{thing}"], ids=["template", "function"])
@pytest.mark.parametrize(("thing", "cause"), UNSHARED.values(), ids=UNSHARED)
def test_a_name_that_would_differ_between_processes_is_refused(fake, name, thing, cause):
    with pytest.raises(ValueError, match=cause):
        leaderlib.singleton(name)(lambda thing, note: None)(thing, "<another object at 0x10>")


@pytest.mark.parametrize("name", ["run/{thing}", lambda thing: f"run/{thing}"], ids=["template", "function"])
@pytest.mark.parametrize(
    "thing", ["<Foo object at 0x7f00aa>", "{'a', 'b'}", "0xdeadbeef", 10**14, uuid.UUID(int=7), {"a": 1, "b": 2}]
)
def test_data_that_only_looks_like_an_address_or_a_set_is_a_name(fake, name, thing):
    assert leaderlib.singleton(name)(lambda thing: leaderlib.current_lease().name)(thing) == f"run/{thing}"


def test_a_sorted_set_is_a_name_and_an_address_that_was_filled_in_early_is_not(fake):
    assert leaderlib.singleton(lambda ids: f"{{run}}/{sorted(ids)}")(len)({1, 2}) == 2
    with pytest.raises(ValueError, match="address"):
        leaderlib.singleton(f"run/{object()}")(len)


def test_a_function_that_computes_the_name_must_be_passed_as_name(fake):
    def key(account):
        return f"sync/{account}"

    def same_parameters(account): ...

    refused = functools.partial(pytest.raises, TypeError, match=r"write singleton\(name=key\)")
    with refused():

        @leaderlib.singleton(key)
        def sync(account_id): ...

    kept = leaderlib.singleton(key)
    with refused():

        @kept
        async def later(account_id): ...

    with refused():
        leaderlib.singleton(key)(same_parameters)
    with refused():
        leaderlib.singleton(key, wait=True)


def test_a_call_whose_argument_is_a_function_is_a_real_call(fake):
    def apply(callback):
        return callback(1)

    guarded = leaderlib.singleton(apply)

    @leaderlib.singleton
    def decorated(callback):
        return callback(1)

    @decorated
    def result(callback):
        return 2

    assert (result, guarded(lambda callback: 2), decorated(lambda callback: 2)) == (2, 2, 2)
