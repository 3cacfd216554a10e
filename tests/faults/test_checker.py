"""Each rule, on a history that is sound but for one event."""

import pytest

from tests.faults import checker, report, schedule, timeline
from tests.faults.history import Event


def promise(at, pid, token, until, name="ledger"):
    lease = {"term": token, "name": name, "token": token, "until": until}
    return Event(at=at, kind="promise", client=f"c{pid}", pid=pid, process=pid, **lease)


def ran(at, token, attempt):
    return Event(at=at, kind="ran", client="c1", name="job#0", slot=100, token=token, attempt=attempt)


def fault(at, **fields):
    plain = {"number": 1, "fault": "kill client", "victims": ["c1"], "skew": 0, "loses_history": False}
    return Event(at=at, kind="fault", **plain | fields)


def ended(at, process, config_error=True):
    why = {"text": "", "config_error": config_error, "running_at": at}
    return Event(at=at, kind="ended", client=f"c{process}", process=process, campaign="run", **why)


def turned_away(at, process):
    return Event(at=at, kind="turned away", client=f"c{process}", process=process, text="")


SOUND = [
    Event(at=0, kind="setup", service="redis", duties=["ledger"], bound=5, attempts=3),
    *(Event(at=0, kind="started", client=f"c{pid}", pid=pid) for pid in (1, 2)),
    promise(1, pid=1, token=10, until=3),
    *(Event(at=2, kind="accepted", token=10, line=line) for line in range(10)),
    *(Event(at=2, kind="written", client="c1", token=10, line=line) for line in range(10)),
    ran(2, token=11, attempt=1),
    fault(4),
    Event(at=10, kind="healed"),
    promise(11, pid=2, token=20, until=13),
    Event(at=20, kind="ledger", lines=[(line, 10) for line in range(10)]),
    Event(at=20, kind="end"),
]
DONE = Event(at=3, kind="done", name="job#0", slot=100, token=11)
FUTURE_SLOT = Event(at=5, kind="future slot", client="c1")
WRONG_PASSWORD = fault(4, fault="refuse logins")


def broken_rules(*extra, without=None):
    events = sorted([*(event for event in SOUND if event.kind != without), *extra], key=lambda event: event.at)
    return {violation.rule for violation in checker.check(events)}


@pytest.mark.parametrize(
    ("rule", "extra"),
    [
        ("overlap", [promise(2.9, pid=2, token=15, until=5)]),
        ("overlap", [promise(2.5, pid=1, token=10, until=11.5), Event(at=12, kind="release", pid=1, term=10)]),
        ("token", [promise(5, pid=2, token=9, until=6)]),
        ("token", [promise(5, pid=2, token=10, until=6)]),
        ("stale write", [Event(at=5, kind="accepted", token=9, line=10)]),
        ("lost write", [Event(at=12, kind="written", client="c2", token=20, line=3)]),
        ("job", [ran(5, token=12, attempt=1)]),
        ("job", [ran(5, token=12, attempt=4)]),
        ("job", [DONE, ran(5, token=12, attempt=2)]),
        ("no leader", [Event(at=5, kind="healed")]),
        ("no leader", [Event(at=12, kind="healed"), promise(17.5, pid=1, token=30, until=19)]),
        ("error", [Event(at=5, kind="error", client="c1", text="KeyError")]),
        ("error", [FUTURE_SLOT]),
        ("error", [fault(4, fault="step server clock", skew=3600), FUTURE_SLOT]),
        ("error", [turned_away(5, process=2)]),
        ("error", [WRONG_PASSWORD, turned_away(5, process=1)]),
        ("campaign", [ended(5, process=2)]),
        ("campaign", [WRONG_PASSWORD, ended(5, process=1)]),
        ("campaign", [WRONG_PASSWORD, Event(at=3, kind="served", process=2), ended(5, process=2)]),
        ("campaign", [WRONG_PASSWORD, ended(5, process=2, config_error=False)]),
        ("campaign", [WRONG_PASSWORD, ended(15, process=3)]),
        ("campaign", [fault(4, fault="gateway 404"), ended(5, process=2)]),
    ],
)
def test_each_kind_of_violation_is_found(rule, extra):
    assert broken_rules(*extra) == {rule}


@pytest.mark.parametrize(
    "extra",
    [
        [],
        [Event(at=2.5, kind="release", pid=1, term=10), promise(2.6, pid=2, token=15, until=5)],
        [Event(at=2.5, kind="died", pid=1), promise(2.6, pid=2, token=15, until=5)],
        [ran(5, token=12, attempt=2)],
        [DONE, fault(4, loses_history=True), ran(5, token=12, attempt=1)],
        [fault(4, fault="step client clock", skew=3600), FUTURE_SLOT],
        [WRONG_PASSWORD, ended(5, process=2), turned_away(5, process=2)],
    ],
)
def test_correct_behaviour_passes(extra):
    assert broken_rules(*extra) == set()


@pytest.mark.parametrize("missing", ["fault", "healed", "promise", "written", "end"])
def test_run_with_too_little_activity_fails(missing):
    assert "inactivity" in broken_rules(without=missing)


def test_seed_fixes_the_schedule_and_faults_overlap_within_the_limit():
    def storm(seed):
        return next(schedule.storms(seed, schedule.CLIENT + schedule.LINK, count=1, size=100, expiry=4))

    faults = storm(1)
    assert faults == storm(1) != storm(2)
    in_force = [sum(other.start <= each.start < other.start + other.seconds for other in faults) for each in faults]
    assert max(in_force) == schedule.AT_ONCE


def test_no_loss_of_data_comes_with_or_after_a_step_of_a_servers_clock():
    kinds = [*schedule.CLIENT, schedule.SERVER_CLOCK, "flush"]
    storms = [
        {fault.kind for fault in each} for each in schedule.storms(1, kinds, {"flush"}, count=6, size=20, expiry=4)
    ]
    assert ["flush" in storm for storm in storms] == [True] * 4 + [False] * 2
    assert [schedule.SERVER_CLOCK in storm for storm in storms] == [False] * 4 + [True] * 2


def test_history_becomes_a_picture(tmp_path):
    timeline.draw(SOUND, [checker.Violation("overlap", 5, "")], tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").stat().st_size


def test_published_runs_add_up_and_a_repeated_one_replaces_its_figures(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- results -->\nstale\n<!-- /results -->\n")
    for seed in 1, 2, 2:
        report.Results(tmp_path / "results.jsonl").publish(report.summary(SOUND, seed), page)
    assert "| redis | 2 | 2 | 0 | 2 | 4 | 20 | 0 | 2 | 0 | 1.0 s | 5 s |" in page.read_text()
    assert "| kill client | 2 | 1 |" in page.read_text()
    assert "stale" not in page.read_text()
