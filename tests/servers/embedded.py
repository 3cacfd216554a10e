import uuid

from tests.servers.base import Service


class Memory(Service):
    lacks = frozenset({"processes", "network"})

    def start(self):
        self.url = f"memory://{uuid.uuid4().hex}"


class SQLite(Service):
    lacks = frozenset({"network"})

    def start(self):
        self.url = f"sqlite:///{self.folder}/locks.db"
