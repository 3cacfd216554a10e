"""`leaderlib run`."""

from __future__ import annotations

import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path

from leaderlib import ConfigError, Coordinator, LeaseLost, current_run
from leaderlib.cli.arguments import connect
from leaderlib.cli.exits import LEASE_LOST, complain, die_of
from leaderlib.cli.wrapper import Wrapper
from leaderlib.durations import seconds
from leaderlib.operations import Stopped, SupervisedLease, Supervision, WorkFailed


class CommandFailed(WorkFailed):
    def __init__(self, status: int) -> None:
        super().__init__(f"its command ended with status {status}" if status > 0 else f"it died of signal {-status}")
        self.status = status


def main(options: Namespace) -> int:
    timeout = None if options.wait or options.once else 0.0
    if options.timeout is not None:
        timeout = seconds(options.timeout, "timeout")
    coordinator = connect(options, fast_failover=True)
    supervision = _supervision(coordinator, options)
    program = options.command[0]
    if not shutil.which(program):
        exists = "/" in program and Path(program).exists()
        complain(f"cannot run {program!r}: {'it is not executable' if exists else 'command not found'}")
        return 126 if exists else 127

    wrapper = Wrapper(options.command, supervision.stop, allow_setuid=options.allow_setuid)
    work = partial(_execute, wrapper, program)
    try:
        if _is_scheduled(options) and not options.once:
            supervision.serve(work)
            status = -wrapper.stopped_by
        else:
            supervision.run(work, timeout=timeout, through_outages=options.wait)
            status = 0
    except Stopped:
        status = -wrapper.stopped_by
    except CommandFailed as failure:
        status = failure.status
    except LeaseLost:  # the log has said why
        status = LEASE_LOST
    finally:
        coordinator.close()
        wrapper.close()
    return status if status >= 0 else die_of(-status)


def _execute(wrapper: Wrapper, program: str, lease: SupervisedLease) -> None:
    variables = {}
    if run := current_run():
        variables = {"LEADERLIB_SLOT": run.slot.isoformat(), "LEADERLIB_ATTEMPT": str(run.attempt)}
    ended = wrapper.execute(lease, variables)
    lease.check()
    if ended.complaint:
        complain(f"cannot run {program!r}: {ended.complaint}")
    if ended.status:
        if run:  # a signal to the whole process group can end the command before the wrapper has seen its own
            lease.wait_for_stop(0.1)
        raise CommandFailed(ended.status)


def _is_scheduled(options: Namespace) -> bool:
    return options.cron is not None or options.every is not None


def _supervision(coordinator: Coordinator, options: Namespace) -> Supervision:
    given = {"timezone": options.timezone or None, "attempts": options.attempts, "retry_delay": options.retry_delay}
    given = {option: value for option, value in given.items() if value is not None}
    if not _is_scheduled(options):
        if options.once or given:
            raise ConfigError(
                "--once, --timezone, --attempts and --retry-delay belong to a schedule: add --cron or --every"
            )
    elif options.timeout is not None and not options.once:
        raise ConfigError("a schedule that is being served always waits its turn: drop --timeout, or add --once")
    return Supervision(coordinator, options.name, cron=options.cron, every=options.every, **given)
