"""A test that takes `service` runs once for each service, or once for each `--url`."""

import contextlib
import uuid

import pytest
from hypothesis import settings

import leaderlib
from tests.servers import SERVICES, service_class
from tests.servers.base import Service

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--service", action="append", choices=SERVICES, help="start only this service; may be repeated")
    parser.addoption("--url", action="append", help="use a running service instead; may be repeated")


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
    if urls := metafunc.config.getoption("url"):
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
