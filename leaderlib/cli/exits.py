"""How the command ends. The statuses are those of sysexits.h."""

import os
import signal
import sys

from leaderlib import Coordinator

UNAVAILABLE = 69
JOB_FAILED = 70
SYSTEM_ERROR = 71
HELD = 75
LEASE_LOST = 76
BAD_CONFIGURATION = 78

coordinators: list[Coordinator] = []
"""Those that the command has made. A death by a signal runs no exit handler to close them."""


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on written out as an escape."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def complain(message: str) -> None:
    print(f"leaderlib: {printable(message)}", file=sys.stderr)


def die_of(number: int) -> int:
    """End by a signal, so that a shell sees what it would have seen without us. Process 1 gets a status instead."""
    import resource

    for coordinator in coordinators:
        coordinator.close()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file of ours would replace the command's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    return 128 + number
