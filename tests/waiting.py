import contextlib
import threading
import time
from concurrent.futures import Future

from leaderlib.clock import now


def until(condition, timeout=20):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still {value!r} after {timeout} s"
        time.sleep(0.01)
    return value


def in_thread(function, *arguments):
    """A future of the call, on a thread that cannot keep a failed test from ending."""
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


@contextlib.contextmanager
def stopwatch():
    """Yields a function that gives the seconds so far, less those in which the machine did not run this process."""
    lock, done = threading.Lock(), threading.Event()
    elapsed, ticked = 0, now()

    def tick():
        nonlocal elapsed, ticked
        with lock:
            before, ticked = ticked, now()
            elapsed += min(ticked - before, 0.1)
            return elapsed

    def keep_ticking():
        while not done.wait(0.02):
            tick()

    in_thread(keep_ticking)
    try:
        yield tick
    finally:
        done.set()


def records(coordinator, key):
    """The ids that stand under a key of the stored format."""
    return coordinator._engine().service._backend.ids(key, now() + 10)


def until_queued(coordinator, name, count=1):
    until(lambda: len(records(coordinator, f"queue/{name}")) == count, 60)


def remembered(coordinator):
    """What the core still has of waiters and leases."""
    engine = coordinator._engine()
    ledgers = [session.ledger for session in engine.sessions.all()]
    queues = engine.waiting.queues
    tables = [queues._leases, queues._tickets, queues._ticket_of, engine.watches._wakeups]
    tables += [ledger.wanted for ledger in ledgers]
    # A request that got no answer may still land, so its claim is rightly remembered.
    tables += [[claim for claim in list(ledger.orphans.values()) if not claim.unanswered] for ledger in ledgers]
    return [entry for table in tables for entry in list(table)]


def waiting_here(coordinator):
    """How many of its threads and tasks have a ticket."""
    return sum(bool(ticket.claim) for ticket in list(coordinator._engine().waiting.queues._ticket_of.values()))
