"""A test that takes `release` runs once for each earlier release."""

from functools import partial

import pytest

from tests.upgrade.fleet import LONG_TTL, Remote, side_by_side
from tests.upgrade.releases import CHECKOUT, RELEASES


@pytest.fixture(params=RELEASES, ids=str)
def release(request):
    return request.param


@pytest.fixture
def installations(release, tmp_path_factory, worker_id):
    folder = tmp_path_factory.getbasetemp()
    shared = folder if worker_id == "master" else folder.parent
    return {"old": release.install(shared / f"leaderlib-{release}"), "new": CHECKOUT}


@pytest.fixture
def start(installations, children):
    """Starts a process for each name, such as `old` or `new-standby`, which starts with its side."""
    started = []

    def start(*names):
        members = [children(Remote(installations[name.split("-")[0]])) for name in names]
        for member, name in zip(members, names, strict=True):
            member.check_version()
            member.name = name
        started.extend(members)
        return members

    yield start
    for member in started:
        assert "Traceback" not in member.errors, member.errors


@pytest.fixture
def fleet(start, service, namespace):
    """Likewise, connected to the service with the name as their identity."""

    def fleet(*names, url=service.url, ttl=LONG_TTL):
        members, options = start(*names), {"ttl": ttl, "namespace": namespace}
        side_by_side(*(partial(each.connect, url, options | {"identity": each.name}) for each in members))
        return members

    return fleet
