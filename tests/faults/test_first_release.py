"""The run finds what release 0.1.0 got wrong, each with the kind of fault that is meant to."""

import pytest

from leaderlib.clock import now
from tests.faults import checker
from tests.faults.history import Event
from tests.faults.isolation import isolated
from tests.faults.schedule import SERVER_CLOCK, Fault
from tests.faults.trial import Trial
from tests.upgrade.releases import RELEASES

TWO_HOLDERS, ENDED = checker.overlaps, checker.ended_campaigns
STUCK = checker.slow_recoveries  # the standby has a claim whose release it missed, and its session lives on
DEFECTS = {
    "redis": {
        "flush": TWO_HOLDERS,
        "evict keys": ENDED,
        "refuse logins": ENDED,
        SERVER_CLOCK: TWO_HOLDERS,
    },
    "postgresql-standby": {"promote standby": STUCK, "drop tables": checker.falling_tokens},
    "etcd": {"fork client": TWO_HOLDERS, "gateway 404": ENDED},
}


def provoke(service, folder, python):
    """The kinds of fault that made their rule fire. One try can miss, so there are several."""
    found = []
    with Trial(service, folder, workloads=["rival", "churn", "tenure"], python=python) as trial:
        trial.bound = 2  # how long a healing waits for a leader
        for kind, rule in DEFECTS[service].items():
            began = now()
            for dice in range(20):
                trial.nemesis.unleash([Fault(kind, 0, 1.5, dice=dice)])
                trial.heal()
                history = [*trial.history.read(), Event(at=now(), kind="end")]
                if any(violation.at > began for violation in rule(history)):
                    found.append(kind)
                    break
    return found


@pytest.mark.xdist_group("faults-4")
@pytest.mark.parametrize("cluster", DEFECTS)
def test_each_kind_of_fault_exposes_its_defect(cluster, tmp_path, tmp_path_factory, worker_id):
    folder = tmp_path_factory.getbasetemp()
    first = RELEASES[0].install((folder if worker_id == "master" else folder.parent) / f"leaderlib-{RELEASES[0]}")
    assert isolated(provoke, cluster, tmp_path, first.python) == list(DEFECTS[cluster])
