"""The only caller of the backend. It gives each request a deadline, notes outages, and retries."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TypeVar

from leaderlib import forks
from leaderlib.clock import SlidingDeadline
from leaderlib.contract import Backend, Claim, Evidence, Finding, Grant, NotYet, Record, SessionGone, Survey
from leaderlib.core.outages import Outages
from leaderlib.core.reporter import Reporter
from leaderlib.core.runtime import FOREVER, Driver, Flag, Runtime, Stopped, interruption
from leaderlib.errors import ConfigError, LeaderlibError, Unavailable
from leaderlib.imports import SHORTAGES
from leaderlib.interrupts import reraise_from_signal_handler

T = TypeVar("T")

_SHORTEST_ATTEMPT = 0.02  # a shorter one could only replace the real cause with "no answer in time"


class Service:
    """Its methods from `open` on are the contract's. Each makes one attempt; `ask` repeats one."""

    def __init__(self, backend: Backend, runtime: Runtime, reporter: Reporter, connect_timeout: float) -> None:
        self.ttl = backend.ttl
        self.connect_timeout = connect_timeout if backend.retry_outages else 0.0
        self.call_timeout = min(connect_timeout / 3, 5.0)
        """For how long an endpoint may be silent: two such leave time for a third."""
        self._longest_call = connect_timeout
        self.outages = Outages(runtime.now, reporter)
        self.used = False
        self.closing = Flag()
        """Set when the coordinator begins to close. It ends every retry."""
        self._backend = runtime.host.share(backend)
        self._description = f"{type(backend).__name__} namespace={backend.namespace!r}"
        self._runtime = runtime
        self._now = runtime.now
        self._durations = deque([0.0], maxlen=2)
        self._resume_watches_at = FOREVER
        self._disconnected = False

    def __str__(self) -> str:
        return self._description

    @property
    def round_trip(self) -> float:
        """How long a request takes: the shorter of the last two, since either may have had to connect."""
        return min(self._durations.copy())

    def check_open(self) -> None:
        if self.closing.is_set:
            raise ConfigError("this coordinator is closed: call leaderlib.connect again")

    def deadline(self, until: float = FOREVER) -> float:
        """For one attempt, which may take longer than `call_timeout` as long as the service is answering."""
        start = self._now()
        limit = start + self._longest_call
        return SlidingDeadline(start, self.call_timeout, limit if limit < until else until)

    # Retries

    async def ask(
        self,
        driver: Driver,
        request: Callable[..., T],
        *arguments: object,
        until: float | None = None,
        stop: Flag | None = None,
    ) -> T:
        """Call `request(*arguments, deadline)`, again while it is Unavailable: by default for `connect_timeout`.

        After first contact, a refusal counts as Unavailable too. Raises Stopped once `stop` is set.
        """
        started = self._now()
        if until is None:
            until = started + self.connect_timeout
        try:
            return await driver.call(self._attempt, request, arguments, started, until, True)
        except Unavailable as error:
            failure = error
        again = partial(driver.call, self._attempt, request, arguments, started, until, False)
        try:
            return await self.retry(driver, again, failure, until, (self.closing, stop or self.closing))
        except Stopped:
            self.check_open()
            raise

    async def retry(
        self,
        driver: Driver,
        attempt: Callable[[], Awaitable[T]],
        failure: Unavailable,
        until: float,
        stop: tuple[Flag, ...],
        longest_backoff: float = 0.5,
    ) -> T:
        """Repeat an attempt that has just ended in `failure`. Raises the last failure at `until`, or Stopped."""
        while not _import_tenacity():
            if await driver.sleep(0.1, *stop):
                raise Stopped
            if self._now() > until:
                raise failure
        import tenacity

        def is_late(_: object = None) -> bool:
            return until - self._now() < _SHORTEST_ATTEMPT

        async def back_off(most: float) -> None:
            if await driver.sleep(min(most * self._runtime.random(), until - self._now()), *stop):
                raise Stopped

        async def once() -> T:
            nonlocal failure
            if is_late():
                raise failure
            try:
                return await attempt()
            except Unavailable as error:
                failure = error
                raise

        outages, wait = tenacity.retry_if_exception_type(Unavailable), tenacity.wait_exponential(0.01, longest_backoff)
        return await tenacity.AsyncRetrying(retry=outages, wait=wait, stop=is_late, sleep=back_off, reraise=True)(once)

    def _attempt(
        self, request: Callable[..., T], arguments: tuple[object, ...], started: float, until: float, first: bool
    ) -> T:
        forks.check()
        if self._disconnected:
            self.check_open()
        sent, outages, self.used = self._now(), self.outages, True
        # A task's request may have waited for a thread. That counts against it only if the service is away.
        deadline = self.deadline(max(until, sent + 0.001) if not first or outages.failed_at > started else FOREVER)
        try:
            result = request(*arguments, deadline)
        except NotYet:
            outages.delayed_at = self._now()
            raise
        except ConfigError as error:
            if until < FOREVER or isinstance(error, Unavailable) or self.closing.is_set:
                raise
            failure = outages.failed(error, retry_forever=True)
            raise failure from failure.__cause__
        outages.answered()
        self._durations.append(self._now() - sent)
        if sent > self._resume_watches_at:
            self._resume_watches_at = sent + 1
            self._backend.resume_watches()
        return result

    def _call(self, method: Callable[..., T], *arguments: object, serves: bool = True) -> T:
        """Some services keep a session for a login that may do nothing else, so not every answer `serves` us."""
        runtime = self._runtime
        if (thread := runtime.host.current_thread()) in runtime.requesting:
            raise interruption()
        try:
            runtime.requesting.add(thread)
            result = method(*arguments)
        except (SessionGone, NotYet):
            self._note_served(serves)
            raise
        except Exception as error:
            if runtime.host.receives_signals():
                reraise_from_signal_handler(error)
            if self.closing.is_set and isinstance(error, LeaderlibError):
                raise
            failure = self.outages.failed(_as_shortage(error) or error)
            raise failure from failure.__cause__
        finally:
            runtime.requesting.discard(thread)
            if self._disconnected:  # it may have connected again
                self._backend.disconnect()
        if not self.outages.served:
            self._note_served(serves)
        return result

    def _note_served(self, serves: bool) -> None:
        self.outages.served |= serves
        _import_tenacity()  # not at the first retry, when another thread may be about to fork

    # The contract

    def open(self, deadline: float) -> Grant:
        # From afar, TLS, a login and a first use add up to 15 round trips, and starting again would lose them.
        if isinstance(deadline, SlidingDeadline):
            deadline.limit += self._longest_call
        return self._call(self._backend.open, deadline, serves=False)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        return self._call(self._backend.renew, session, claims, deadline, serves=False)

    def survey(self, evidence: Mapping[str, Evidence], deadline: float) -> Sequence[Survey]:
        return self._call(self._backend.survey, evidence, deadline, serves=False)

    def close(self, session: str, deadline: float) -> None:
        self._call(self._backend.close, session, deadline, serves=False)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        return self._call(self._backend.claim, claim, unless, deadline)

    def release(self, claim: Claim, deadline: float) -> None:
        self._call(self._backend.release, claim, deadline)

    def read(self, key: str, deadline: float) -> list[Record]:
        return self._call(self._backend.read, key, deadline)

    def ids(self, key: str, deadline: float) -> list[str]:
        return self._call(self._backend.ids, key, deadline)

    def load(self, key: str, deadline: float) -> str | None:
        return self._call(self._backend.load, key, deadline)

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        return self._call(self._backend.store, guard, value, deadline)

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        return self._call(self._backend.keys, kind, deadline)

    def diagnose(self, deadline: float) -> list[Finding]:
        return self._call(self._backend.diagnose, deadline)

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._backend.watch(topic, wake)
        self._resume_watches_at = min(self._resume_watches_at, self._now() + 1)

    def unwatch(self, topic: str) -> None:
        self._backend.unwatch(topic)

    def disconnect(self) -> None:
        self._disconnected = True
        self._backend.disconnect()

    def forked(self) -> None:
        self._backend.forked()


def _as_shortage(error: BaseException) -> Unavailable | None:
    """A want of descriptors, memory or threads passes like an outage, though it may look like a file that is amiss."""
    cause: BaseException | None = error
    while cause and not (
        isinstance(cause, MemoryError)
        or (isinstance(cause, OSError) and cause.errno in SHORTAGES)
        or (isinstance(cause, RuntimeError) and "start new thread" in str(cause))
    ):
        cause = cause.__cause__ or (cause.__context__ if cause.__suppress_context__ else None)
    if not cause:
        return None
    reason = getattr(cause, "strerror", None) or str(cause) or "out of memory"
    shortage = Unavailable(f"this process cannot make a request ({reason}): if this lasts, raise its limits")
    shortage.__cause__ = cause
    return shortage


def _import_tenacity() -> bool:
    """False in a shortage. It is imported late because it would double the time to import leaderlib."""
    try:
        import tenacity  # noqa: F401
    except (OSError, MemoryError):
        return False
    return True
