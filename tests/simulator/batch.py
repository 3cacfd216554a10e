"""Many histories, on several cores."""

import contextlib
import multiprocessing
from functools import partial
from typing import NamedTuple

from tests.simulator import coverage, history
from tests.simulator.guards import GUARDS

IN_CI = range(2000)
CHUNK = 50


class Outcome(NamedTuple):
    steps: int
    violations: dict[int, str]
    """By seed."""
    transitions: set[coverage.Transition]


def run(seeds, without=None):
    steps, violations = 0, {}
    with GUARDS[without].broken() if without else contextlib.nullcontext(), coverage.recording() as transitions:
        for seed in seeds:
            result = history.run(seed)
            steps += result.steps
            if result.violation:
                violations[seed] = result.violation
    return Outcome(steps, violations, transitions)


def run_in_processes(seeds, jobs, without=None):
    """Yields the outcome of each chunk of the seeds, in order."""
    chunks = [seeds[start : start + CHUNK] for start in range(0, len(seeds), CHUNK)]
    # Now and then a dead process's greenlets cannot be freed, so in a long run the workers are replaced.
    with multiprocessing.get_context("spawn").Pool(jobs, maxtasksperchild=100) as pool:
        yield from pool.imap(partial(run, without=without), chunks)
