"""A loopback TCP proxy that misbehaves on request."""

import contextlib
import queue
import socket
import threading
import time


def http_reply(status, body, kind="text/html"):
    return f"HTTP/1.1 {status} Status\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


class Straggler:
    """One write of a client, which is overtaken by all that it sends on other connections."""

    def __init__(self):
        self.caught, self.freed, self.answered = threading.Event(), threading.Event(), threading.Event()

    def land(self):
        """Deliver it, and give the server time to act on it."""
        self.freed.set()
        if self.caught.is_set():
            self.answered.wait(2)


class Proxy:
    """Bytes that `hold` stops are delivered after `heal`, as TCP would retransmit them after a partition."""

    def __init__(self, delay=0):
        self.delay = delay
        """Seconds added to each direction."""
        self.requests = 0
        """How many times a client has written."""
        self._open = {"requests": threading.Event(), "replies": threading.Event()}
        self._listeners = []
        self._answer = None
        self._due = {}
        self._stragglers = {}
        self._sockets = set()
        self.heal()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for listener in self._listeners:
            _shut(listener)
        self.reset()
        self.heal()
        for straggler in list(self._stragglers.values()):
            straggler.freed.set()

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

    def answer(self, reply):
        """Like a broken gateway: meet each request with these bytes, until `heal`. Only HTTP is kept alive."""
        self._answer = reply

    def delay_one(self, number):
        """Keep back the `number`th write from now on, counting from 1, with the rest of its connection."""
        straggler = Straggler()
        self._due = {self.requests + number: straggler}
        return straggler

    def heal(self):
        self._answer = None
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
                if direction == "requests":
                    self.requests += 1
                    if reply := self._answer:
                        source.sendall(reply * max(data.count(b" HTTP/1.1\r\n"), 1))
                        if b" HTTP/1.1\r\n" in data:
                            continue
                        break
                    if (straggler := self._due.pop(self.requests, None)) and not straggler.freed.is_set():
                        self._stragglers[sink] = straggler
                        straggler.caught.set()
                        straggler.freed.wait()
                        line.put((0, data))
                        straggler.answered.wait(2)  # a server may drop the request of a client that has hung up
                        continue
                elif straggler := self._stragglers.get(source):
                    straggler.answered.set()
                line.put((time.monotonic() + self.delay, data))
        if direction == "replies" and (straggler := self._stragglers.get(source)):
            straggler.answered.set()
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
