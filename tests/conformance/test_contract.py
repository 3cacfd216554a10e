"""The backend contract itself, with no core above it."""

import itertools
import json
import threading
import time
import uuid

import pytest

from leaderlib.clock import now
from leaderlib.contract import Claim, NotYet, SessionGone
from leaderlib.schemes import backend_for
from leaderlib.url import Url
from tests.waiting import until


def soon():
    return now() + 10


class Client:
    """A backend with one session."""

    def __init__(self, url, namespace):
        self.backend = backend_for(Url(url))
        self.backend.bind(namespace, 20)
        self.session = self.backend.open(soon()).session

    def new(self, key, *, shared=False, value=""):
        id = uuid.uuid4().hex
        data = json.dumps({"id": id, "value": value}, separators=(",", ":"))
        return Claim(self.session, key, id, data, shared=shared)

    def claim(self, claim, unless=None):
        while True:
            try:
                record = self.backend.claim(claim, unless, soon())
            except NotYet as delay:
                time.sleep(min(delay.seconds, 1))
                self.backend.renew(self.session, [], soon())
            else:
                if record and record.id == claim.id:
                    claim.token = record.token
                return record

    def take(self, key, **options):
        claim = self.new(key, **options)
        assert self.claim(claim).id == claim.id
        return claim

    def ids(self, key):
        return sorted(record.id for record in self.backend.read(key, soon()))


@pytest.fixture
def client(service, namespace):
    made = []

    def make(namespace=namespace):
        made.append(Client(service.url, namespace))
        return made[-1]

    yield make
    for each in made:
        each.backend.close(each.session, soon())
        each.backend.disconnect()


def test_a_repeated_claim_returns_the_same_record(client):
    a = client()
    for shared in False, True:
        claim = a.new(f"lock/{shared}", shared=shared)
        first = a.claim(claim)
        assert first[:3] == a.claim(claim)[:3] == (claim.id, claim.token, claim.data)


def test_a_second_claim_of_the_same_session_loses(client):
    a = client()
    first = a.take("lock/x")
    assert a.claim(a.new("lock/x"))[:3] == (first.id, first.token, first.data)


def test_a_repeated_release_leaves_the_successor(client):
    a = client()
    first = a.take("lock/x")
    a.backend.release(first, soon())
    second = a.take("lock/x")
    a.backend.release(first, soon())
    a.backend.release(Claim(a.session, first.key, first.id), soon())
    assert a.ids("lock/x") == [second.id]
    assert second.token > first.token


def test_a_record_of_another_session_can_be_released_by_its_id(client):
    a, b = client(), client()
    claims = [a.take("next/x"), a.take("queue/x", shared=True), kept := a.take("lock/x")]
    for claim in claims[:2]:
        b.backend.release(Claim(b.session, claim.key, claim.id, shared=claim.shared), soon())
        assert a.ids(claim.key) == []
    assert set(a.backend.renew(a.session, claims, soon())) == {kept.id}


def test_unless_refuses_a_free_key_but_hides_no_holder(client):
    a = client()
    blocker = a.take("next/x")
    assert a.claim(a.new("lock/x"), unless="next/x") is None
    assert a.ids("lock/x") == []
    holder = a.take("lock/x")
    assert a.claim(a.new("lock/x"), unless="next/x").id == holder.id
    assert a.claim(holder, unless="next/x").id == holder.id
    for claim in blocker, holder:
        a.backend.release(claim, soon())
    last = a.new("lock/x")
    assert a.claim(last, unless="next/x").id == last.id


def test_shared_claims_stand_side_by_side(client):
    a, b = client(), client()
    claims = [each.take("members/x", shared=True) for each in (a, b, a)]
    assert a.ids("members/x") == sorted(b.backend.ids("members/x", soon())) == sorted(claim.id for claim in claims)
    assert all(first.token < second.token for first, second in itertools.pairwise(claims))


def test_another_client_can_close_a_session(client):
    a, b = client(), client()
    held = a.take("lock/x")
    a.take("members/x", shared=True)
    for _ in range(2):
        b.backend.close(a.session, soon())
    assert b.ids("lock/x") == b.ids("members/x") == []
    successor = b.new("lock/x")
    assert b.backend.claim(successor, None, soon()).token > held.token

    def renewal_fails():
        try:
            return held.id not in a.backend.renew(a.session, [held], soon())
        except SessionGone:
            return True

    assert renewal_fails()


def test_a_value_is_stored_only_under_a_standing_claim_and_outlives_it(client):
    a, b = client(), client()
    assert a.backend.load("lock/x", soon()) is None
    first = a.take("lock/x")
    large = json.dumps("v" * 200_000)
    assert a.backend.store(first, large, soon())
    a.backend.release(first, soon())
    assert not a.backend.store(first, '"late"', soon())
    b.take("lock/x")
    assert not a.backend.store(first, '"late"', soon())
    b.backend.close(b.session, soon())
    assert a.backend.load("lock/x", soon()) == large
    assert a.ids("lock/x") == []
    assert "lock/x" in a.backend.keys("lock", soon())


def test_keys_and_namespaces_never_collide(client, namespace):
    a, b = client(), client(namespace + "2")
    long = "lock/" + "".join(f"%{byte:02X}" for _ in range(64) for byte in uuid.uuid4().bytes)
    keys = ["lock/a", "lock/A", "lock/a%2F", "lock/a%252F", "lock/ab", "lock/%2E.", "lock/a.b", long, long + "x"]
    claims = [a.take(key, value="v" * 1000) for key in keys] + [a.take("locks/a", value="v" * 100_000)]
    b.take("lock/a")
    assert [a.ids(claim.key) for claim in claims] == [[claim.id] for claim in claims]
    assert set(a.backend.keys("lock", soon())) == set(keys)


@pytest.mark.parametrize("others", [0, 40])
def test_a_watch_wakes_once_in_place_and_on_each_change(client, others):
    a, b = client(), client()
    for number in range(others):
        b.backend.watch(f"lock/other{number}", lambda: None)
    entry = a.take("queue/x", shared=True)
    woken = {topic: threading.Event() for topic in ("lock/x", "members/x", f"queue/x/{entry.id}")}
    for topic, event in woken.items():
        b.backend.watch(topic, event.set)
    until(lambda: all(event.is_set() for event in woken.values()))

    def wakes(topic, change):
        woken[topic].clear()
        result = change()
        assert woken[topic].wait(10)
        return result

    held = wakes("lock/x", lambda: a.take("lock/x"))
    wakes("lock/x", lambda: a.backend.store(held, "1", soon()))
    wakes("lock/x", lambda: a.backend.release(held, soon()))
    wakes(f"queue/x/{entry.id}", lambda: a.backend.release(entry, soon()))
    wakes("members/x", lambda: a.take("members/x", shared=True))
    wakes("members/x", lambda: a.backend.close(a.session, soon()))
    for topic in woken:
        b.backend.unwatch(topic)
