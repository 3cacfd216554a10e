import base64
import json
import logging
import subprocess
import sys
import uuid

import pytest

import leaderlib
from leaderlib.backends.kubernetes import api, credentials
from leaderlib.clock import now
from leaderlib.contract import Claim, NotYet
from tests.backends.over_http import AnyServer
from tests.backends.probes import bare, events_of, outlives, refusal, until_a_renewal_fails
from tests.servers.base import free_port
from tests.servers.kubernetes import Kubernetes
from tests.servers.proxy import http_reply
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("kubernetes-own")


@pytest.fixture(scope="module")
def server():
    with Kubernetes() as kubernetes:
        yield kubernetes


@pytest.fixture
def stored(server, namespace):
    def leases():
        found = json.loads(server.kubectl("get", "leases", "--output=json"))["items"]
        return [lease for lease in found if lease["metadata"]["name"].startswith(namespace)]

    return leases


def url_of(path):
    return f"kubernetes://?kubeconfig={path}"


def abandon(server, namespace, key, *, ttl=2, shared=False):
    """Leave a claim behind, as a killed process does."""
    with bare(server.url, namespace, ttl) as backend:
        claim = Claim(backend.open(now() + 20).session, key, "dead", '{"id":"dead"}', shared=shared)
        return backend.claim(claim, None, now() + 20)


class ExpiringTokens:
    """Each token that it gives stops working when the next is given."""

    def __init__(self, server):
        self.server, self.secret = server, None

    def next(self, deliver):
        kubectl, old, self.secret = self.server.kubectl, self.secret, uuid.uuid4().hex
        kubectl("create", "secret", "generic", self.secret)
        deliver(
            kubectl("create", "token", "my-app", "--bound-object-kind=Secret", f"--bound-object-name={self.secret}")
        )
        if old:
            kubectl("delete", "secret", old)


class TestKubernetes(AnyServer):
    busy_ttl, many = 15, 100


def test_the_stored_layout_is_pinned_and_kubectl_shows_the_holder(server, connect_to):
    name = "pinned-lock-orders-42-78ad866b474fbe9f338e9615df97bb3b"
    with connect_to(server.url, namespace="pinned", identity="web-1", ttl=3).lock("Orders/42") as lease:
        assert server.kubectl("get", "lease", name, "--no-headers").split()[:2] == [name, "web-1"]
        outlives(lease)
        stored = json.loads(server.kubectl("get", "lease", name, "--output=json"))
    notes = stored["metadata"]["annotations"]
    assert set(stored["metadata"]["labels"]) == {"leaderlib/namespace", "leaderlib/key", "leaderlib/session"}
    assert (notes["leaderlib/key"], notes["leaderlib/token"]) == ("lock/Orders%2F42", str(lease.token))
    assert json.loads(notes["leaderlib/claim"])["identity"] == "web-1"
    assert stored["spec"]["leaseDurationSeconds"] == 3


def test_a_deleted_lease_is_not_brought_back_and_the_next_token_is_larger(server, connect_to, stored):
    lease = connect_to(server.url, ttl=6).elector("job").try_acquire()
    server.kubectl("delete", "lease", stored()[0]["metadata"]["name"])
    assert lease.wait_for_stop(20)
    assert stored() == []
    assert connect_to(server.url).elector("job").try_acquire().token > lease.token


def test_a_single_try_is_refused_at_once_by_a_live_holder(server, namespace, connect_to):
    with connect_to(server.url, ttl=60).lock("job") as lease, bare(server.url, namespace) as backend:
        claim = Claim(backend.open(now() + 20).session, "lock/job", "7", '{"id":"7"}')
        assert backend.claim(claim, None, now() + 20).token == lease.token


def test_an_old_record_is_taken_only_after_it_was_seen_unchanged_for_its_duration(server, namespace, connect_to):
    dead = abandon(server, namespace, "lock/job")

    def looks_abandoned():
        with bare(server.url, namespace) as newcomer:
            return newcomer.read("lock/job", now() + 20)[0].overdue

    until(looks_abandoned)
    with bare(server.url, namespace) as backend, pytest.raises(NotYet):
        backend.claim(Claim("session", "lock/job", "7", '{"id":"7"}'), None, now() + 20)
    started = now()
    assert connect_to(server.url).elector("job").try_acquire().token > dead.token
    assert now() - started >= 2


@pytest.mark.parametrize("year", [1999, 2999])
def test_a_holders_wall_clock_decides_nothing(server, namespace, connect_to, stored, year):
    abandon(server, namespace, "lock/job")
    patch = json.dumps({"spec": {"renewTime": f"{year}-01-01T00:00:00.000000Z"}})
    server.kubectl("patch", "lease", stored()[0]["metadata"]["name"], "--type=merge", f"--patch={patch}")
    started = now()
    with connect_to(server.url).lock("job", timeout=30):
        assert now() - started >= 2


