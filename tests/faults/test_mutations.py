"""The run catches a library that is really broken, and passes the real one under the same faults."""

import pytest

from tests.faults import checker
from tests.faults.isolation import isolated
from tests.faults.schedule import Fault
from tests.faults.trial import Trial

STORMS = {
    "no_local_deadline": [Fault("isolate client", 0, 5)],
    "unconditional_release": [Fault("freeze client", 0, 5)],
    "no_restart_guard": [Fault("freeze client", 0, 2), Fault("wipe server", 0.01, 0.01)],
}


def provoke(folder, storms, mutation=None):
    """Play the storms until the first overlap. One can miss, since the holder may let go just before it is hit."""
    with Trial("redis", folder, workloads=["ledger"], mutation=mutation) as trial:
        for storm in storms:
            trial.nemesis.unleash(storm)
            trial.heal()
            if any(checker.overlaps(trial.history.read())):
                break
    return trial.history.read()


@pytest.mark.xdist_group("faults-1")
@pytest.mark.parametrize("mutation", STORMS)
def test_checker_finds_two_holders_in_a_library_with(mutation, tmp_path):
    history = isolated(provoke, tmp_path, [STORMS[mutation]] * 15, mutation)
    assert "overlap" in {violation.rule for violation in checker.check(history)}


@pytest.mark.xdist_group("faults-2")
def test_real_library_passes_the_storms_that_expose_the_broken_ones(tmp_path):
    assert checker.check(isolated(provoke, tmp_path, list(STORMS.values()))) == []
