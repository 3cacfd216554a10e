"""`leaderlib run`."""

from __future__ import annotations

import shutil
from argparse import Namespace
from pathlib import Path

from leaderlib.cli.arguments import connect
from leaderlib.cli.exits import LEASE_LOST, complain, die_of
from leaderlib.cli.wrapper import Wrapper
from leaderlib.coordinator import Coordinator
from leaderlib.core.acquisition import Terms
from leaderlib.core.drivers import THREAD, run
from leaderlib.core.hold import Hold
from leaderlib.core.lease import patience
from leaderlib.core.retry import Stopped
from leaderlib.errors import ConfigError, LeaseLost
from leaderlib.history import current_run
from leaderlib.lock import key_of, under_lock
from leaderlib.scheduled import Failure, Schedule
from leaderlib.slots import Slots


class CommandFailed(Failure):
    def __init__(self, status: int) -> None:
        super().__init__(f"its command ended with status {status}" if status > 0 else f"it died of signal {-status}")
        self.status = status


def main(options: Namespace) -> int:
    timeout = patience(options.timeout) if options.wait or options.timeout is not None else 0
    key_of(options.name)
    coordinator = connect(options, fast_failover=True)
    schedule = _schedule(coordinator, options)
    program = options.command[0]
    if not shutil.which(program):
        exists = "/" in program and Path(program).exists()
        complain(f"cannot run {program!r}: {'it is not executable' if exists else 'command not found'}")
        return 126 if exists else 127

    wrapper = Wrapper(options.command)

    async def execute(hold: Hold) -> None:
        this = current_run()
        variables = {"LEADERLIB_SLOT": this.slot.isoformat(), "LEADERLIB_ATTEMPT": str(this.attempt)} if this else {}
        ended = wrapper.execute(hold, variables)
        hold.check()
        if ended.complaint:
            complain(f"cannot run {program!r}: {ended.complaint}")
        if ended.status:
            raise CommandFailed(ended.status)

    serving = bool(schedule) and not options.once
    try:
        if not schedule:
            terms = Terms(timeout)
            run(under_lock(coordinator._engine(), THREAD, options.name, terms, execute, stop=wrapper.stop))
        elif options.once:
            run(schedule.once(THREAD, execute, timeout=timeout, stop=wrapper.stop))
        else:
            run(schedule.serve(THREAD, execute, stop=wrapper.stop))
        status = -wrapper.stopped_by if serving else 0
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


def _schedule(coordinator: Coordinator, options: Namespace) -> Schedule | None:
    if options.cron is None and options.every is None:
        if options.once or options.timezone or options.attempts is not None:
            raise ConfigError("--once, --timezone and --attempts belong to a schedule: add --cron or --every")
        return None
    if options.timeout is not None and not options.once:
        raise ConfigError("a schedule that is being served always waits its turn: drop --timeout, or add --once")
    slots = Slots(options.cron, options.every, options.timezone or "UTC")
    return Schedule(coordinator._engine, options.name, slots, 3 if options.attempts is None else options.attempts)
