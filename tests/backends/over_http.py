"""What the backends that speak HTTP promise alike. Each one's test file inherits these tests."""

import contextlib
import logging
import signal
import socket
import threading
import time
import traceback

import pytest

import leaderlib
from leaderlib.clock import now
from leaderlib.contract import Refused
from tests.backends.probes import bare, outlives, refusal, watching
from tests.servers.base import free_port
from tests.servers.proxy import Proxy, http_reply
from tests.threads import started_threads
from tests.waiting import in_thread, until

PAGE = "<html>lease not found, Permission denied, invalid session</html>"
GATEWAY_REPLIES = [
    *(http_reply(status, PAGE) for status in (200, 301, 400, 401, 403, 404, 409, 502)),
    *(
        http_reply(status, body, "application/json")
        for status in (200, 404, 409)
        for body in ("", "{}", "[]", "null", '{"message":"no route"}', '{"error":', '{"result":1}')
    ),
]


class AnyServer:
    """Needs the fixtures `server`, and `stored`: a function that lists what is kept for the test's namespace."""

    def test_proxy_variables_are_ignored(self, server, connect_to, monkeypatch):
        for variable in "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy":
            monkeypatch.setenv(variable, f"http://127.0.0.1:{free_port()}")
        for variable in "NO_PROXY", "no_proxy":
            monkeypatch.delenv(variable, raising=False)
        with connect_to(server.url).lock("job") as lease:
            assert lease.valid

    def test_a_connection_that_was_closed_while_idle_costs_no_error(self, server, namespace):
        with server.proxied() as (url, proxy), bare(url, namespace) as backend:
            backend.read("lock/job", now() + 20)
            proxy.reset()
            assert backend.read("lock/job", now() + 20) == []

    def test_a_claim_is_not_lost_to_a_connection_that_was_closed_while_idle(self, server, client_of):
        with server.proxied() as (url, proxy):
            client = client_of(url)
            proxy.reset()
            until(lambda: not proxy.connections)
            time.sleep(0.05)
            client.take("lock/job")

    def test_many_names_leave_nothing_behind(self, server, connect_to, stored):
        coordinator = connect_to(server.url)
        for number in range(100):
            with coordinator.lock(f"orders/{number}"):
                pass
        assert stored() == []

    def test_hundreds_of_leases_are_renewed_together(self, server, connect_to):
        coordinator = connect_to(server.url, ttl=self.busy_ttl)
        leases = [coordinator.elector(f"job-{number}").try_acquire() for number in range(self.many)]
        outlives(leases[-1])
        assert all(lease.valid for lease in leases)

    def test_a_watch_comes_back_after_its_connection_breaks(self, server, connect_to, namespace):
        with server.proxied() as (url, proxy), bare(url, namespace) as backend:
            woken = watching(backend, "lock/job")
            proxy.reset()
            assert woken.wait(20)
            woken.clear()
            with connect_to(server.url).lock("job"):
                assert woken.wait(20)

    def test_a_watch_is_not_woken_by_renewals_or_other_names(self, server, connect_to, namespace):
        coordinator, wakes = connect_to(server.url, ttl=3), []
        with bare(server.url, namespace) as backend, coordinator.lock("job") as lease:
            backend.watch("lock/job", lambda: wakes.append(now()))
            until(lambda: wakes)
            for _ in range(20):
                with coordinator.lock("job2"):
                    pass
            outlives(lease, 3)
            assert len(wakes) <= 2

    def test_a_thousand_watches_share_a_few_connections_and_give_them_back(self, server, namespace):
        topics, woken = {f"lock/{number}" for number in range(1000)}, set()
        with server.proxied() as (url, proxy), started_threads() as threads, bare(url, namespace) as backend:
            for topic in topics:
                backend.watch(topic, lambda topic=topic: woken.add(topic))
            until(lambda: woken == topics)
            assert proxy.connections <= 9
            for topic in topics:
                backend.unwatch(topic)
            until(lambda: not any(each.is_alive() for each in threads if each.name == "leaderlib-watch"))
            backend.disconnect()
            until(lambda: proxy.connections == 0)

    def test_a_renewal_does_not_queue_behind_other_calls(self, server, namespace):
        def read():
            with contextlib.suppress(leaderlib.Unavailable):
                backend.load("lock/job", now() + 60)

        with server.proxied() as (url, proxy), bare(url, namespace) as backend:
            session = backend.open(now() + 20).session
            proxy.hold("replies")
            readers = [threading.Thread(target=read) for _ in range(40)]
            for reader in readers:
                reader.start()
            until(lambda: proxy.connections == 16)
            renewal = threading.Thread(target=backend.renew, args=(session, [], now() + 60))
            renewal.start()
            until(lambda: proxy.connections == 17)
            proxy.heal()
            for thread in renewal, *readers:
                thread.join()

    def test_no_reply_of_a_gateway_is_taken_for_an_answer_or_remembered(self, server, client_of):
        with server.behind_gateway() as (url, proxy):
            client = client_of(url)
            backend, held = client.backend, client.take("lock/x")
            calls = [
                (backend.open,),
                (backend.renew, client.session, [held]),
                (backend.renew, client.session, []),
                (backend.claim, client.new("lock/y"), None),
                (backend.claim, client.new("lock/y"), "next/y"),
                (backend.read, "lock/x"),
                (backend.load, "lock/x"),
                (backend.store, held, "1"),
                (backend.keys, "lock"),
                (backend.diagnose,),
                (backend.release, held),
                (backend.close, client.session),
            ]
            for reply in GATEWAY_REPLIES:
                proxy.answer(reply)
                for call, *arguments in calls:
                    with pytest.raises(leaderlib.Unavailable if b" 502 " in reply else Refused):
                        call(*arguments, now() + 20)
                proxy.heal()
                assert held.id in backend.renew(client.session, [held], now() + 20)

    def test_a_campaign_that_begins_at_a_gateways_404_leads_once_it_is_gone(self, server, connect_to):
        with server.behind_gateway() as (url, proxy), connect_to(url) as coordinator:
            proxy.answer(http_reply(404, PAGE))
            elector = coordinator.elector("job")
            elector.start(lambda _: None)
            until(lambda: proxy.requests > 3)
            proxy.heal()
            until(lambda: elector.is_leader)

    def test_the_log_never_shows_a_session(self, server, caplog, namespace):
        caplog.set_level(logging.DEBUG, "leaderlib")
        with server.proxied() as (url, proxy), bare(url, namespace) as backend:
            session = backend.open(now() + 20).session
            proxy.hold()
            with pytest.raises(leaderlib.Unavailable) as caught:
                backend.renew(session, [], now() + 0.1)
        assert session not in caplog.text + "".join(traceback.format_exception(caught.value))


