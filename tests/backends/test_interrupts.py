"""Ctrl-C at every point of a call leaves no lock taken, no permit lost and no reply for the wrong request."""

import gc
import itertools
import sys

from leaderlib.backends.postgresql import pool
from leaderlib.backends.transport import http
from leaderlib.backends.transport.limit import ConcurrencyLimit
from leaderlib.clock import now
from tests.conformance.test_contract import soon
from tests.waiting import in_thread


def interruptions(action):
    """Runs `action(n)` with an interrupt at its nth chance, and yields after each, until a run gets through.

    Python looks for signals when a function starts and when a C function returns.
    """
    kept = []  # as an interactive shell keeps the traceback, so that no finalizer tidies up
    for point in itertools.count():
        chances = itertools.count()

        def interrupt(frame, event, _, point=point, chances=chances):
            starts = event == "call" and frame.f_code.co_name != "<genexpr>"  # which is also "called" to be discarded
            if (starts or event == "c_return") and next(chances) == point:
                raise KeyboardInterrupt

        try:
            gc.disable()  # a finalizer of some other test's garbage would take the interrupt, and swallow it
            sys.setprofile(interrupt)
            action(point)
            sys.setprofile(None)
        except KeyboardInterrupt as error:
            kept.append(error)
        except BaseException:
            sys.setprofile(None)
            raise
        else:
            assert next(chances) <= point, "the interrupt was swallowed"
            return
        finally:
            gc.enable()
        yield


def test_a_backend_serves_other_threads_after_an_interrupt_anywhere_in_a_call(service, client_of, monkeypatch):
    monkeypatch.setattr(http, "CONNECTIONS", 1)  # so that one lost permit shows
    monkeypatch.setattr(pool, "_SIZE", 1)
    client = client_of(service.url)
    backend, held = client.backend, client.take("lock/held")
    assert backend.store(held, "value", soon())

    def claim_and_release(number):
        claim = client.new(f"lock/{number}")
        backend.claim(claim, None, soon())
        backend.release(claim, soon())

    def look():
        return held.id in backend.renew(client.session, [held], soon()), backend.load(held.key, soon())

    for _ in interruptions(claim_and_release):
        assert in_thread(look).result(20) == (True, "value")


def test_an_interrupted_call_gives_its_permit_back():
    limit = ConcurrencyLimit(1, "a server")
    for _ in interruptions(lambda _: limit.run(now(), now)):
        assert in_thread(limit.run, now(), now).result(20)
