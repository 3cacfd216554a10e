"""What the backends share, on servers that misbehave in ways that no real one can be asked to."""

import contextlib
import logging
import socket
import threading

import pytest

from leaderlib import ConfigError, Unavailable
from leaderlib.backends.transport.limit import ConcurrencyLimit
from leaderlib.backends.transport.watcher import Watcher
from leaderlib.clock import now
from leaderlib.url import Endpoint
from tests.backends.probes import bare, refusal
from tests.servers.base import free_port
from tests.waiting import in_thread, until

SCHEMES = ["etcd", "consul", "zookeeper", "redis", "postgresql"]


@contextlib.contextmanager
def answering(reply):
    """The address of a server that gives this reply to anything."""

    def serve():
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                while connection.recv(65536):
                    connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_thread(serve)
        yield Endpoint(*listener.getsockname())
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_resolver_that_hangs_is_given_up_at_the_deadline(scheme, monkeypatch):
    answered = threading.Event()

    def hang(*_, flags=0, **__):
        if not flags & socket.AI_NUMERICHOST:
            answered.wait(10)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", hang)
    with bare(f"{scheme}://localhost:{free_port()}", "app") as backend:
        with pytest.raises(Unavailable, match="not resolved in time"):
            backend.open(now() + 0.2)
        answered.set()


@pytest.mark.parametrize("scheme", ["etcds", "consuls", "zookeepers", "rediss"])
def test_a_server_without_tls_is_named_as_such(scheme):
    with answering(b"this is no handshake\r\n") as endpoint:
        assert f"at {endpoint} does not speak TLS" in refusal(f"{scheme}://{endpoint}")


def test_a_load_balancers_timeout_is_an_outage_of_consul_and_not_a_refusal():
    with (
        answering(b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n") as endpoint,
        bare(f"consul://{endpoint}", "app") as backend,
        pytest.raises(Unavailable),
    ):
        backend.renew("session", [], now() + 10)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_watch_does_not_raise_for_want_of_a_thread_and_the_next_one_starts(scheme, monkeypatch, caplog):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    before = set(threading.enumerate())
    with bare(f"{scheme}://127.0.0.1:{free_port()}", "app") as backend:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            backend.watch("lock/x", lambda: None)
        assert "can't start new thread" in caplog.text
        backend.unwatch("lock/x")
        backend.watch("lock/x", lambda: None)
        assert "leaderlib-watch" in {thread.name for thread in set(threading.enumerate()) - before}


def test_watches_that_are_refused_warn_once_and_keep_waking(caplog):
    def serve(_):
        raise ConfigError("no right to listen")

    watcher, wakes = Watcher(serve), []
    watcher.add("lock/x", lambda: wakes.append(now()))
    until(lambda: len(wakes) >= 3)
    watcher.stop()
    assert [record.levelno for record in caplog.records if "no right" in record.getMessage()] == [logging.WARNING]


def test_a_call_over_the_limit_waits_until_its_deadline():
    limit, started, finish = ConcurrencyLimit(1, "etcd at a:1"), threading.Event(), threading.Event()
    in_thread(limit.run, now(), lambda: started.set() or finish.wait(20))
    assert started.wait(20)
    with pytest.raises(Unavailable, match=r"^cannot reach etcd at a:1 \(no answer in time\)$"):
        limit.run(now() + 0.05, now)
    waiting = in_thread(limit.run, now() + 20, now)
    finish.set()
    assert waiting.result(10)