def test_what_a_dead_waiter_left_is_cleared_away(server, namespace, stored):
    abandon(server, namespace, "queue/job", shared=True)
    abandon(server, namespace, "next/job")
    with bare(server.url, namespace) as backend:
        until(lambda: not (backend.ids("queue/job", now() + 20) + backend.ids("next/job", now() + 20) + stored()))


def test_a_restart_keeps_the_order_of_tokens(server, connect_to):
    with connect_to(server.url) as coordinator, coordinator.lock("job") as first:
        pass
    for daemon in server.daemons:
        daemon.kill()
    for daemon in server.daemons:
        daemon.start()
    server.wait()
    with connect_to(server.url).lock("job") as second:
        assert second.token > first.token


def test_a_pods_token_may_rotate_under_a_lease(server, connect_to, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "leaderlib")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    (tmp_path / "ca.crt").write_bytes(server.tls.ca.read_bytes())
    (tmp_path / "namespace").write_text("my-team")
    tokens, file = ExpiringTokens(server), tmp_path / "token"
    tokens.next(file.write_text)
    old = file.read_text().strip()
    with connect_to("kubernetes://").lock("job") as lease:
        tokens.next(file.write_text)
        with bare(url_of(server.kubeconfig({"token": old})), "any") as stale:

            def refused():
                try:
                    stale.load("lock/job", now() + 20)
                except leaderlib.ConfigError:
                    return True

            until(refused, timeout=60)
        outlives(lease, 1)
    assert old not in caplog.text


def test_a_credential_plugin_is_run_again_when_its_token_is_refused(server, connect_to, tmp_path):
    version = "client.authentication.k8s.io/v1"
    for name, token in ("first", "expired"), ("second", server.token):
        credential = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        (tmp_path / name).write_text(json.dumps(credential))
    script = f"cd {tmp_path}; cat first; cp second first"
    config = server.kubeconfig({"exec": {"apiVersion": version, "command": "sh", "args": ["-c", script]}})
    with connect_to(url_of(config)).lock("job") as lease:
        assert lease.valid


def test_a_passing_401_costs_no_lease(server, connect_to):
    denial = json.dumps({"kind": "Status", "message": "Unauthorized", "reason": "Unauthorized", "code": 401})
    with server.behind_gateway() as (url, proxy), connect_to(url) as coordinator:
        events = events_of(coordinator)
        with coordinator.lock("job") as lease:
            proxy.answer(http_reply(401, denial, "application/json"))
            until_a_renewal_fails(events)
            proxy.heal()
            outlives(lease, 1)


def test_a_campaign_that_begins_while_its_plugin_fails_leads_once_it_works(server, connect_to, tmp_path):
    version = "client.authentication.k8s.io/v1"
    script = f"cd {tmp_path}; echo >> runs; cat credential"
    config = server.kubeconfig({"exec": {"apiVersion": version, "command": "sh", "args": ["-c", script]}})
    elector, runs = connect_to(url_of(config)).elector("job"), tmp_path / "runs"
    elector.start(lambda _: None)
    until(lambda: runs.exists() and len(runs.read_text()) > 1)
    credential = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": server.token}}
    (tmp_path / "credential").write_text(json.dumps(credential))
    until(lambda: elector.is_leader)


def test_a_kubeconfig_is_read_again_but_never_moves_a_process_to_other_leases(server, connect_to):
    path = server.kubeconfig(port=free_port())
    coordinator = connect_to(url_of(path), connect_timeout=3)
    with pytest.raises(leaderlib.Unavailable):
        coordinator.elector("job").leader()
    config = json.loads(server.admin.read_text())
    config["contexts"][0]["context"]["namespace"] = "default"
    path.write_text(json.dumps(config | {"current-context": "another"}))
    with connect_to(server.url).lock("job") as lease:
        assert coordinator.elector("job").leader().token == lease.token


def test_another_clusters_kubeconfig_in_the_same_place_does_not_move_a_process(server, connect_to):
    path = server.kubeconfig()
    coordinator = connect_to(url_of(path), connect_timeout=3)
    with coordinator.lock("job") as lease:
        other_ca = base64.b64encode(server.tls.other_ca.read_bytes()).decode()
        server.kubeconfig(port=free_port(), **{"certificate-authority-data": other_ca}).replace(path)
        assert coordinator.elector("job").leader().token == lease.token


def test_a_lease_is_kept_from_the_garbage_collector(server, connect_to, stored):
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": str(uuid.uuid4())}
    patch = json.dumps({"metadata": {"ownerReferences": [owner]}})
    with connect_to(server.url, ttl=6).lock("job"):
        server.kubectl("patch", "lease", stored()[0]["metadata"]["name"], "--type=merge", f"--patch={patch}")
        until(lambda: "ownerReferences" not in stored()[0]["metadata"])


