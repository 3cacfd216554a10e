"""Run simulated histories, or replay one."""

import argparse
import contextlib
import sys
import time

from tests.simulator import batch, coverage, history
from tests.simulator.guards import GUARDS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this history, and print its trace")
    parser.add_argument("--histories", type=int, default=2000, help="how many to run (default: 2000)")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first (default: 0)")
    parser.add_argument("--jobs", type=int, default=1, help="how many cores to use (default: 1)")
    parser.add_argument("--without", choices=GUARDS, metavar="GUARD", help="break this guard first; see guards.py")
    options = parser.parse_args()
    if options.seed is None:
        return run_many(range(options.first, options.first + options.histories), options.jobs, options.without)
    with GUARDS[options.without].broken() if options.without else contextlib.nullcontext():
        result = history.run(options.seed)
    print(result.report())
    return 1 if result.violation else 0


def run_many(seeds, jobs, without):
    started, steps, violations, transitions = time.monotonic(), 0, 0, set()
    for chunks, outcome in enumerate(batch.run_in_processes(seeds, jobs, without), 1):
        steps += outcome.steps
        violations += len(outcome.violations)
        transitions |= outcome.transitions
        for seed, violation in outcome.violations.items():
            print(f"--seed {seed}: {violation.splitlines()[0]}", flush=True)
        if (done := chunks * batch.CHUNK) % 5000 == 0 and done < len(seeds):
            print(f"{done:,} histories so far", flush=True)
    print(coverage.summary(transitions))
    print(f"{len(seeds):,} histories, {steps:,} steps, {time.monotonic() - started:.0f} s: {violations:,} violations")
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
