"""What `leaderlib doctor` says of an etcd cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from leaderlib.clock import now
from leaderlib.contract import Finding
from leaderlib.errors import LeaderlibError

from .api import ALARM_CURE, EtcdApi
from .kv import encode


def diagnose(api: EtcdApi, deadline: float) -> Iterator[Finding]:
    status = api.call("maintenance/status", {}, deadline)
    yield Finding("version", f"etcd {status['version']}")
    members, listed = len(api.call("cluster/member/list", {}, deadline)["members"]), len(api.endpoints)
    foreign = "list each member of one cluster once: another cluster would grant the same names"
    yield Finding("members", f"{members}, and the URL lists {listed}", foreign if listed > members else "")
    alarms = "; ".join(status.get("errors", ()))
    yield Finding("alarms", alarms or "none", ALARM_CURE if alarms else "")
    if 1 < listed <= members:
        yield _agreement(api, deadline)


def _agreement(api: EtcdApi, deadline: float) -> Finding:
    """The revisions of linearizable reads never fall, whichever members answer, unless one has other data."""
    probe = {"key": encode(f"/{api.namespace}/")}
    with contextlib.ExitStack() as stack:
        members = [api.only(endpoint) for endpoint in api.endpoints]
        for member in members:
            stack.callback(member.http.disconnect)
        give_up_at = (now() + deadline) / 2
        try:
            revisions = [int(each.call("kv/range", probe, give_up_at)["header"]["revision"]) for each in members * 2]
        except LeaderlibError as error:
            return Finding("agreement", f"unknown: {error}", "run doctor again when every member serves")
    if revisions == sorted(revisions):
        return Finding("agreement", "the members are at the same revision")
    result = ", ".join(f"{endpoint} is at {at}" for endpoint, at in zip(api.endpoints, revisions, strict=False))
    return Finding("agreement", result, "replace the member that differs: until then a name can have two holders")
