"""TLS in memory, so that the socket's own calls need not release the GIL. OpenSSL's still do, but for microseconds."""

from __future__ import annotations

import contextlib
import ssl

RECORD = 16384


class Tls:
    """The client's end of one connection. It does no I/O, and is for one thread at a time."""

    def __init__(self, context: ssl.SSLContext, server_name: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        self.established = False
        self.ended = False
        """Whether the server has said that it will send no more."""

    def shake_hands(self, received: bytes | None) -> bytes:
        """Take in what the server has sent, or b"" if it has hung up, and return what to send to it."""
        if received:
            self._incoming.write(received)
        elif received is not None:
            self._incoming.write_eof()
        with contextlib.suppress(ssl.SSLWantReadError):
            self._ssl.do_handshake()
            self.established = True
        return self._outgoing.read()

    def encrypt(self, data: bytes) -> bytes:
        while data:
            data = data[self._ssl.write(data) :]
        return self._outgoing.read()

    def decrypt(self, received: bytes) -> bytes:
        """All of the whole records, so that nothing stays here unseen by `poll`."""
        self._incoming.write(received)
        data = b""
        with contextlib.suppress(ssl.SSLWantReadError):
            while self._incoming.pending and not self.ended:
                try:
                    record = self._ssl.read(RECORD)
                except ssl.SSLZeroReturnError:
                    record = b""
                data, self.ended = data + record, not record
        return data
