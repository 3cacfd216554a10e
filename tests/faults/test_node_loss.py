import pytest

from leaderlib.clock import now
from leaderlib.coordinator import DEFAULT_TTL
from tests.faults import checker
from tests.faults.history import select
from tests.faults.isolation import isolated
from tests.faults.schedule import Fault
from tests.faults.trial import Trial


def lose_each_node(cluster, folder):
    with Trial(cluster, folder, ttl=DEFAULT_TTL, clients=2, workloads=["tenure"]) as trial:
        for kind in "kill server", "isolate server":
            # A client moves to the next endpoint when its own fails, so this order follows it from node to node.
            leaders = [lose(trial, Fault(kind, aimed=False, dice=number)) for number in range(3)]
            if not any(leaders):
                assert lose(trial, Fault(kind, aimed=True))
    return trial.history.read()


def lose(trial, fault):
    """Keep a node away until the lease has been renewed well into its absence. Says whether it was the leader."""
    trial.expect("a leader", trial.cluster.leader)
    leader, holder = trial.cluster.leader(), trial.holder()
    harm = trial.nemesis.inject(fault)
    well_after = now() + DEFAULT_TTL / 6
    trial.expect("the node to be missed", lambda: trial.cluster.has_given_up_on(*harm.victims))
    beyond = max(well_after, now()) + DEFAULT_TTL * 2 / 3

    def renewed():
        events = trial.history.read()
        assert not select(events, "release"), f"{holder.name} lost its lease to {select(events, 'fault')[-1]}"
        return select(events, "promise")[-1].until > beyond

    trial.expect("a renewal", renewed)
    trial.nemesis.mend(harm)
    trial.heal()
    return harm.victims == [leader]


@pytest.mark.parametrize(
    "cluster",
    [
        pytest.param("consul", marks=pytest.mark.xdist_group("faults-1")),
        pytest.param("etcd", marks=pytest.mark.xdist_group("faults-2")),
        pytest.param("zookeeper", marks=pytest.mark.xdist_group("faults-3")),
    ],
)
def test_losing_any_one_node_of_three_costs_the_holder_neither_lease_nor_token(cluster, tmp_path):
    history = isolated(lose_each_node, cluster, tmp_path)
    [term] = checker.terms(history)["tenure"]
    assert term.end > select(history, "healed")[-1].at
    assert not select(history, "release", "error")
