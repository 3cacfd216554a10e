"""Judges a history. Everything here is a pure function of a list of events, oldest first."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from tests.faults.history import select
from tests.faults.schedule import CLIENT_CLOCK, LOGIN_REFUSALS, REFUSALS

FEWEST_WRITES = 10
REPORTING = 0.5
"""The seconds that a thread may take to report an exception."""


class Violation(NamedTuple):
    rule: str
    at: float
    text: str


@dataclass
class Term:
    """The time for which one lease was promised to be valid, cut short by its release or its holder's death."""

    name: str
    client: str
    token: int
    start: float
    end: float

    def __str__(self):
        return f"{self.client} with token {self.token}"


def check(events):
    rules = [overlaps, falling_tokens, stale_writes, lost_writes, repeated_runs]
    rules += [slow_recoveries, ended_campaigns, errors, inactivity]
    return sorted((violation for rule in rules for violation in rule(events)), key=lambda violation: violation.at)


def terms(events):
    """Each name's terms, in the order of their start."""
    found, by_name, deaths = {}, defaultdict(list), {}
    for event in events:
        if event.kind == "died":
            deaths[event.pid] = event.at
            for (pid, _), term in found.items():
                if pid == event.pid:
                    term.end = min(term.end, event.at)
        elif event.kind == "promise":
            if not (term := found.get((event.pid, event.term))):
                term = found[event.pid, event.term] = Term(event.name, event.client, event.token, event.at, event.at)
                by_name[term.name].append(term)
            # A death is recorded just before the kill, so a last word may follow it.
            term.end = event.at if event.pid in deaths else max(term.end, event.until)
        elif event.kind == "release" and (term := found.get((event.pid, event.term))):
            term.end = min(term.end, event.at)
    return by_name


def standing(by_name, moment):
    """Those of these terms that were valid at a moment."""
    return [term for sequence in by_name.values() for term in sequence if term.start <= moment < term.end]


def overlaps(events):
    for name, sequence in terms(events).items():
        longest = sequence[0]
        for term in sequence[1:]:
            if term.start < longest.end:
                text = f"{term} got {name!r} while {longest} had {longest.end - term.start:.3f} s left"
                yield Violation("overlap", term.start, text)
            longest = max(longest, term, key=lambda each: each.end)


def falling_tokens(events):
    for name, sequence in terms(events).items():
        for before, after in pairwise(sequence):
            if after.token <= before.token:
                yield Violation("token", after.start, f"{after} got {name!r} after {before}")


def stale_writes(events):
    highest = 0
    for write in select(events, "accepted"):
        if write.token < highest:
            yield Violation("stale write", write.at, f"the ledger took token {write.token} after {highest}")
        highest = max(highest, write.token)


def lost_writes(events):
    lines = {line: token for audit in select(events, "ledger") for line, token in audit.lines}
    for write in select(events, "written"):
        if lines.get(write.line) != write.token:
            yield Violation("lost write", write.at, f"line {write.line} by {write.client} is not in the ledger")


def repeated_runs(events):
    """Runs are ordered by token, because a frozen runner reports its run late."""
    [setup] = select(events, "setup")
    reports = defaultdict(list)
    for event in select(events, "ran", "done"):
        reports[event.name, event.slot].append(event)
    gaps = _until_healed(events, lambda fault: fault.loses_history)
    granted = {(name, term.token): term.start for name, sequence in terms(events).items() for term in sequence}
    for (name, slot), known in reports.items():
        for run in select(known, "ran"):
            if run.attempt > setup.attempts:
                yield Violation("job", run.at, f"{name} made attempt {run.attempt} at slot {slot:.0f}")
            for earlier in known:
                if earlier is run or earlier.token > run.token:
                    continue
                done = earlier.kind == "done"
                if earlier.token < run.token if done else earlier.attempt >= run.attempt:
                    first, last = sorted([granted.get((name, earlier.token), earlier.at), run.at])
                    if not any(start < last and first < end for start, end in gaps):
                        state = "was done" if done else f"had had attempt {earlier.attempt}"
                        yield Violation("job", run.at, f"{run.client} ran slot {slot:.0f} of {name}, which {state}")
                        break


def _until_healed(events, matters):
    """The spans from each fault that matters, whether or not the service confirmed it, to the next healing."""
    healings = [event.at for event in select(events, "healed")]
    starts = [fault.at for fault in select(events, "fault", "unconfirmed") if matters(fault)]
    return [(start, next((at for at in healings if at > start), math.inf)) for start in starts]


def recoveries(events):
    """For each healing and duty: when, the duty, and the seconds to a fresh promise, or inf if the calm had none."""
    [setup] = select(events, "setup")
    waiting, healed_at = set(), 0.0
    for event in events:
        if event.kind in ("healed", "fault", "end"):
            yield from ((healed_at, duty, math.inf) for duty in sorted(waiting))
            waiting, healed_at = set(setup.duties if event.kind == "healed" else ()), event.at
        elif event.kind == "promise" and (duty := duty_of(event.name)) in waiting:
            waiting.remove(duty)
            yield healed_at, duty, event.at - healed_at


def duty_of(name):
    return name.partition("#")[0]


def slow_recoveries(events):
    [setup] = select(events, "setup")
    for at, duty, seconds in recoveries(events):
        if seconds > setup.bound:
            text = f"{duty!r} had no leader for {seconds:.1f} s after healing; the bound is {setup.bound:g} s"
            yield Violation("no leader", at, text)


def ended_campaigns(events):
    excused = _refused_at_first_contact(events, LOGIN_REFUSALS)
    for event in select(events, "ended"):
        if not (event.config_error and excused(event, event.running_at)):
            yield Violation("campaign", event.at, f"{event.client}'s {event.campaign} ended: {event.text}")


def _refused_at_first_contact(events, kinds):
    """Tells whether a ConfigError may have come from such a fault, in a process that had never been served."""
    spans = _until_healed(events, lambda fault: fault.fault in kinds)
    served = {event.process: event.at for event in reversed(select(events, "promise", "served"))}

    def excused(event, raised_after):
        first = served.get(event.process, math.inf) > raised_after - REPORTING
        return first and any(start < event.at and raised_after - REPORTING < end for start, end in spans)

    return excused


def errors(events):
    for event in select(events, "error"):
        yield Violation("error", event.at, f"{event.client}: {event.text}")
    excused = _refused_at_first_contact(events, REFUSALS)
    for event in select(events, "turned away"):
        if not excused(event, event.at):
            yield Violation("error", event.at, f"{event.client}: {event.text}")
    far_steps = [fault.at for fault in select(events, "fault") if fault.fault == CLIENT_CLOCK and abs(fault.skew) > 300]
    for event in select(events, "future slot"):
        if event.at < min(far_steps, default=math.inf):
            yield Violation("error", event.at, f"{event.client} was told of a slot in the future, with no clock off")


def inactivity(events):
    """A run in which little happened proves nothing."""
    by_name, faults = terms(events), len(select(events, "fault"))
    counts = {
        "faults": (faults, 1),
        "healings": (len(select(events, "healed")), 1),
        "ends": (len(select(events, "end")), 1),
        "grants": (sum(map(len, by_name.values())), faults),
        "holders of the ledger": (len({term.client for term in by_name["ledger"]}), 2),
        "writes": (len(select(events, "written")), max(FEWEST_WRITES, faults)),
    }
    for what, (count, fewest) in counts.items():
        if count < fewest:
            yield Violation("inactivity", events[-1].at, f"only {count} {what}, where {fewest} are needed")
