import contextlib

import pytest

from tests.conformance.test_contract import Client
from tests.servers.certificates import Certificates


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def client_of(namespace):
    """Makes backends with one session each in this test's namespace, and disconnects them afterwards."""
    with contextlib.ExitStack() as stack:

        def make(url):
            made = Client(url, namespace)
            stack.callback(made.backend.disconnect)
            return made

        yield make
