"""What a later release or a stranger has stored is never overwritten, taken for absent, or acted on."""

import json
import time

import pytest

import leaderlib
from leaderlib import operations
from leaderlib.contract import Claim
from tests.conformance.test_contract import soon
from tests.conformance.test_formats import LATER, Stranger
from tests.waiting import in_thread, until, until_queued

pytestmark = pytest.mark.on("memory")


@pytest.fixture
def stranger(service, namespace):
    with Stranger(service.url, namespace) as made:
        yield made


def idle(partition, lease):
    lease.wait_for_stop()


def assignment(**changes):
    fields = {"v": 1, "epoch": 1, "version": 1, "controller": "a", "replicas": 1, "members": {"a": "01"}}
    return json.dumps(fields | {"names": ["a"], "partitions": [0]} | changes)


BAD_ASSIGNMENTS = {
    "a later format": assignment(v=2),
    "a later layout": LATER,
    "not JSON": "<html>",
    "nested too deeply": "[" * 100_000,
    "no fields": '{"v":1}',
    "no epoch": assignment(epoch=None),
    "members of another type": assignment(members=["a"]),
    "an unknown name": assignment(partitions=[1]),
    "a negative index": assignment(partitions=[-1]),
    "a short row": assignment(partitions=[[0, [0]]]),
    "a term of another type": assignment(partitions=[[0, [0], [0], "1"]]),
}


@pytest.mark.parametrize("kind", BAD_ASSIGNMENTS)
def test_nobody_leads_by_an_unreadable_assignment_until_it_is_mended(connect, stranger, caplog, kind):
    stranger.store("controller/orders", BAD_ASSIGNMENTS[kind])
    coordinator, led, events = connect(), [], []
    coordinator.on_event(events.append)
    orders = coordinator.partitions("orders", count=1)
    orders.start(lambda partition, lease: led.append(lease))
    until(lambda: led or "refused" in [event.kind for event in events])
    assert (led, stranger.load("controller/orders")) == ([], BAD_ASSIGNMENTS[kind])
    assert ("upgrade" if "later" in kind else "use a new name") in caplog.text
    with pytest.raises(leaderlib.ConfigError, match="cannot be read"):
        orders.assignment()
    stranger.store("controller/orders", assignment())
    until(lambda: led)


def test_members_leave_when_a_later_controller_has_stored_its_assignment(connect, stranger, caplog):
    leases = []
    orders = connect().partitions("orders", count=2)
    running = in_thread(orders.run, lambda partition, lease: leases.append(lease))
    until(lambda: len(leases) == 2)
    (controller,) = stranger.ids("controller/orders")  # under its guard, so that it need not be deposed first
    assert stranger.backend.store(Claim("", "controller/orders", controller), assignment(v=2, epoch=2**62), soon())
    until(lambda: "upgrade" in caplog.text)
    assert [lease.valid for lease in leases] == [False, False]
    until(lambda: stranger.ids("roster/orders") == stranger.ids("controller/orders") == [])
    assert stranger.load("controller/orders") == assignment(v=2, epoch=2**62)
    orders.stop()
    assert running.result(20) is None


def test_a_member_stays_out_while_it_cannot_read_the_oldest_one(connect, stranger, caplog):
    oldest = stranger.put("roster/orders", v=2, process="01", count=1, replicas=1, shared=True)
    led = []
    connect().partitions("orders", count=1).start(lambda partition, lease: led.append(lease))
    until(lambda: "run the same release" in caplog.text or stranger.load("controller/orders"))
    assert (led, stranger.load("controller/orders")) == ([], None)
    stranger.release(oldest)
    until(lambda: led)


