"""The `leaderlib` command. Each subcommand is a module with a `main`, imported only when it is used."""

from __future__ import annotations

import importlib
import io
import logging
import os
import signal
import sys

from leaderlib.cli.arguments import parse
from leaderlib.cli.exits import (
    BAD_CONFIGURATION,
    HELD,
    JOB_FAILED,
    LEASE_LOST,
    SYSTEM_ERROR,
    UNAVAILABLE,
    complain,
    die_of,
)
from leaderlib.errors import Busy, ConfigError, JobFailed, LeaseLost, Unavailable

_STATUSES: dict[type[Exception], int] = {
    Busy: HELD,
    Unavailable: UNAVAILABLE,
    JobFailed: JOB_FAILED,
    LeaseLost: LEASE_LOST,
    ConfigError: BAD_CONFIGURATION,
    ValueError: BAD_CONFIGURATION,
}
_HIDDEN_URL = "_LEADERLIB_URL_ARGUMENT"


def main() -> int:
    options = parse(sys.argv[1:])
    if hidden := os.environ.pop(_HIDDEN_URL, None):
        options.url = hidden
    elif options.url and ("@" in options.url or any(word in options.url.lower() for word in ("token", "password"))):
        _restart_without(options.url)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="leaderlib: %(message)s", handlers=[_own_messages()])
    try:
        status: int = importlib.import_module(f"{__name__}.{options.subcommand}").main(options)
        print(end="", flush=True)
    except tuple(_STATUSES) as error:
        complain(str(error))
        return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    except KeyboardInterrupt:
        return die_of(signal.SIGINT)
    except BrokenPipeError:
        return die_of(signal.SIGPIPE)
    except OSError as error:
        complain(str(error))
        return SYSTEM_ERROR
    return status


def _own_messages() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.addFilter(logging.Filter("leaderlib"))
    return handler


def _restart_without(url: str) -> None:
    """Move a URL with a secret from the arguments, which every user of the machine can read, to the environment."""
    arguments = [{url: "hidden", f"--url={url}": "--url=hidden"}.get(word, word) for word in sys.orig_argv]
    end = sys.orig_argv.index("--") if "--" in sys.orig_argv else len(arguments)
    os.execve(
        sys.executable, [sys.executable, *arguments[1:end], *sys.orig_argv[end:]], os.environ | {_HIDDEN_URL: url}
    )
