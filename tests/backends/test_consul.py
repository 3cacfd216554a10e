import base64
import json
import logging
import re
import uuid

import pytest

import leaderlib
from leaderlib.clock import now
from leaderlib.contract import Claim
from tests.backends.over_http import SeveralEndpoints
from tests.backends.probes import bare, events_of, outlives, refusal, until_a_renewal_fails, watching
from tests.servers.base import ROOT
from tests.servers.consul import Consul
from tests.servers.proxy import http_reply
from tests.waiting import in_thread, until_queued

pytestmark = pytest.mark.xdist_group("consul-own")


@pytest.fixture(scope="module")
def server():
    with Consul(session_ttl_min="2s") as consul:
        yield consul


@pytest.fixture(scope="module")
def guarded():
    with Consul(acl=True) as consul:
        yield consul


@pytest.fixture(autouse=True)
def no_ambient_token(monkeypatch):
    monkeypatch.delenv("CONSUL_HTTP_TOKEN", raising=False)


@pytest.fixture
def token(guarded, namespace):
    """A token with the policy in the docs, for this test's namespace."""
    rules = re.search(r"```hcl\n(.*?)```", (ROOT / "docs/backends/consul.md").read_text(), re.DOTALL)[1]
    policy = guarded.api("PUT", "acl/policy", {"Name": namespace, "Rules": rules.replace("leaderlib", namespace)})
    return guarded.api("PUT", "acl/token", {"Policies": [{"ID": policy["ID"]}]})["SecretID"]


@pytest.fixture
def stored(server, namespace):
    return lambda: server.api("GET", f"kv/{namespace}/?keys") or []


class TestConsul(SeveralEndpoints):
    kind, durable, scheme = Consul, Consul, "consul"


def test_the_stored_layout_is_pinned(server, namespace, connect_to, stored):
    with connect_to(server.url, identity="me").lock("a/b") as lease:
        entry, marker = server.api("GET", f"kv/{namespace}/?recurse")
        assert (marker["Key"], marker.get("Session")) == (f"{namespace}/lock/a%2Fb/marker", None)
        assert json.loads(base64.b64decode(marker["Value"])) == {"v": 1, "session": entry["Session"], "ttl": 15}
        assert (entry["Key"], entry["CreateIndex"]) == (f"{namespace}/lock/a%2Fb/claim", lease.token)
        assert json.loads(base64.b64decode(entry["Value"]))["identity"] == "me"
        [session] = server.api("GET", f"session/info/{entry['Session']}")
        assert (session["TTL"], session["LockDelay"], session["Behavior"]) == ("15s", 15e9, "delete")
        assert not session["NodeChecks"]
    with bare(server.url, namespace) as backend:
        session = backend.open(now() + 20).session
        backend.claim(Claim(session, "queue/x", "7", '{"id":"7"}', shared=True), None, now() + 20)
        backend.claim(guard := Claim(session, "lock/x", "8", '{"id":"8"}'), None, now() + 20)
        backend.store(guard, "v", now() + 20)
    paths = "lock/x/claim", "lock/x/marker", "lock/x/value", "queue/x/claim/7"
    assert stored() == [f"{namespace}/{path}" for path in paths]


@pytest.mark.parametrize(("asked", "granted"), [(0.5, 2), (15, 15), (600, 60)])
def test_the_ttl_lies_between_the_servers_minimum_and_the_longest_lock_delay(server, namespace, asked, granted):
    with bare(server.url, namespace, ttl=asked) as backend:
        assert backend.open(now() + 20).ttl == granted


def test_a_leader_that_has_not_replayed_its_log_does_not_end_a_session(server, namespace, monkeypatch):
    with bare(server.url, namespace, ttl=60) as backend:
        session, pipeline, unknown = backend.open(now() + 20).session, backend._api.pipeline, str(uuid.uuid4())

        def forgetful(requests, *arguments, **options):
            (reply,) = pipeline([("PUT", f"session/renew/{unknown}", None), *requests[1:]], *arguments, **options)
            return [reply._replace(body=reply.body.replace(unknown.encode(), session.encode()))]

        monkeypatch.setattr(backend._api, "pipeline", forgetful)
        with pytest.raises(leaderlib.Unavailable):
            backend.renew(session, [], now() + 20)


def test_closing_a_session_with_many_keys_leaves_no_lock_delay(server, namespace, stored):
    with bare(server.url, namespace) as backend:
        for _ in range(2):
            session = backend.open(now() + 20).session
            for number in range(150):
                backend.claim(Claim(session, f"lock/{number}", "7", '{"id":"7"}'), None, now() + 20)
            backend.close(session, now() + 20)
            assert stored() == []


@pytest.mark.parametrize("others", [0, 100, 300])
def test_a_deleted_record_is_noticed_although_the_renewal_succeeds(server, namespace, connect_to, others):
    coordinator = connect_to(server.url, ttl=6)
    lease, *kept = (coordinator.elector(f"job{number}").try_acquire() for number in range(1 + others))
    server.api("DELETE", f"kv/{namespace}/lock/job0/claim")
    assert lease.wait_for_stop(20)
    assert all(other.valid for other in kept)


