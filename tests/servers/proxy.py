"""A loopback TCP proxy that misbehaves on request."""

import contextlib
import queue
import socket
import threading
import time


class Proxy:
    """Bytes that `hold` stops are delivered after `heal`, as TCP would retransmit them after a partition."""

    def __init__(self, delay=0):
        self.delay = delay
        """Seconds added to each direction."""
        self.requests = 0
        """How many times a client has written."""
        self._open = {"requests": threading.Event(), "replies": threading.Event()}
        self._listeners = []
        self._sockets = set()
        self.heal()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for listener in self._listeners:
            _shut(listener)
        self.reset()
        self.heal()

    @property
    def connections(self):
        return len(self._sockets) // 2

    def route(self, port):
        """A new port that leads to `port`."""
        listener = socket.create_server(("127.0.0.1", 0))
        self._listeners.append(listener)
        _background(self._accept, listener, port)
        return listener.getsockname()[1]

    def hold(self, *directions):
        """Stop "requests", "replies" or, by default, both, without a reset."""
        for direction in directions or self._open:
            self._open[direction].clear()

    def heal(self):
        for gate in self._open.values():
            gate.set()

    def reset(self):
        """Drop every connection, with whatever it was holding."""
        for connection in list(self._sockets):
            _shut(connection)

    def _accept(self, listener, port):
        with listener, contextlib.suppress(OSError):
            while True:
                _background(self._serve, listener.accept()[0], port)

    def _serve(self, client, port):
        with client, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {client, server}
            replies = _background(self._carry, server, client, "replies")
            self._carry(client, server, "requests")
            replies.join()
            self._sockets -= {client, server}

    def _carry(self, source, sink, direction):
        line = queue.SimpleQueue()
        sender = _background(self._deliver, line, sink, direction)
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.requests += direction == "requests"
                line.put((time.monotonic() + self.delay, data))
        line.put(None)
        sender.join()

    def _deliver(self, line, sink, direction):
        with contextlib.suppress(OSError):
            for due, data in iter(line.get, None):
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                self._open[direction].wait()
                sink.sendall(data)
        self._open[direction].wait()
        _shut(sink)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True, name="proxy")
    thread.start()
    return thread