class SeveralEndpoints(AnyServer):
    """Also needs `scheme`, and `kind` and `durable`, which make a server and one that keeps its data."""

    busy_ttl, many = 6, 300

    def test_an_outage_names_every_endpoint(self, connect_to):
        hosts = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        coordinator = connect_to(f"{self.scheme}://{','.join(hosts)}", connect_timeout=0.5)
        with pytest.raises(leaderlib.Unavailable) as caught, coordinator.lock("job"):
            pass
        assert f"at {', '.join(hosts)} (connection refused)" in str(caught.value)

    def test_a_first_endpoint_that_is_down_is_passed_over(self, server, connect_to):
        url = f"{self.scheme}://127.0.0.1:{free_port()},localhost:{server.endpoints[0].port}"
        with connect_to(url).lock("job") as lease:
            assert lease.valid

    def test_a_first_endpoint_that_gives_a_gateways_page_is_passed_over(self, server, connect_to):
        with server.proxied() as (url, proxy):
            proxy.answer(http_reply(404, PAGE))
            with connect_to(f"{url},{server.hosts}").lock("job") as lease:
                assert lease.valid

    def test_a_first_endpoint_that_never_answers_is_passed_over(self, server, connect_to):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            url = f"{self.scheme}://127.0.0.1:{silent.getsockname()[1]},{server.hosts}"
            with connect_to(url).lock("job") as lease:
                assert lease.valid

    def test_a_holder_and_its_watches_leave_an_endpoint_that_falls_silent(self, server, namespace):
        def read():
            with contextlib.suppress(leaderlib.Unavailable):
                backend.read("lock/job", now() + 0.5)

        with Proxy() as proxy:
            first = f"127.0.0.1:{proxy.route(server.endpoints[0].port)}"
            with bare(f"{self.scheme}://{first},{server.hosts}", namespace) as backend:
                woken = watching(backend, "lock/job")
                proxy.hold()
                readers = [threading.Thread(target=read) for _ in range(4)]  # an even number: none may move back
                for reader in readers:
                    reader.start()
                for reader in readers:
                    reader.join()
                assert backend.read("lock/job", now() + 10) == []
                assert woken.wait(10)

    def test_a_claim_whose_connection_breaks_is_not_repeated_in_silence(self, server, client_of):
        """The core looks out for a claim that lands late only if it knows that a copy went unanswered."""
        with server.proxied() as (url, proxy):
            client = client_of(url)
            proxy.hold("replies")
            claim = client.new("lock/job")
            outcome = in_thread(client.backend.claim, claim, None, now() + 20)
            until(lambda: client_of(server.url).ids("lock/job"))
            proxy.reset()
            proxy.heal()
            assert isinstance(outcome.exception(20), leaderlib.Unavailable)
            assert client.claim(claim).id == claim.id

    def test_an_ipv6_address_works(self, connect_to):
        with self.kind(host="::1") as server, connect_to(server.url) as coordinator, coordinator.lock("job") as lease:
            assert lease.valid

    def test_tls_checks_both_ends(self, server, certificates, connect_to):
        tls = certificates
        client = f"cert={tls.client_cert}&key={tls.client_key}"
        with self.kind(tls=tls) as secure:
            with connect_to(secure.url) as coordinator, coordinator.lock("job") as lease:
                assert lease.valid
            base = f"{self.scheme}s://{secure.hosts}"
            assert "give the CA" in refusal(f"{base}?ca={tls.other_ca}&{client}")
            assert "give a client certificate" in refusal(f"{base}?ca={tls.ca}")
            for mistaken in f"{self.scheme}s://{server.hosts}?{tls.query}", f"{self.scheme}://{secure.hosts}":
                with pytest.raises(leaderlib.LeaderlibError, match="TLS"):
                    connect_to(mistaken, connect_timeout=2).elector("job").try_acquire()

    def test_a_certificate_for_another_host_is_refused(self, certificates):
        with self.kind(tls=certificates, shows="misnamed") as server:
            assert "use a host name that it lists" in refusal(server.url)

    @pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
    def test_the_loss_of_any_one_of_three_servers_costs_no_lease(self, connect_to, fault):
        with self.kind(members=3) as cluster, connect_to(cluster.url) as coordinator, coordinator.lock("job") as lease:
            for daemon in cluster.daemons:  # so one was the client's endpoint, and one the cluster's leader
                daemon.signal(fault)
                outlives(lease, 1)
                daemon.kill()
                daemon.start()
                cluster.wait()
            assert connect_to(cluster.url).elector("job").leader().token == lease.token

    def test_a_restart_with_data_keeps_the_holder_and_the_order_of_tokens(self, connect_to):
        with self.durable() as server, connect_to(server.url, ttl=45) as coordinator:
            with coordinator.lock("job") as first:
                server.daemons[0].kill()
                server.daemons[0].start()
                server.wait()
                outlives(first, 1)
                assert connect_to(server.url).elector("job").try_acquire() is None
            with coordinator.lock("job") as second:
                assert second.token > first.token
