"""Directing a worker."""

import contextlib
import json
import subprocess

from tests.children import Child
from tests.servers.base import ROOT

OURS = ROOT / ".venv-ours/bin"


class Remote(Child):
    def __init__(self, contender, url):
        python = OURS / "python" if contender.startswith("leaderlib") else ROOT / ".venv-peers/bin/python"
        super().__init__([python, "-m", "benchmarks.worker", contender, url])

    def __exit__(self, *error):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self.process.stdin.close()
            self.wait(5)
        super().__exit__(*error)

    def send(self, method, *arguments, **options):
        self.tell(json.dumps([method, arguments, options]))

    def call(self, method, *arguments, **options):
        self.send(method, *arguments, **options)
        return self.hear(1200)
