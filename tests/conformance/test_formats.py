"""What a later release has stored is never overwritten or taken as free."""

import json
import threading
import uuid

import pytest

import leaderlib
from leaderlib.contract import Claim
from tests.conformance.test_contract import Client, soon
from tests.waiting import in_thread, until

LATER = '{"v":2,"kept":["in another way"]}'


class Stranger(Client):
    """Another release, which stores whatever it likes. Its session is renewed until the block ends."""

    def __enter__(self):
        self._claims, self._done = [], threading.Event()
        self._renewing = in_thread(self._renew)
        return self

    def __exit__(self, *_):
        self._done.set()
        self._renewing.result()
        self.backend.close(self.session, soon())
        self.backend.disconnect()

    def _renew(self):
        while not self._done.wait(2):
            self.backend.renew(self.session, self._claims.copy(), soon())

    def put(self, key, *, shared=False, **fields):
        id = uuid.uuid4().hex
        data = json.dumps({"id": id, "v": 1, "identity": "later"} | fields, separators=(",", ":"))
        claim = Claim(self.session, key, id, data, shared=shared)
        until(lambda: self.claim(claim) and claim.token)
        self._claims.append(claim)
        return claim

    def release(self, claim):
        self._claims.remove(claim)
        self.backend.release(claim, soon())

    def store(self, key, value):
        guard = self.put(key)
        assert self.backend.store(guard, value, soon())
        self.release(guard)

    def load(self, key):
        return self.backend.load(key, soon())


@pytest.fixture
def stranger(service, namespace):
    with Stranger(service.url, namespace) as made:
        yield made


def test_a_later_record_is_a_holder_that_nobody_takes_or_preempts(connect, stranger):
    holder = stranger.put("lock/x", v=2, priority=0, value="in another encoding")
    coordinator = connect()
    with pytest.raises(leaderlib.Busy) as busy, coordinator.lock("x", timeout=0):
        pass
    assert busy.value.holder == ("later", holder.token, "")
    waiting = in_thread(coordinator.elector("x", priority=9).acquire)
    until(lambda: stranger.ids("next/x"))
    with pytest.raises(TimeoutError):
        waiting.result(0.3)
    assert (stranger.ids("lock/x"), stranger.ids("requests/all")) == ([holder.id], [])
    stranger.release(holder)
    assert waiting.result(30).token > holder.token


def test_a_later_value_is_never_overwritten(connect, stranger, caplog):
    keys = "lock/x", "controller/x"
    for key in keys:
        stranger.store(key, LATER)
    coordinator, work = connect(), []
    job = coordinator.scheduled("x", every="100000h")(lambda: work.append("ran"))
    for call in job, job.reset:
        with pytest.raises(leaderlib.ConfigError, match="upgrade"):
            call()
    with coordinator.lock("x"):
        pass
    partitions = coordinator.partitions("x", count=1)
    partitions.start(lambda partition, lease: work.append("led"))
    until(lambda: "upgrade" in caplog.text or work)
    partitions.stop()
    assert (work, [stranger.load(key) for key in keys]) == ([], [LATER, LATER])
