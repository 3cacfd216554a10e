"""A test that takes `service` runs once for each service, or once for each `--url`."""

import contextlib
import gc
import os
import resource
import signal
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

import leaderlib
from leaderlib.core.waiting import tickets
from leaderlib.testing import FakeService
from tests.children import LEADERLIB, Child
from tests.servers import SERVICES, service_class
from tests.servers.base import Service

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--service", action="append", choices=SERVICES, help="start only this service; may be repeated")
    parser.addoption("--url", action="append", help="use a running service instead; may be repeated")
    parser.addoption("--quick", action="store_true", help="only the core, SQLite and a tenth of the simulator")


def pytest_configure(config):
    """Undo what the caller's shell would otherwise decide."""
    settings = ["LEADERLIB_", "COLUMNS", "FORCE_COLOR"]
    if not config.getoption("url"):  # a running service may need its login
        settings += ["PG", "CONSUL_", "ETCD", "KUBE"]
    for name in [name for name in os.environ if name.startswith(tuple(settings))]:
        del os.environ[name]
    # Under `&` or nohup these are ignored. A child would inherit that, but it does not inherit a handler.
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # Each port that was ever reserved keeps a descriptor, so the usual 1,024 are enough only in some orders.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.parent == Path(__file__).parent:
        return collection_path.name not in {"conformance", "core", "simulator"} or None
    return None


def pytest_collection_modifyitems(config, items):
    def is_quick(item):
        service = item.callspec.params.get("service") if hasattr(item, "callspec") else None
        return service in {None, "sqlite"} and not item.get_closest_marker("slow")

    if config.getoption("quick"):
        items[:] = filter(is_quick, items)


def pytest_collection_finish():
    gc.freeze()  # a full collection stops every thread, the renewing ones too, for as long as it has objects to visit


class Running(Service):
    """A service that somebody else started."""

    def __init__(self, url):
        super().__init__()
        self.url = url

    def start(self):
        with leaderlib.connect(self.url, ttl=self.ttl) as coordinator, coordinator.lock(uuid.uuid4().hex):
            self.ttl = coordinator.granted_ttl

    @property
    def failover(self):
        return 3 * self.ttl + 1 if self.url.startswith("consul") else super().failover


def pytest_generate_tests(metafunc):
    if "service" not in metafunc.fixturenames:
        return
    if only := metafunc.definition.get_closest_marker("on"):
        chosen = {name: name for name in only.args}
    elif urls := metafunc.config.getoption("url"):
        chosen = {url.partition(":")[0]: url for url in urls}
    else:
        markers = {marker.name for marker in metafunc.definition.iter_markers()}
        names = metafunc.config.getoption("service") or SERVICES
        chosen = {name: name for name in names if not markers & service_class(name).lacks}
    cases = [pytest.param(value, id=name, marks=pytest.mark.xdist_group(name)) for name, value in chosen.items()]
    metafunc.parametrize("service", cases, indirect=True, scope="session")


@pytest.fixture(scope="session")
def service(request):
    with service_class(request.param)() if request.param in SERVICES else Running(request.param) as running:
        yield running


@pytest.fixture
def namespace():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def connect_to(namespace):
    """Makes coordinators in this test's namespace, and closes them afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(leaderlib.connect(url, **{"namespace": namespace} | options))


@pytest.fixture
def connect(service, connect_to):
    """Like `connect_to`, on the service under test and at its short TTL."""
    return lambda url=None, **options: connect_to(url or service.url, **{"ttl": service.ttl} | options)


@pytest.fixture
def children():
    """Ends the processes that are entered into it."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def spawn(service, namespace, children):
    """Starts Python code that has a `coordinator` like those of `connect`."""
    defaults = {"url": service.url, "ttl": service.ttl, "namespace": namespace}
    return lambda code, **options: children(Child.python(code, **defaults | options))


@pytest.fixture
def cli(service, namespace, children):
    """Starts the `leaderlib` command, likewise."""

    def start(command, *arguments, url=service.url, ttl=service.ttl):
        return children(
            Child([*LEADERLIB, command, "--ttl", ttl, "--namespace", namespace, *arguments], LEADERLIB_URL=url)
        )

    return start


@pytest.fixture
def patient_queue(monkeypatch):
    """For tests of the order of waiters: one that a busy machine holds up is not passed over as frozen."""
    monkeypatch.setattr(tickets, "GRACE", 10)


@pytest.fixture
def fake():
    with FakeService() as service:
        yield service


@pytest.fixture(scope="module")
def redis_url():
    with service_class("redis")() as redis:
        yield redis.address


@pytest.fixture
def as_a_user(tmp_path, monkeypatch, redis_url):
    """The folder and the variables that the examples in the docs expect."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEADERLIB_URL", f"sqlite:///{tmp_path}/service.db")
    monkeypatch.setenv("REDIS_URL", redis_url)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("settle.sh").write_text('#!/bin/sh\necho "$LEADERLIB_SLOT" >> slots\n')
    Path("settle.sh").chmod(0o755)
