"""Tries everything that the library will ask of the service, on a key of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from leaderlib import records
from leaderlib.contract import Finding, NotYet, SessionGone
from leaderlib.coordinator import Coordinator
from leaderlib.core.engine import Engine
from leaderlib.core.runtime import Stopped, run
from leaderlib.core.session import Session
from leaderlib.core.waiting import Options
from leaderlib.errors import Busy, Unavailable
from leaderlib.recipes.observer import watching

T = TypeVar("T")

KEY = "doctor/probe"
_LONGEST_DELAY = 60
"""A store's recovery ends only while some process is there to witness it, so leaving at once might not help."""


def diagnose(coordinator: Coordinator) -> Iterator[Finding]:
    """Try the service for reach, unsafe settings, the granted TTL, rights and notifications.

    A finding with a `cure` is a problem. A check that fails outright raises Unavailable or ConfigError, after the
    findings so far. A store that is recovering from a loss of data is waited for, up to a minute.
    """
    engine = coordinator._engine()
    service, now = engine.service, engine.runtime.now
    service.check_open()
    _ask(engine, service.read, KEY)
    started = now()
    _ask(engine, service.read, KEY)
    yield Finding("reach", f"a read takes {(now() - started) * 1000:.1f} ms")
    yield from _ask(engine, service.diagnose)

    session = _ask(engine, engine.sessions.open)
    granted = session.ttl
    cure = "" if 0.95 < granted / service.ttl < 1.05 else f"ask for ttl={granted:g}, or change the service's limits"
    yield Finding("TTL", f"asked for {service.ttl:g} s, granted {granted:g} s", cure)

    try:
        yield from _probe(engine, session)
    except Busy:
        yield Finding("claim", "another doctor is at work", "run doctor again")
    except NotYet as delay:
        yield Finding("claim", f"not tried, since {delay}", "take a lock, which waits that out, and run doctor again")
    except (SessionGone, Stopped):
        raise Unavailable("the service ended a new session") from None


def _probe(engine: Engine, session: Session) -> list[Finding]:
    """A lease hides a failed renewal or release, so those requests are made here as well."""
    service, driver = engine.service, engine.runtime.blocking
    with engine.leasing(KEY, KEY, session.ended) as lease, watching(engine, driver, [KEY], service.closing) as wakeup:
        is_watching = run(wakeup.wait(service.connect_timeout))
        run(engine.acquire(lease, driver, Options(0, longest_delay=_LONGEST_DELAY)))
        _ask(engine, service.renew, session.id, [lease.claim])
        _ask(engine, service.survey, {})
        if not (unreadable := _check_value(_ask(engine, service.load, KEY))):
            _ask(engine, service.store, lease.claim, records.dump())
        _ask(engine, service.keys, "doctor")
        run(lease.release(driver))
        _ask(engine, service.release, lease.claim)
        woken = is_watching and run(wakeup.wait(service.connect_timeout))
    rights = unreadable or Finding("rights", f"may claim, renew, store, list and release (token {lease.claim.token})")
    if woken:
        return [rights, Finding("notifications", "a change wakes its watchers")]
    cure = "grant the right to watch or subscribe, and check any proxy between; until then handovers are slow"
    return [rights, Finding("notifications", "a change woke no watcher", cure)]


def _check_value(value: str | None) -> Finding | None:
    """Why the probe's value must not be overwritten, if so."""
    try:
        records.read(records.dump() if value is None else value)
    except records.Unreadable as error:
        cure = "upgrade this release" if isinstance(error, records.LaterFormat) else "delete that value at the service"
        return Finding("rights", f"storing was not tried, since the value of {KEY} cannot be read: {error}", cure)
    return None


def _ask(engine: Engine, request: Callable[..., T], *arguments: object) -> T:
    return run(engine.service.ask(engine.runtime.blocking, request, *arguments))
