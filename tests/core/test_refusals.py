"""Once a coordinator has been served, no answer from the service ends a campaign."""

import contextlib
import logging
import pickle
from functools import partial

import pytest

import leaderlib
from tests.backends.probes import outlives
from tests.waiting import in_thread, until

REQUESTS = ("open", "renew", "close", "claim", "release", "read", "ids", "load", "store")
ANSWERS = [leaderlib.ConfigError("the password is wrong: mend it"), KeyError("s3cret"), RuntimeError("s3cret")]


@contextlib.contextmanager
def answering(coordinator, error, requests=REQUESTS):
    """Yields the list of requests that have failed."""
    failed, backend, over = [], coordinator._engine().service._backend, False

    def fail(request, *arguments):
        if over:
            return request(*arguments)
        failed.append(arguments)
        raise error

    for name in requests:
        setattr(backend, name, partial(fail, getattr(backend, name)))
    yield failed
    over = True


@pytest.mark.parametrize("error", ANSWERS, ids=repr)
def test_a_holder_keeps_its_lease_through_a_passing_refusal(fake, caplog, error):
    coordinator, events = fake.connect(ttl=6), []
    coordinator.on_event(events.append)
    lease = coordinator.elector("job").acquire()
    with answering(coordinator, error) as failed:
        until(lambda: len(failed) >= 3)
    outlives(lease, 1)
    (refusal,) = until(lambda: [event for event in events if event.kind == "refused"])
    errors = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert errors == [f"{refusal.reason}; trying again"]
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("error", ANSWERS, ids=repr)
def test_a_campaign_outlives_a_refusal_that_costs_its_lease(fake, error):
    coordinator, terms = fake.connect(ttl=1), []
    elector = coordinator.elector("job")
    elector.start(on_elected=terms.append)
    until(lambda: terms)
    with answering(coordinator, error) as failed:
        until(lambda: not elector.is_leader)
        failed.clear()
        until(lambda: len(failed) >= 6)
    until(lambda: elector.is_leader)
    assert terms[-1].token > terms[0].token


def test_a_waiting_lock_rides_out_a_refusal(fake):
    coordinator = fake.connect(ttl=1)
    with contextlib.ExitStack() as refusing:
        with fake.held("job"):
            waiter = in_thread(coordinator.elector("job").acquire)
            until(lambda: coordinator._engine().watches.in_use)
            failed = refusing.enter_context(answering(coordinator, ANSWERS[0]))
        until(lambda: len(failed) >= 6)
    assert waiter.result(20).name == "job"


@pytest.mark.parametrize("requests", [REQUESTS, ["claim"]], ids=["login", "rights"])
def test_a_refusal_at_first_contact_ends_the_campaign(fake, requests):
    coordinator = fake.connect()
    with answering(coordinator, ANSWERS[0], requests), pytest.raises(leaderlib.ConfigError, match="password"):
        coordinator.elector("job").run(print)


def test_an_odd_answer_at_first_contact_fails_a_call_but_ends_no_campaign(fake):
    coordinator = fake.connect()
    with answering(coordinator, KeyError()) as failed:
        with pytest.raises(leaderlib.ConfigError, match="KeyError"):
            coordinator.elector("job").try_acquire()
        campaign = in_thread(coordinator.elector("job").run, lambda lease: "led")
        until(lambda: len(failed) >= 3)
    assert campaign.result(20) == "led"


def test_a_call_that_stays_refused_suits_either_handler(fake):
    coordinator = fake.connect()
    coordinator.elector("job").leader()
    with answering(coordinator, ANSWERS[0]), pytest.raises(leaderlib.ConfigError, match="password") as caught:
        coordinator.elector("job").try_acquire()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), leaderlib.Unavailable)
