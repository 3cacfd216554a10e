import sqlite3

from tests.faults.clusters.base import PATIENCE, Cluster
from tests.faults.schedule import CLIENT
from tests.servers import embedded


class SQLite(Cluster, embedded.SQLite):
    size = 0
    faults = (*CLIENT, "refuse writes")
    _writer = None

    def refuse_writes(self, on):
        """Another program keeps a write transaction open."""
        if self._writer:
            self._writer.close()
        if on:
            self._writer = sqlite3.connect(self.url.removeprefix("sqlite:///"), timeout=PATIENCE)
            self._writer.execute("BEGIN IMMEDIATE")
