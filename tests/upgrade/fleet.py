"""The tests' side of member.py."""

import functools
import json
from pathlib import Path

from tests.children import Child
from tests.waiting import in_thread, until

LONG_TTL = 30
"""For tests that wait for no lease to run out, so that a busy machine costs them none."""


class Remote(Child):
    """A Member in a process of one installation. Its methods are called as if they were this object's."""

    def __init__(self, installation):
        super().__init__(installation.command(Path(__file__).with_name("member.py")))
        self.installation = installation

    def __getattr__(self, method):
        return functools.partial(self._call, method)

    def check_version(self):
        version, path = self._result()
        assert version == self.installation.version, f"{self.installation.python} imports {path}"

    def take(self, name):
        """The token of a lock that it has waited for, and keeps."""
        self.hold(name)
        return self.until_holding(name)

    def until_holding(self, name):
        return until(lambda: self.token(name), 90)

    def _call(self, method, *arguments, **options):
        self.tell(json.dumps([method, arguments, options], default=str))
        return self._result()

    def _result(self):
        reply = self.hear()
        assert "error" not in reply, f"on {self.installation.version}: {reply['error']}"
        return reply["result"]


def side_by_side(*calls):
    return [future.result() for future in [in_thread(call) for call in calls]]
