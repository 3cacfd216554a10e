"""The histories that CI runs notice each guard that is broken on purpose."""

import pytest

from tests.simulator import batch, history, sabotage
from tests.simulator.guards import GUARDS


@pytest.mark.slow
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
def test_a_broken_guard_is_caught(guard):
    with guard.broken():
        assert any((history.run(seed).violation or "").startswith(guard.promise) for seed in batch.IN_CI)


def test_a_guard_whose_source_has_changed_says_so():
    with pytest.raises(LookupError, match="aim this guard"), sabotage.replacing("leaderlib.clock", "no such line", ""):
        pass
