"""One PostgreSQL connection with a deadline on every step, which psycopg's own `Connection` does not offer."""

from __future__ import annotations

import os
import select
import sys
from contextlib import suppress
from functools import partial

import psycopg
from psycopg import pq

from leaderlib.clock import note_progress, now
from leaderlib.url import Endpoint

from ..transport.sockets import quick_replies, wait_for
from ..transport.syscalls import c_function, readable

Row = tuple[str, ...]

# psycopg releases the GIL around these two, which never wait, and a reply takes a dozen calls of the second.
_LIBRARY = None if pq.__impl__ == "python" else sys.modules[pq.PGconn.__module__].__file__
_send_query = c_function(_LIBRARY, "PQsendQuery", "int", "void_p", "char_p") if _LIBRARY else None
_is_busy = c_function(_LIBRARY, "PQisBusy", "int", "void_p") if _LIBRARY else None


class Connection:
    """For one thread at a time. Raises psycopg's errors, or TimeoutError, after which it is only fit to be closed."""

    def __init__(self, endpoint: Endpoint, conninfo: str, deadline: float) -> None:
        self.endpoint = endpoint
        self._unconfirmed: list[bool] = []
        self._pq = pq.PGconn.connect_start(conninfo.encode())
        try:
            status: int = pq.PollingStatus.WRITING
            while status != pq.PollingStatus.OK:
                if self._pq.status == pq.ConnStatus.BAD:
                    raise psycopg.OperationalError(self._pq.error_message.decode(errors="replace"))
                self._await(select.POLLIN if status == pq.PollingStatus.READING else select.POLLOUT, deadline)
                status = self._pq.connect_poll()
            self._pq.nonblocking = 1
            self._pq.notice_handler = partial(_note_unconfirmed, self._unconfirmed)
            self._escape = pq.Escaping(self._pq).escape_literal
            self.socket = self._pq.socket
            ((standby, pid),) = self.run("SELECT pg_is_in_recovery(), pg_backend_pid()", deadline)[0]
        except BaseException:
            self.close()
            raise
        self.standby = standby == "t"
        self.pooled = int(pid) != self._pq.backend_pid
        """Whether a pooler stands in between, which greets its clients with a process id of its own making."""

    def run(self, script: str, deadline: float, **parameters: object) -> list[list[Row]]:
        """Send several statements as one message, and return each set of rows, with "" for null.

        The server runs them all without hearing from us again, so a frozen client holds no lock. Nothing is prepared,
        which suits a pooler.
        """
        literals = {
            name.encode(): b"NULL" if value is None else self._escape(str(value).encode())
            for name, value in parameters.items()
        }
        query, pointer = script.encode() % literals if literals else script.encode(), self._pq.pgconn_ptr
        if not _send_query:
            self._pq.send_query(query)
        elif not _send_query(pointer, query):
            raise psycopg.OperationalError(self._pq.error_message.decode(errors="replace"))
        note_progress(deadline)
        sent_at = now()
        while self._pq.flush():
            self._await(select.POLLIN | select.POLLOUT, deadline)
            self._pq.consume_input()
        answers, failure = [], None
        while True:
            while _is_busy(pointer) if _is_busy else self._pq.is_busy():
                if not quick_replies([self.socket], sent_at, deadline):
                    self._await(select.POLLIN, deadline)
                self._pq.consume_input()
            if not (result := self._pq.get_result()):
                break
            if result.status == pq.ExecStatus.TUPLES_OK:
                answers.append(_rows(result))
            elif result.status == pq.ExecStatus.FATAL_ERROR:
                failure = failure or result
        if failure:
            raise _error(failure)
        if self._unconfirmed:
            raise psycopg.OperationalError("the wait for its synchronous standby was cancelled")
        return answers

    def notifications(self) -> list[tuple[str, str]]:
        """The channel and payload of each that has arrived."""
        self._pq.consume_input()
        return [(note.relname.decode(), note.extra.decode()) for note in iter(self._pq.notifies, None)]

    @property
    def hung_up(self) -> bool:
        """An idle connection has something to read only when the server has closed it."""
        return bool(readable([self.socket]))

    def close(self) -> None:
        self._pq.finish()

    def forget(self) -> None:
        """In a forked child: drop this process's copy of the socket. psycopg never closes another process's."""
        with suppress(OSError, psycopg.Error):
            os.close(self._pq.socket)

    def _await(self, events: int, deadline: float) -> None:
        wait_for(self._pq.socket, events, deadline)


def _rows(result: pq.abc.PGresult) -> list[Row]:
    columns = range(result.nfields)
    return [tuple((result.get_value(row, n) or b"").decode() for n in columns) for row in range(result.ntuples)]


def _note_unconfirmed(notes: list[bool], notice: pq.abc.PGresult) -> None:
    # A commit that no standby has confirmed succeeds with a warning. Its code is generic, and its text translated.
    if notice.error_field(pq.DiagnosticField.SOURCE_FUNCTION) == b"SyncRepWaitForLSN":
        notes.append(True)


def _error(result: pq.abc.PGresult) -> psycopg.Error:
    # Only the primary message: the others quote the statement, with the session's id and the user's value.
    message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    state = result.error_field(pq.DiagnosticField.SQLSTATE) or b""
    try:
        return psycopg.errors.lookup(state.decode())(message.decode(errors="replace"))
    except KeyError:
        return psycopg.OperationalError(message.decode(errors="replace"))
