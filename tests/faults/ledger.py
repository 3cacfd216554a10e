"""The resource that the contenders fight over: numbered lines in SQLite, behind `fence_sql`.

A holder asks once for the next free line and then counts by itself, so a stale write that got through would overwrite
its successor's. Transactions run here and not in the clients, where a frozen one would keep the database locked.
"""

import contextlib
import json
import socket
import socketserver
import sqlite3
import threading

from leaderlib import StaleToken
from leaderlib.fencing import fence_sql


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            for line in self.rfile:
                self.wfile.write(f"{json.dumps(self.server.transact(*json.loads(line)))}\n".encode())


class Ledger(socketserver.ThreadingUnixStreamServer):
    """On a Unix socket, which no partition cuts: a holder that has lost the service can still write."""

    daemon_threads = True

    def __init__(self, path, history):
        super().__init__(str(path), _Handler)
        self._history = history
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute("CREATE TABLE ledger (line INTEGER PRIMARY KEY, token)")
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def transact(self, token, line):
        """The next free line, or None for a stale token."""
        with self._lock, contextlib.suppress(StaleToken), self._database as database:
            fence_sql(database, "ledger", token)
            if line is not None:
                database.execute("INSERT OR REPLACE INTO ledger VALUES (?, ?)", (line, token))
            self._history.add("accepted", token=token, line=line)
            return database.execute("SELECT coalesce(max(line), 0) + 1 FROM ledger").fetchone()[0]
        return None

    def audit(self):
        with self._lock:
            self._history.add("ledger", lines=self._database.execute("SELECT line, token FROM ledger").fetchall())


class Pen:
    """A client's connection to the ledger."""

    def __init__(self, path):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(path))
        self._stream = connection.makefile("rw")

    def write(self, token, line=None):
        """Raises StaleToken. Returns the next free line, and writes nothing without a `line`."""
        print(json.dumps([token, line]), file=self._stream, flush=True)
        if (free := json.loads(self._stream.readline())) is None:
            raise StaleToken(f"the ledger refused the token {token}")
        return free