def test_names_that_a_url_would_normalise_stay_apart(server, connect_to):
    holder, reader = connect_to(server.url), connect_to(server.url)
    names = ["a/b", "a//b", "a/../b", "b", "..", ".", "a%2Fb", "a?keys", "a#b", "a b"]
    tokens = [holder.elector(name).try_acquire().token for name in names]
    assert [reader.elector(name).leader().token for name in names] == tokens


def test_a_watch_survives_an_index_that_goes_backwards(namespace, connect_to):
    with Consul(durable=False) as consul, bare(consul.url, namespace) as backend:
        for _ in range(100):
            consul.api("PUT", f"kv/{namespace}/lock/job/value", "x")
        woken = watching(backend, "lock/job")
        consul.daemons[0].kill()
        consul.daemons[0].start()  # empty, since it keeps its data in memory
        consul.wait()
        assert woken.wait(20)
        woken.clear()
        consul.api("PUT", f"kv/{namespace}/lock/job/value", "y")
        assert woken.wait(20)


def test_brief_watches_do_not_use_up_the_agents_connections(server, namespace, connect_to):
    with connect_to(server.url).lock("job"), bare(server.url, namespace) as backend:
        for _ in range(400):
            watching(backend, "lock/job")
            backend.unwatch("lock/job")
        with connect_to(server.url, connect_timeout=1).lock("other") as lease:
            assert lease.valid


def test_the_policy_in_the_docs_is_enough(guarded, token, namespace, connect_to, caplog):
    caplog.set_level(logging.DEBUG, "leaderlib")
    url = f"{guarded.url}?token={token}"
    with bare(url, namespace) as backend:
        woken = watching(backend, "lock/job")
        with connect_to(url) as coordinator, coordinator.lock("job") as lease:
            assert woken.wait(20)
            outlives(lease, 1)
        assert backend.diagnose(now() + 20)
    assert token not in caplog.text


def test_the_token_in_the_url_beats_the_one_in_the_environment(guarded, token, connect_to, monkeypatch):
    for ambient, query in (token, ""), ("wrong", f"?token={token}"):
        monkeypatch.setenv("CONSUL_HTTP_TOKEN", ambient)
        with connect_to(guarded.url + query).lock("job") as lease:
            assert lease.valid


def test_a_denial_is_never_taken_for_a_lost_race_or_a_free_name(guarded, token, connect_to):
    url = f"{guarded.url}?token={token}"
    assert 'key_prefix "other/"' in refusal(url, token, namespace="other")
    assert "session_prefix" in refusal(guarded.url)
    wrong = token[::-1]
    assert "does not know the ACL token" in refusal(f"{guarded.url}?token={wrong}", wrong)
    with pytest.raises(leaderlib.ConfigError, match="denied permission"):
        connect_to(url, namespace="other").elector("job").leader()


def test_a_gateways_page_that_quotes_the_token_gives_nothing_away(server):
    token = uuid.uuid4().hex  # a legacy token may have any form
    with server.proxied() as (url, proxy):
        proxy.answer(http_reply(400, f"Blocked: X-Consul-Token: {token}"))
        assert "Blocked" in refusal(f"{url}?token={token}", token)


def test_a_token_that_is_withdrawn_for_a_while_costs_no_lease(guarded, token, connect_to):
    [listed] = [
        found
        for each in guarded.api("GET", "acl/tokens")
        if (found := guarded.api("GET", f"acl/token/{each['AccessorID']}"))["SecretID"] == token
    ]
    coordinator = connect_to(f"{guarded.url}?token={token}")
    events = events_of(coordinator)
    with coordinator.lock("job") as lease:
        guarded.api("DELETE", f"acl/token/{listed['AccessorID']}")
        until_a_renewal_fails(events)
        guarded.api("PUT", "acl/token", {"SecretID": token, "Policies": listed["Policies"]})
        outlives(lease, 1)


def test_storage_is_reported_unless_it_is_seen_to_last(server, guarded, token, namespace):
    with Consul(durable=False) as dev:
        for url, problems in (server.url, []), (dev.url, ["storage"]), (f"{guarded.url}?token={token}", ["storage"]):
            with bare(url, namespace) as backend:
                assert [finding.check for finding in backend.diagnose(now() + 20) if finding.cure] == problems


@pytest.mark.parametrize("url", ["consul://host/path", "consul://a:b@host", "consul://host?token=a%0D%0Ab:c"])
def test_a_url_that_cannot_work_is_refused_before_any_io(url):
    with pytest.raises(leaderlib.ConfigError):
        leaderlib.connect(url)


def test_a_hundred_waiters_fit_in_the_connections_of_one_address(connect_to):
    def use(coordinator):
        with coordinator, coordinator.lock("job") as lease:  # closed, since one that is idle keeps its connections
            return lease.token

    with Consul() as consul:
        first = connect_to(consul.url, ttl=60)
        with first.lock("job"):
            waiters = []
            for count in range(1, 111):
                waiters.append(in_thread(use, connect_to(consul.url, ttl=60)))
                until_queued(first, "job", count)
        assert len({waiter.result(120) for waiter in waiters}) == 110
