"""`leaderlib run`."""

from __future__ import annotations

import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path

from leaderlib.cli.arguments import connect
from leaderlib.cli.exits import LEASE_LOST, complain, die_of
from leaderlib.cli.wrapper import Wrapper
from leaderlib.clock import now
from leaderlib.contract import Refused
from leaderlib.core.engine import Engine
from leaderlib.core.lease import ManagedLease, patience
from leaderlib.core.runtime import FOREVER, Stopped, run
from leaderlib.core.waiting import Options
from leaderlib.errors import ConfigError, LeaseLost, Unavailable
from leaderlib.recipes.campaign import Campaign
from leaderlib.recipes.jobs.attempt import Attempt
from leaderlib.recipes.jobs.call import Call
from leaderlib.recipes.jobs.retries import DEFAULT_ATTEMPTS, DEFAULT_DELAY, Retries
from leaderlib.recipes.jobs.runner import Failure, Schedule
from leaderlib.recipes.jobs.server import Server
from leaderlib.recipes.jobs.slots import Slots
from leaderlib.recipes.lock import key_of, under_lock


class CommandFailed(Failure):
    def __init__(self, status: int) -> None:
        super().__init__(f"its command ended with status {status}" if status > 0 else f"it died of signal {-status}")
        self.status = status


def main(options: Namespace) -> int:
    timeout = patience(options.timeout) if options.wait or options.once or options.timeout is not None else 0
    key_of(options.name)
    coordinator = connect(options, fast_failover=True)
    schedule = _schedule(options)
    program = options.command[0]
    if not shutil.which(program):
        exists = "/" in program and Path(program).exists()
        complain(f"cannot run {program!r}: {'it is not executable' if exists else 'command not found'}")
        return 126 if exists else 127

    wrapper = Wrapper(options.command, allow_setuid=options.allow_setuid)
    command = _Command(coordinator._engine(), wrapper, program)
    try:
        if schedule and not options.once:
            command.serve(schedule)
            status = -wrapper.stopped_by
        else:
            command.run_once(options.name, schedule, timeout, through_outages=options.wait)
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


class _Command:
    def __init__(self, engine: Engine, wrapper: Wrapper, program: str) -> None:
        self._engine = engine
        self._wrapper = wrapper
        self._program = program
        self._ran = False

    def serve(self, schedule: Schedule) -> None:
        campaign = Campaign(self._engine)
        self._wrapper.stop.listen(campaign.set)
        run(Server(campaign, self._engine.runtime.blocking, schedule, self._attempt, cancel=False).run())

    def run_once(self, name: str, schedule: Schedule | None, timeout: float, *, through_outages: bool) -> None:
        engine, stop, end = self._engine, self._wrapper.stop, now() + timeout
        refusal = ""
        while True:
            try:
                if schedule:
                    run(
                        Call(
                            engine, self._engine.runtime.blocking, schedule, self._attempt, cancel=False, stop=stop
                        ).run(timeout)
                    )
                else:
                    options = Options(timeout, retry_forever=timeout == FOREVER)
                    run(
                        under_lock(
                            engine,
                            self._engine.runtime.blocking,
                            name,
                            options,
                            partial(self._execute, variables={}),
                            stop=stop,
                        )
                    )
                return
            except (Unavailable, Refused, LeaseLost) as error:
                if self._ran or not through_outages or now() >= end:
                    raise
                if isinstance(error, Refused) and str(error) != refusal:  # the log has the other errors
                    refusal = str(error)
                    complain(f"{refusal}; trying again")
            if engine.runtime.sleep(min(end - now(), 1), stop):
                raise Stopped
            timeout = max(end - now(), 0)

    async def _attempt(self, attempt: Attempt) -> None:
        this = attempt.entry.run
        variables = {"LEADERLIB_SLOT": this.slot.isoformat(), "LEADERLIB_ATTEMPT": str(this.attempt)}
        try:
            await self._execute(attempt.lease, variables)
        except CommandFailed:
            # A signal to the whole process group can end the command before the wrapper has seen its own.
            await self._engine.runtime.blocking.sleep(0.1, attempt.lease)
            raise

    async def _execute(self, lease: ManagedLease, variables: dict[str, str]) -> None:
        ended = self._wrapper.execute(lease, variables)
        self._ran = True
        lease.check()
        if ended.complaint:
            complain(f"cannot run {self._program!r}: {ended.complaint}")
        if ended.status:
            raise CommandFailed(ended.status)


def _schedule(options: Namespace) -> Schedule | None:
    if options.cron is None and options.every is None:
        if options.once or options.timezone or options.attempts is not None or options.retry_delay is not None:
            raise ConfigError(
                "--once, --timezone, --attempts and --retry-delay belong to a schedule: add --cron or --every"
            )
        return None
    if options.timeout is not None and not options.once:
        raise ConfigError("a schedule that is being served always waits its turn: drop --timeout, or add --once")
    attempts = DEFAULT_ATTEMPTS if options.attempts is None else options.attempts
    retries = Retries(attempts, DEFAULT_DELAY if options.retry_delay is None else options.retry_delay)
    return Schedule(options.name, Slots(options.cron, options.every, options.timezone or "UTC"), retries)
