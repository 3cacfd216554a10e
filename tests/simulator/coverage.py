"""Which transitions of the two pure state machines the histories have reached."""

import contextlib
import inspect
from typing import NamedTuple
from unittest import mock

from leaderlib.core.lease import state as lease
from leaderlib.core.waiting import acquisition

MACHINES = {acquisition.Acquisition: acquisition.State, lease.LeaseState: lease.State}


class Transition(NamedTuple):
    machine: str
    before: str
    event: str
    after: str


@contextlib.contextmanager
def recording():
    """Yields a set of transitions. Each public method of a machine is an event."""
    reached = set()
    with contextlib.ExitStack() as patches:
        for machine in MACHINES:
            for name, method in inspect.getmembers(machine, inspect.isfunction):
                if not name.startswith("_") and name != "remaining":
                    patches.enter_context(mock.patch.object(machine, name, _recorded(method, reached)))
        yield reached


def _recorded(method, reached):
    def event(machine, *arguments, **options):
        before = machine.state
        result = method(machine, *arguments, **options)
        if machine.state is not before:
            reached.add(Transition(type(machine).__name__, before.value, method.__name__, machine.state.value))
        return result

    return event


def unreached_states(transitions):
    reached = {(each.machine, state) for each in transitions for state in (each.before, each.after)}
    states = [(machine.__name__, state.value) for machine, states in MACHINES.items() for state in states]
    return [state for state in states if state not in reached]


def summary(transitions):
    counts = [
        f"{sum(each.machine == machine.__name__ for each in transitions)} of {machine.__name__}" for machine in MACHINES
    ]
    return f"Transitions reached: {' and '.join(counts)}. States not reached: {unreached_states(transitions) or 'none'}"
