"""Runs a function in network, process and mount namespaces of its own.

The machine's network is never touched, and the kernel removes every server, interface and file however it ends.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.servers.base import ROOT, program


def isolated(function, *arguments, **options):
    """The result of the call. It needs root, and all of it must be picklable."""
    command = [program("setpriv"), "--pdeathsig=KILL"]
    command += [program("unshare"), "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    command += [sys.executable, "-m", __name__]
    call = pickle.dumps((function, arguments, options))
    # Clients start hundreds of times, so they keep their bytecode whatever the environment says.
    cached = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(ROOT / "build/bytecode")}
    done = subprocess.run(command, input=call, capture_output=True, cwd=ROOT, env=cached)
    if done.returncode:
        raise RuntimeError(f"the run broke off:\n{done.stderr.decode(errors='replace')[-5000:]}")
    return pickle.loads(done.stdout)


def _main():
    subprocess.run([program("mount"), "-t", "tmpfs", "-o", "mode=755", "faults", "/run"], check=True)
    tempfile.tempdir = "/run/tmp"
    Path(tempfile.tempdir).mkdir()
    function, arguments, options = pickle.load(sys.stdin.buffer)
    pickle.dump(function(*arguments, **options), sys.stdout.buffer)


if __name__ == "__main__":
    _main()
