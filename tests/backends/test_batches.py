import threading

import pytest

from leaderlib.backends.transport import batches
from leaderlib.errors import Unavailable
from tests.conformance.test_contract import soon
from tests.waiting import in_thread, until


def together(writes, monkeypatch):
    """The futures of writes that arrive while an earlier one is under way, and the requests that they became."""
    monkeypatch.setattr(batches, "GATHERING", 60)
    requests, answer = [], threading.Event()

    def send(batch, deadline):
        requests.append(sorted(batch))
        answer.wait()
        if "lost" in batch:
            raise Unavailable("no answer")
        if "bad" in batch:
            raise ValueError
        return None if "refused" in batch else len(batch)

    writer = batches.Batches(send)
    in_thread(writer.write, "first", "first", soon())
    until(lambda: requests)
    futures = [in_thread(writer.write, write, write, soon()) for write in writes]
    until(lambda: writer._latest.writes.keys() == set(writes))
    answer.set()
    return futures, requests


def test_writes_of_the_same_moment_share_a_request(monkeypatch):
    futures, requests = together("abc", monkeypatch)
    assert [future.result() for future in futures] == [3, 3, 3]
    assert requests == [["first"], ["a", "b", "c"]]


def test_one_refusal_or_error_is_not_the_others(monkeypatch):
    (innocent, refused), _ = together(["a", "refused"], monkeypatch)
    assert (innocent.result(), refused.result()) == (1, None)
    (innocent, bad), _ = together(["a", "bad"], monkeypatch)
    assert (innocent.result(), type(bad.exception())) == (1, ValueError)


def test_a_request_with_no_answer_is_unknown_for_all_and_is_not_repeated(monkeypatch):
    futures, requests = together(["a", "lost"], monkeypatch)
    for future in futures:
        with pytest.raises(Unavailable, match="no answer"):
            future.result()
    assert len(requests) == 2
