"""Stacked with another library's decorator, a function is guarded or the order is refused."""

import abc
import asyncio
import contextlib
import functools
import sys
import uuid
from unittest import mock

import celery
import click
import dramatiq
import fastapi
import huey
import pytest
import tenacity
from apscheduler.schedulers.background import BackgroundScheduler
from django.dispatch import Signal, receiver
from dramatiq.brokers.stub import StubBroker

import leaderlib
from tests.children import Child
from tests.waiting import until


@pytest.fixture(params=["singleton", "bare singleton", "scheduled"])
def guard(request, fake):
    coordinator = fake.connect()
    return {
        "singleton": coordinator.singleton("job"),
        "bare singleton": coordinator.singleton,
        "scheduled": coordinator.scheduled("job", every="100000h"),
    }[request.param]


def is_guarded():
    return leaderlib.current_lease() is not None


def app():
    return celery.Celery(set_as_current=False)


BELONG_ABOVE = {
    "celery": lambda: app().task,
    "celery, shared": lambda: celery.shared_task(name=uuid.uuid4().hex),
    "celery, wrapped": lambda: lambda function: tenacity.retry(app().task(function)),
    "dramatiq": lambda: dramatiq.actor(broker=StubBroker()),
    "huey": lambda: huey.MemoryHuey().task(),
    "huey, periodic": lambda: huey.MemoryHuey().periodic_task(huey.crontab()),
    "click": click.command,
    "click, group": click.group,
    "fastapi": lambda: fastapi.FastAPI().post("/"),
    "apscheduler": lambda: BackgroundScheduler(timezone="UTC").scheduled_job("interval", hours=1),
    "django signal": lambda: receiver(Signal()),
    "singledispatch.register": lambda: functools.singledispatch(repr).register(int),
    "scheduled": lambda: leaderlib.connect("memory://").scheduled("inner", every=1),
    "staticmethod": lambda: staticmethod,
    "classmethod": lambda: classmethod,
    "property": lambda: property,
    "cached_property": lambda: functools.cached_property,
    "partialmethod": lambda: functools.partialmethod,
    "singledispatchmethod": lambda: functools.singledispatchmethod,
}


@pytest.mark.parametrize("make", BELONG_ABOVE.values(), ids=BELONG_ABOVE)
def test_above_a_decorator_that_would_go_around_it_the_error_gives_the_order(guard, make):
    other = make()
    with pytest.raises(TypeError, match=r"put .* above leaderlib's"):

        @guard
        @other
        def job(**_): ...


def test_a_class_and_whatever_runs_after_the_call_are_refused(guard):
    class Stream:
        def __call__(self):
            yield

    manager = contextlib.contextmanager(Stream.__call__)
    with pytest.raises(TypeError, match="one of its methods"):
        guard(Stream)
    for lazy in Stream(), manager, functools.partial(manager):
        with pytest.raises(TypeError, match="generator"):
            guard(lazy)


@pytest.mark.parametrize(
    "other", [functools.lru_cache, functools.singledispatch, tenacity.retry, abc.abstractmethod, click.option("--x")]
)
def test_above_a_decorator_that_only_wraps_or_marks_it_guards(guard, other):
    @guard
    @other
    def job(_):
        return is_guarded()

    assert job(1) is True


def test_it_guards_callables_that_are_not_functions(fake):
    class Mailer:
        def __call__(self):
            return is_guarded()

        send = delay = __call__

    async def fetch(_):
        return is_guarded()

    guard = leaderlib.singleton("job")
    for each in Mailer(), Mailer().send, functools.partial(is_guarded), mock.Mock(side_effect=is_guarded):
        assert guard(each)() is True
    assert asyncio.run(guard(functools.partial(fetch, 1))()) is True


def test_below_pythons_method_decorators_it_guards(fake):
    guarded = leaderlib.singleton("job")(lambda *_: is_guarded())

    class Account:
        static, of_class = staticmethod(guarded), classmethod(guarded)
        plain, cached = property(guarded), functools.cached_property(guarded)

    assert [Account().static(), Account.of_class(), Account().plain, Account().cached] == [True] * 4


@pytest.mark.parametrize("host", ["dramatiq", "huey", "click"])
def test_below_a_task_or_a_command_it_guards_what_the_host_runs(guard, host):
    seen = []

    @guard
    def job():
        seen.append(is_guarded())

    if host == "dramatiq":
        worker = dramatiq.Worker(broker := StubBroker(), worker_threads=1, worker_timeout=50)
        dramatiq.actor(job, broker=broker).send()
        worker.start()
        try:
            until(lambda: seen)
        finally:
            worker.stop()
    elif host == "huey":
        queue = huey.MemoryHuey()
        queue.task()(job)()
        queue.execute(queue.dequeue())
    else:
        click.command(job).main([], standalone_mode=False)
    assert seen == [True]


TASKS = """
import os
import celery, leaderlib

app = celery.Celery("tasks", broker="memory://")

{}
{}
def job():
    os.write(1, f"guarded: {{leaderlib.current_lease() is not None}}\\n".encode())

celery.signals.worker_ready.connect(lambda **_: app.send_task("tasks.job"), weak=False)
"""


def test_a_celery_worker_runs_a_task_under_its_lease_or_does_not_start(tmp_path, children):
    def worker(folder, *decorators):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "tasks.py").write_text(TASKS.format(*decorators))
        options = ["--app=tasks", "--quiet", "worker", "--pool=solo", "--without-mingle", "--without-gossip"]
        command = [sys.executable, "-m", "celery", f"--workdir={tmp_path / folder}", *options]
        return children(Child(command, LEADERLIB_URL="memory://"))

    right = worker("right", "@app.task", "@leaderlib.singleton('job')")
    wrong = worker("wrong", "@leaderlib.singleton('job')", "@app.task")
    assert right.line() == "guarded: True"
    assert wrong.lines.get(timeout=90) is None
    assert "TypeError: a Celery task would run its function with no lease" in wrong.errors
