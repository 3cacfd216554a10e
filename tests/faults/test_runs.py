"""A short run on each service: a seeded storm, and each kind of fault that needs that service's help."""

import random

import pytest

from tests.faults import checker, schedule
from tests.faults.history import select
from tests.faults.isolation import isolated
from tests.faults.schedule import SERVER_CLOCK, Fault
from tests.faults.trial import Trial

REDIS = ["flush", "evict keys", "refuse logins", "deny rights", "refuse writes", SERVER_CLOCK]
GROUPS = {
    "faults-1": {"consul-agents": ["gateway 404", "destroy session", "leave cluster"]},
    "faults-2": {
        "etcd-5": ["refuse writes", "gateway 401", "gateway 404", "delay server"],
        "sentinel": ["flush", "refuse logins", SERVER_CLOCK],
        "cluster": ["flush", "evict keys", SERVER_CLOCK],
        "redis": ["fork client", "delay client", *REDIS],
    },
    "faults-3": {
        "zookeeper": ["deny rights", SERVER_CLOCK],
        "kubernetes": ["gateway 401", "gateway 404"],
        "redlock": ["flush", SERVER_CLOCK],
        "sqlite": ["fork client", "refuse writes"],
    },
    "faults-4": {
        "postgresql-standby": ["promote standby", "drop tables", "refuse logins", "refuse writes", SERVER_CLOCK],
    },
}
SERVICES = [
    pytest.param(name, kinds, id=name, marks=pytest.mark.xdist_group(group))
    for group in GROUPS
    for name, kinds in GROUPS[group].items()
]


def weather(service, folder, kinds):
    with Trial(service, folder) as trial:
        cluster, rng = trial.cluster, random.Random(service)
        common = [kind for kind in cluster.faults if kind not in (*kinds, SERVER_CLOCK)]
        trial.nemesis.unleash(schedule.timed(rng, rng.sample(common, min(len(common), 6)), cluster.expiry))
        trial.heal()
        for kind in kinds:
            if kind == SERVER_CLOCK:
                trial.heal()  # a loss of data must not coincide with it
            trial.expect("a holder", trial.holder)
            trial.expect(kind, lambda kind=kind: strike(trial.nemesis, Fault(kind, 0, 1, dice=rng.randrange(100))))
        trial.heal()
    return trial.history.read()


def strike(nemesis, fault):
    before = nemesis.count
    nemesis.unleash([fault])
    return nemesis.count > before


@pytest.mark.parametrize(("cluster", "kinds"), SERVICES)
def test_storm_of_faults_breaks_no_guarantee(cluster, kinds, tmp_path):
    history = isolated(weather, cluster, tmp_path, kinds)
    assert checker.check(history) == []
    assert {fault.fault for fault in select(history, "fault")} >= set(kinds)