def test_a_controller_passes_over_members_and_reports_that_it_cannot_read(connect, stranger):
    orders = connect(identity="a").partitions("orders", count=2)
    orders.start(idle)
    process = until(lambda: orders.assignment().members)["a"]
    for fields in {"v": 2, "process": "02"}, {}, {"process": ["02"]}, {"process": "02", "identity": {}}:
        stranger.put("roster/orders", shared=True, count=2, replicas=1, **fields)
    report = {"process": process, "version": 9, "terms": {}}
    for fields in {"process": []}, {"version": None}, {"terms": {"x": 1}}, {"failures": {"0": "3"}}, {"terms": 7}:
        stranger.put("reports/orders", shared=True, **report | fields)
    stranger.put("reports/orders", shared=True, **report, v=2, failures={"0": 3, "1": 3})
    connect(identity="b").partitions("orders", count=2).start(idle)
    until(lambda: {placement.leader for placement in orders.assignment()} == {"a", "b"})
    assert (orders.assignment().members.keys(), orders.assignment().controller) == ({"a", "b"}, "a")


@pytest.mark.parametrize("fields", [{"v": 2, "priority": 0}, {"v": None, "priority": 0}, {"priority": False}], ids=str)
def test_a_holder_whose_priority_cannot_be_read_is_not_preempted(connect, stranger, fields):
    holder = stranger.put("lock/x", **fields)
    coordinator = connect()
    waiting = in_thread(coordinator.elector("x", priority=9).acquire)
    until_queued(coordinator, "x")
    time.sleep(0.3)
    assert stranger.ids("requests/all") == []
    stranger.release(holder)
    assert waiting.result(20).valid


def test_a_value_in_a_later_format_is_not_passed_on(connect, stranger):
    stranger.put("lock/x", v=2, value="encrypted")
    stranger.put("members/x", shared=True, identity=7, value=["10.0.0.5"])
    coordinator = connect()
    assert coordinator.elector("x").leader()[::2] == ("later", "")
    assert [member[::2] for member in coordinator.group("x").members()] == [("unknown", "")]


def wait_behind(coordinator):
    with coordinator.lock("mine"), coordinator.lock("theirs"):
        return True


BAD_WAITS = [
    {"wanted": 7},
    {"wanted": [[]]},
    {"wants": 7},
    {"wants": "lock/\ud800"},
    {"wants": "lock/mine", "holds": 7},
    {"wants": "lock/mine", "holds": [{}]},
]


def test_a_deadlock_is_found_among_waits_that_cannot_be_read(connect, stranger):
    for fields in BAD_WAITS:
        stranger.put("waits/all", shared=True, **fields)
    theirs = stranger.put("lock/theirs")
    stranger.put("waits/all", shared=True, wants="lock/mine", holds=[theirs.id])
    with pytest.raises(leaderlib.Deadlock):
        in_thread(wait_behind, connect()).result(20)


@pytest.mark.parametrize("changes", [{"v": 2}, {"wants": None}, {"joined": "first"}, {"identity": None}], ids=str)
def test_a_wait_that_cannot_be_read_proves_no_deadlock(connect, stranger, caplog, changes):
    theirs = stranger.put("lock/theirs")
    stranger.put("waits/all", shared=True, wants="lock/mine", holds=[])  # so that our own wait is described
    stranger.put("waits/all", shared=True, **{"wants": "lock/mine", "holds": [theirs.id]} | changes)
    waiting = in_thread(wait_behind, connect())
    until(lambda: len(stranger.ids("waits/all")) == 4 or waiting.done() or "Traceback" in caplog.text)
    time.sleep(0.4)
    stranger.release(theirs)
    assert waiting.result(20)
    assert "Traceback" not in caplog.text


def test_a_server_runs_nothing_by_a_later_history_and_says_to_upgrade(connect, stranger, caplog):
    stranger.store("lock/job", LATER)
    runs = []
    job = connect().scheduled("job", every=0.05)(lambda: runs.append(1))
    serving = in_thread(job.serve)
    until(lambda: "upgrade" in caplog.text or runs)
    job.stop()
    assert (serving.result(20), runs, stranger.load("lock/job")) == (None, [], LATER)


@pytest.mark.parametrize(("value", "cure"), [(LATER, "upgrade"), ("<html>", "delete")])
def test_the_doctor_leaves_a_probe_that_it_cannot_read(connect, stranger, value, cure):
    stranger.store("doctor/probe", value)
    findings = {finding.check: finding for finding in operations.diagnose(connect())}
    assert cure in findings["rights"].cure
    assert stranger.load("doctor/probe") == value