def test_an_admission_policy_that_gives_leases_an_owner_is_refused(server, client_of, stored, monkeypatch):
    client = client_of(server.url)
    call = client.backend._api.call

    def admitted(method, path, deadline, body=None, **options):
        if method == "POST":
            body["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": "a", "uid": "1"}]
        return call(method, path, deadline, body, **options)

    monkeypatch.setattr(client.backend._api, "call", admitted)
    with pytest.raises(leaderlib.ConfigError, match="garbage collector"):
        client.take("lock/job")
    assert stored() == []


@pytest.mark.parametrize("step", [3600, -3600])
def test_a_step_of_the_servers_clock_neither_frees_a_name_nor_keeps_it(
    server, namespace, connect_to, monkeypatch, step
):
    age = api._age
    monkeypatch.setattr(api, "_age", lambda *arguments: age(*arguments) + step)  # Go ignores a preloaded clock
    dead, started = abandon(server, namespace, "lock/job"), now()
    assert connect_to(server.url).elector("job").try_acquire().token > dead.token
    assert now() - started >= 2


def test_an_embedded_client_certificate_logs_in_and_leaves_no_file(server, connect_to, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cert, key = server.client_certificate("system:serviceaccount:my-team:my-app")
    user = {
        "client-certificate-data": base64.b64encode(cert).decode(),
        "client-key-data": base64.b64encode(key).decode(),
    }
    for _ in range(2):
        with connect_to(url_of(server.kubeconfig(user))).lock("job"):
            assert not list(tmp_path.iterdir())


def test_the_kubeconfig_variable_may_list_several_files(server, connect_to, monkeypatch, tmp_path):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent:{server.kubeconfig()}")
    with connect_to("kubernetes://my-team?context=test").lock("job") as lease:
        assert lease.valid


def test_bad_credentials_say_what_to_do(server, tmp_path):
    def says(*user, **cluster):
        return refusal(url_of(server.kubeconfig(*user, **cluster)), server.token, wrong)

    wrong = uuid.uuid4().hex
    other_ca = base64.b64encode(server.tls.other_ca.read_bytes()).decode()
    assert "refused the credentials" in says({"token": wrong})
    assert "gave no credentials" in says({"exec": {"apiVersion": "v1", "command": "false"}})
    assert "give the CA" in says(**{"certificate-authority-data": other_ca})
    assert "use a host name that it lists" in says(**{"tls-server-name": "other.invalid"})
    assert "insecure-skip-tls-verify" in says(**{"insecure-skip-tls-verify": True})
    assert "allow get, list, watch" in refusal(server.url.replace("://", "://default"), server.token)
    assert "nowhere" in refusal(f"kubernetes://nowhere?kubeconfig={server.admin}")
    assert "elsewhere" in refusal(f"{server.url}&context=elsewhere")
    assert "cannot use the kubeconfig" in refusal(url_of(tmp_path / "absent"))
    (tmp_path / "broken").write_text(f"token: {wrong}: [")
    assert "cannot use the kubeconfig" in refusal(url_of(tmp_path / "broken"), wrong[8:])


def test_a_narrow_role_is_reported(server, namespace):
    for url, problems in (server.url, []), (server.url.replace("://", "://default"), ["role"]):
        with bare(url, namespace) as backend:
            assert [finding.check for finding in backend.diagnose(now() + 20) if finding.cure] == problems


def test_closing_a_session_takes_under_50_mb(server):
    program = """
import sys, psutil
from leaderlib.clock import now
from leaderlib.schemes import backend_for
from leaderlib.url import Url
backend = backend_for(Url(sys.argv[1]))
backend.bind("any", 3)
backend.close("session", now() + 60)
print(psutil.Process().memory_info().rss)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program, server.url])) < 50 * 2**20


@pytest.mark.parametrize("url", ["kubernetes://host:6443", "kubernetes://a:b@c", "kubernetes://a/b"])
def test_a_url_that_cannot_work_is_refused_before_any_io(url):
    with pytest.raises(leaderlib.ConfigError):
        leaderlib.connect(url)


def test_an_api_server_that_has_not_loaded_its_roles_is_an_outage_and_not_a_refusal(server, namespace, monkeypatch):
    with bare(server.url, namespace) as backend:
        send = backend._api._send

        def denied(method, path, *arguments):  # the real window, just after a start, is too short to hit at will
            return send(method, path.replace("my-team", "default").replace("/readyz", "/metrics"), *arguments)

        monkeypatch.setattr(backend._api, "_send", denied)
        with pytest.raises(leaderlib.Unavailable, match="not ready yet"):
            backend.read("lock/job", now() + 20)
