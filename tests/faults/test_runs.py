"""A short seeded run on each service."""

import pytest

from tests.faults import checker
from tests.faults.isolation import isolated
from tests.faults.trial import seeded

GROUPS = {
    "faults-1": ["consul"],
    "faults-2": ["etcd-5", "sentinel", "cluster", "redis"],
    "faults-3": ["zookeeper", "kubernetes", "postgresql", "redlock", "sqlite"],
}
SERVICES = [pytest.param(name, marks=pytest.mark.xdist_group(group)) for group in GROUPS for name in GROUPS[group]]


@pytest.mark.parametrize("cluster", SERVICES)
def test_storm_of_faults_breaks_no_guarantee(cluster, tmp_path):
    history = isolated(seeded, cluster, tmp_path, seed=1, storms=1, size=8)
    assert checker.check(history) == []
