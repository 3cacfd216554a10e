"""`status`, `watch` and `doctor`."""

import json

import pytest

from tests.conformance.test_formats import LATER, Stranger
from tests.waiting import until

pytestmark = pytest.mark.on("sqlite")

HOSTILE = "\x1b[2J[red]정산\n\x9b"


def output(child):
    text = "\n".join(iter(child.lines.get, None))
    assert child.wait() == 0, child.errors
    return text


def test_status_shows_everything_as_text(cli, connect):
    assert output(cli("status")) == "nothing is held"
    coordinator = connect(identity="me")
    lease = coordinator.elector(HOSTILE, value=HOSTILE).acquire()
    coordinator.scheduled("settlement", every="100000h")(dict)()
    orders = coordinator.partitions("orders", count=2)
    orders.start(lambda partition, lease: None)
    until(lambda: orders.assignment().epoch)
    with coordinator.group("workers").join("10.0.0.5"):
        table, report = output(cli("status")), json.loads(output(cli("status", "--json")))
    assert table.count(r"\x1b[2J[red]정산\n\x9b") == 2
    assert all(word in table for word in ("settlement", "done", "10.0.0.5", "controller me"))
    assert report["holders"] == [{"name": HOSTILE, "identity": "me", "token": lease.token, "value": HOSTILE}]
    assert [each["leader"] for each in report["partitions"][0]["assignment"]] == ["me", "me"]
    only = json.loads(output(cli("status", "settlement", "--json")))
    assert (only["holders"], only["jobs"]) == ([], report["jobs"])


def test_status_shows_what_a_later_release_has_stored_and_reset_leaves_it(cli, service, namespace):
    with Stranger(service.url, namespace) as stranger:
        for key in "lock/job", "controller/orders":
            stranger.store(key, LATER)
        stranger.put("lock/x", v=2)
        status, reset = cli("status"), cli("reset", "job")
        table = output(status)
        assert (table.count("unreadable"), status.errors.count("upgrade"), "later" in table) == (2, 2, True)
        assert (reset.wait(), stranger.load("lock/job")) == (78, LATER)


def test_watch_prints_each_change(cli, connect):
    plain, scripted = cli("watch", "job"), cli("watch", "job", "--json")
    assert (plain.line().endswith("no leader"), scripted.hear()["token"]) == (True, None)
    lease = connect(identity=HOSTILE).elector("job").acquire()
    assert plain.line().endswith(rf"\x1b[2J[red]정산\n\x9b leads with token {lease.token}")
    assert scripted.hear()["identity"] == HOSTILE


def test_the_doctor_says_how_to_cure_what_it_finds(cli):
    doctor = cli("doctor", "--json", url="etcd://127.0.0.1:1")
    (check,) = json.loads("".join(iter(doctor.lines.get, None)))["checks"]
    assert (doctor.wait(), check["verdict"]) == (69, "failed")
    assert "host and port" in check["cure"]
