"""One cluster, its clients and their ledger, from the start to the last event. It runs under `isolated`."""

import contextlib
import shutil
import sys
import time

from leaderlib.clock import now
from tests.faults import checker, schedule
from tests.faults.client import ATTEMPTS, PARTITIONS
from tests.faults.clusters import CLUSTERS
from tests.faults.history import History, select
from tests.faults.ledger import Ledger
from tests.faults.nemesis import Nemesis
from tests.faults.network import Network
from tests.faults.processes import ClientProcess

WORKLOADS = ("ledger", "churn", "rival", "tenure", "job", "partitions")
SETTLING = 5
"""Added to a backend's failover bound. A request that was under way at the healing may take `connect_timeout`."""


class Trial:
    """The history and the logs stay in `folder`."""

    def __init__(
        self, service, folder, *, ttl=None, clients=3, workloads=WORKLOADS, mutation=None, python=sys.executable
    ):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.folder = folder
        self.history = History(folder / "history.jsonl")
        self.network = Network()
        self.cluster = CLUSTERS[service](self.network)
        self.cluster.ttl = ttl or self.cluster.ttl
        self.bound = self.cluster.failover + SETTLING
        self.duties = [workload for workload in workloads if workload != "partitions"]
        self.duties += [f"orders/{number}" for number in range(PARTITIONS) if "partitions" in workloads]
        self._names = [f"c{number}" for number in range(clients)]
        self._options = {"workloads": workloads, "mutation": mutation, "python": python}
        self.history.add("setup", service=service, duties=self.duties, bound=self.bound, attempts=ATTEMPTS)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.cluster)
            stack.callback(self._keep_logs)
            self.expect("the cluster to form", self.cluster.is_whole)
            self._ledger = Ledger(self.cluster.folder / "ledger", self.history)
            self.clients = [self._client(name, number % 2 == 0) for number, name in enumerate(self._names)]
            self.nemesis = Nemesis(self.network, self.cluster, self.clients, self.history, self.holder)
            self.expect("the clients to get going", self._is_under_way)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._stack:
            for client in self.clients:
                client.become("dead")
            self._ledger.audit()
            self.history.add("end")

    def _client(self, name, fast_failover):
        return ClientProcess(
            name,
            self.network.host(),
            self.history,
            self.folder / f"{name}.log",
            fast_failover=fast_failover,
            url=self.cluster.url,
            ttl=self.cluster.ttl,
            history_path=self.folder / "history.jsonl",
            ledger=self._ledger.server_address,
            orders=self.cluster.folder,
            **self._options,
        )

    def _keep_logs(self):
        for server in self.cluster.servers:
            shutil.copy(server.daemon.log, self.folder / f"{server.name}.log")

    def _is_under_way(self):
        events = self.history.read()
        assert not (errors := select(events, "error")), errors[0].text
        holders = {(checker.duty_of(event.name), event.client) for event in select(events, "promise")}
        if "ledger" in self.duties:
            writes = select(events, "written")
            if len(writes) < 2 * checker.FEWEST_WRITES or len({write.client for write in writes}) < 2:
                return False
        return {duty for duty, _ in holders} >= set(self.duties)

    def holder(self):
        """The client that holds the first duty, or else the next that is held, or None."""
        recent, moment = self.history.read()[-300:], now()
        held = {checker.duty_of(term.name): term.client for term in checker.standing(checker.terms(recent), moment)}
        name = next((held[duty] for duty in self.duties if duty in held), None)
        return next((client for client in self.clients if client.name == name), None)

    def wait(self, condition, timeout):
        """Whether the condition came true. It looks seldom, to leave the cores to the clusters."""
        deadline = now() + timeout
        while not condition():
            if now() > deadline:
                return False
            time.sleep(0.2)
        return True

    def expect(self, what, condition, timeout=150):
        assert self.wait(condition, timeout), f"waited {timeout} s for {what}: see {self.folder}"

    def heal(self):
        """With no fault in force, wait for the service, which is not under test, and then time the library."""

        def clients_run():
            return {client.pid for client in self.clients} <= {e.pid for e in select(self.history.read(), "started")}

        def recovered():
            promises = select(self.history.read()[known:], "promise")
            return {checker.duty_of(each.name) for each in promises if each.at > healed_at} >= set(self.duties)

        self.expect("the clients to start", clients_run)
        self.expect("the service to recover", self.cluster.is_whole)
        self.expect("the service to stop refusing", self.nemesis.settle)
        known = len(self.history.read())
        self.history.add("healed", at=(healed_at := now()))
        self.wait(recovered, 2 * self.bound)


def seeded(service, folder, *, seed, storms, size):
    """The history of so many storms of `size` faults, with a healing after each."""
    with Trial(service, folder) as trial:
        cluster = trial.cluster
        shape = {"count": storms, "size": size, "expiry": cluster.expiry}
        for storm in schedule.storms(f"{seed} {service}", cluster.faults, cluster.losses, **shape):
            trial.nemesis.unleash(storm)
            trial.heal()
    return trial.history.read()
