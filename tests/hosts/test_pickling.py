"""A decorated function, and whatever it returns or raises, goes wherever the plain one's could."""

import asyncio
import copy
import functools
import inspect
import io
import json
import marshal
import pickle
import sys
import types
from datetime import UTC, datetime
from pathlib import Path

import pytest
from celery import Celery

import leaderlib
from leaderlib import SKIPPED
from tests.children import Child

pytestmark = pytest.mark.xdist_group("pickling")

PROGRAM = """
import asyncio, functools, inspect, multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import leaderlib

coordinator = leaderlib.connect()

def held():
    return leaderlib.current_lease().name

async def aheld():
    return held()

@leaderlib.singleton
def bare():
    return held()

@coordinator.singleton("coroutine")
async def coroutine():
    return held()

@coordinator.scheduled("job", every="100000h")
def job():
    return held()

def rebound():
    return held()

rebound = coordinator.singleton("rebound")(rebound)

by_lambda = coordinator.singleton(lambda: "by lambda")(held)

class Shop:
    def __init__(self):
        self.own = coordinator.singleton("own")(self.plain)

    def plain(self):
        return held()

    __call__ = plain
    assigned = coordinator.singleton("assigned")(plain)

    @coordinator.singleton("method")
    def method(self):
        return held()

    @classmethod
    @coordinator.scheduled("class method", every="100000h")
    def of_class(cls):
        return held()

def call(function):
    return asyncio.run(function()) if inspect.iscoroutinefunction(function) else function()

if __name__ == "__main__":
    renamed_job = coordinator.scheduled("renamed job", every="100000h")(held)
    cases = {
        "app.bare": bare,
        "coroutine": coroutine,
        "job": job,
        "rebound": rebound,
        "by lambda": by_lambda,
        "method": Shop().method,
        "class method": Shop.of_class,
        "assigned": Shop().assigned,
        "own": Shop().own,
        "app.held": leaderlib.singleton(held),
        "renamed coroutine": coordinator.singleton("renamed coroutine")(aheld),
        "partial": coordinator.singleton("partial")(functools.partial(held)),
        "object": coordinator.singleton("object")(Shop()),
        "renamed job": renamed_job,
    }
    context = multiprocessing.get_context(sys.argv[1])
    with ProcessPoolExecutor(1, context) as pool:
        for name, function in cases.items():
            assert pool.submit(call, function).result() == name, name
    with context.Pool(1) as pool:
        for each in job, renamed_job:
            assert pool.apply(each) is leaderlib.SKIPPED
            assert pool.apply(each.last_run) == pool.apply(call, [each.alast_run]) == each.last_run()
        with coordinator.lock("own"):
            assert pool.apply(Shop().own) is leaderlib.SKIPPED
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_runs_every_kind_of_decorated_function_under_its_lease(tmp_path, children, method):
    (tmp_path / "app.py").write_text(PROGRAM)
    program = children(Child([sys.executable, tmp_path / "app.py", method], LEADERLIB_URL=f"sqlite:///{tmp_path}/db"))
    assert program.wait() == 0, program.errors


def empty_function(code, cells):
    closure = tuple(types.CellType() for _ in range(cells))
    return types.FunctionType(marshal.loads(code), {"__builtins__": __builtins__}, closure=closure)


def fill_function(function, state):
    names, contents, attributes = state
    function.__globals__.update(names)
    for cell, value in zip(function.__closure__ or (), contents, strict=True):
        cell.cell_contents = value
    function.__dict__.update(attributes)


class ByValue(pickle.Pickler):
    """Sends a function that cannot be imported as its code, globals and closure, as Dask, Ray and joblib do."""

    def reducer_override(self, thing):
        if isinstance(thing, types.ModuleType):
            return __import__, (thing.__name__, {}, {}, ["__name__"])
        if not isinstance(thing, types.FunctionType) or "<locals>" not in thing.__qualname__:
            return NotImplemented
        names = {name: thing.__globals__[name] for name in thing.__code__.co_names if name in thing.__globals__}
        contents = [cell.cell_contents for cell in thing.__closure__ or ()]
        state = names, contents, thing.__dict__
        return empty_function, (marshal.dumps(thing.__code__), len(contents)), state, None, None, fill_function


def test_a_function_that_is_pickled_by_value_keeps_its_service_and_its_name(tmp_path, connect_to, children):
    coordinator = connect_to(f"sqlite:///{tmp_path}/db")

    @coordinator.singleton("sync/{account}")
    def sync(account):
        return leaderlib.current_lease().name

    @coordinator.scheduled("report", cron="0 0 1 1 *", timezone="Asia/Seoul")
    def report():
        return leaderlib.current_lease().name

    ByValue(sent := io.BytesIO()).dump((sync, report))
    code = f"import pickle; sync, report = pickle.loads({sent.getvalue()!r}); print(sync(1), sync(2), report())"
    with coordinator.lock("sync/1"):
        assert children(Child([sys.executable, "-c", code])).line() == "SKIPPED sync/2 report"
    assert report.last_run().outcome == "done"


def plain(order: int) -> int:
    """Doubles."""
    return 2 * order


def test_a_copy_in_the_same_process_shares_the_coordinator(fake):
    coordinator, events = fake.connect(), []
    coordinator.on_event(events.append)
    assert copy.copy(coordinator) is copy.deepcopy(coordinator) is coordinator
    assert copy.deepcopy(coordinator.singleton("x")(plain))(1) == 2
    assert events[0].kind == "acquired"


def test_a_function_that_is_decorated_by_a_call_still_looks_like_itself(fake):
    guarded = fake.connect().singleton("order/{order}")(plain)
    assert (guarded.__name__, guarded.__doc__, guarded.__wrapped__) == ("plain", "Doubles.", plain)
    assert inspect.signature(guarded) == inspect.signature(plain)
    assert Celery(set_as_current=False).task(guarded).apply([2]).get() == 4
    assert asyncio.iscoroutinefunction(leaderlib.singleton("x")(functools.partial(asyncio.sleep, 0)))


def test_a_coordinator_on_a_backend_object_says_why_it_cannot_be_pickled():
    from leaderlib.backends.memory import MemoryBackend

    with leaderlib.connect(MemoryBackend()) as coordinator, pytest.raises(TypeError, match="URL"):
        pickle.dumps(coordinator.singleton("x")(plain))


def test_skipped_survives_every_encoding():
    assert json.dumps({"result": SKIPPED}) == '{"result": "SKIPPED"}'
    assert (bool(SKIPPED), f"{SKIPPED} {SKIPPED!r}") == (False, "SKIPPED SKIPPED")
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert pickle.loads(pickle.dumps(SKIPPED, protocol)) is copy.deepcopy(SKIPPED) is SKIPPED


def test_errors_and_values_survive_a_pickle():
    holder = leaderlib.Holder("a", 1, "")
    run = leaderlib.Run(datetime.now(UTC), 1, "a", 1, "done")
    for value in holder, run, leaderlib.Event("lost", "x", 1, 0.5):
        assert pickle.loads(pickle.dumps(value)) == value
    kinds = leaderlib.LeaderlibError.__subclasses__()
    for error in leaderlib.Busy("text", holder), leaderlib.Deadlock("text", "ab"), *(kind("text") for kind in kinds):
        received = pickle.loads(pickle.dumps(error))
        assert (type(received), str(received), vars(received)) == (type(error), "text", vars(error))


TASKS = """
import os
from celery import Celery
import leaderlib

app = Celery("results", broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])

@app.task
@leaderlib.singleton("held")
def skips():
    pass

@app.task
@leaderlib.singleton("held", wait=True, timeout=0.1)
def waits():
    pass

if __name__ == "__main__":
    with leaderlib.connect().lock("held"):
        print(app.send_task("results.skips").get(80))
        print(type(app.send_task("results.waits").get(80, propagate=False)).__name__)
"""


@pytest.mark.usefixtures("as_a_user")
def test_celerys_json_result_backend_takes_a_skip_and_an_error(children):
    Path("results.py").write_text(TASKS)
    command = "celery -A results worker --pool solo --without-mingle --without-gossip"
    children(Child(command.split()))
    client = children(Child([sys.executable, "results.py"]))
    assert [client.line(), client.line()] == ["SKIPPED", "Busy"]
