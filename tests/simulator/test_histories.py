"""The core and the recipes keep their promises in every history, and any history can be replayed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulator import batch, coverage, history

pytestmark = pytest.mark.xdist_group("simulator")

ROOT = Path(__file__).parents[2]


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def outcomes(request):
    seeds = batch.IN_CI[:200] if request.config.getoption("quick") else batch.IN_CI
    return list(batch.run_in_processes(seeds, jobs=2))


def test_two_thousand_histories_have_no_violation(outcomes):
    seeds = [seed for outcome in outcomes for seed in outcome.violations]
    if seeds:
        print(history.run(seeds[0]).report())
    assert not seeds, f"to replay the first: python -m tests.simulator --seed {seeds[0]}"


@pytest.mark.slow
def test_they_reach_every_state_of_both_state_machines(outcomes):
    assert not coverage.unreached_states({each for outcome in outcomes for each in outcome.transitions})


@pytest.mark.slow
def test_a_history_is_the_same_in_any_process_whatever_ran_before_it():
    seeds = list(range(60))
    code = "from tests.simulator import history\nfor seed in {}: print(history.run(seed).report(), end='\\0')"
    here = [history.run(seed).report() for seed in seeds]
    for hash_seed, step in ("1", 1), ("2", -1):
        there = python("-c", code.format(seeds[::step]), PYTHONHASHSEED=hash_seed).stdout.split("\0")[:-1][::step]
        assert [seed for seed, *reports in zip(seeds, here, there, strict=True) if len(set(reports)) > 1] == []


def test_a_violation_comes_with_a_seed_that_replays_it_with_a_trace():
    simulator = "-m", "tests.simulator", "--without", "invalid-before-release"
    search = python(*simulator, "--histories", "3")
    replay_with, _, violation = search.stdout.splitlines()[0].partition(": ")
    replay = python(*simulator, *replay_with.split())
    assert search.returncode == replay.returncode == 1
    assert violation.startswith("exclusion")
    assert f"VIOLATION of {violation}" in replay.stdout
    assert " release lock/" in replay.stdout
