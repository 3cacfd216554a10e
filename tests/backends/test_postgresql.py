import hashlib
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import psycopg
import pytest

import leaderlib
from leaderlib import ConfigError, Unavailable
from leaderlib.backends.postgresql import schema
from leaderlib.clock import now
from leaderlib.contract import Evidence, Refused, SessionGone
from tests.backends.probes import failure
from tests.conformance.test_contract import soon
from tests.servers.base import ROOT, free_port
from tests.servers.postgresql import PgBouncer, PostgreSQL, Standby, crash
from tests.waiting import until

pytestmark = pytest.mark.xdist_group("postgresql-own")

PASSWORD = "s3cr@t/100%'x"
RULES = [
    "local all all trust",
    "hostssl all certified all trust clientcert=verify-ca",
    "host all certified all reject",
    "host all app all scram-sha-256",
    "host all,replication all all trust",
]
# Defaults that would break a backend which relied on the usual ones.
HOSTILE = {"synchronous_commit": "off", "wal_writer_delay": "10s", "default_transaction_isolation": "serializable"}


@pytest.fixture(scope="module")
def server():
    with PostgreSQL(host="127.0.0.1,::1", rules=RULES, settings=HOSTILE) as server:
        yield server


@pytest.fixture
def client(server, client_of):
    return lambda url=server.url: client_of(url)


def blocked(server):
    return server.sql("SELECT 1 FROM pg_locks WHERE NOT granted")


def test_the_stored_layout(server, connect_to, namespace):
    with connect_to(server.url).lock("orders/42") as lease:
        query = "SELECT hash, seat, key, token, id, data FROM leaderlib_claims WHERE namespace = %s"
        ((*row, claim, data),) = server.sql(query, [namespace])
    digest = hashlib.sha256(f"{namespace}/lock/orders%2F42".encode()).hexdigest()[:40]
    assert row == [digest, "", "lock/orders%2F42", lease.token]
    assert json.loads(data)["id"] == claim


def test_many_clients_may_create_the_tables_at_once(server, client):
    server.sql("CREATE SCHEMA first_use")
    start = threading.Barrier(8)

    def contend(_):
        start.wait()
        each = client(f"{server.url}?schema=first_use")
        return each.claim(each.new("lock/x")).id

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(contend, range(8)))) == 1


def test_the_documented_sql_gives_enough_rights_and_no_secret_leaks(server, connect_to, client, caplog):
    server.sql("CREATE DATABASE narrow")
    server.sql(f"CREATE ROLE app LOGIN PASSWORD $${PASSWORD}$$")
    url = f"postgresql+psycopg2://app:{quote(PASSWORD, safe='')}@[::1]:{server.port}/narrow"
    with caplog.at_level(1):
        texts = [failure(connect_to(each)) for each in (url, url.replace("app:", "app:wrong"), url + "er")]
        for text, cure in zip(texts, ["run the SQL in docs", "check user:password@", "create it"], strict=True):
            assert cure in text
        documented = re.search("```sql\n(.*?)```", (ROOT / "docs/backends/postgresql.md").read_text(), re.DOTALL)[1]
        assert schema.TABLES + schema.PROTECTION in documented
        server.sql(documented, database="narrow")
        with (coordinator := connect_to(url)).lock("x") as lease:
            texts.append(repr([coordinator, lease]))
        a = client(f"{url}?restart_guard=20")
        held = a.take("lock/x")
        assert all(a.backend.store(held, value, soon()) for value in "12")
        assert held.id in a.backend.renew(a.session, [held], soon())
        assert [finding.cure for finding in a.backend.diagnose(soon())] == [""] * 5
    assert "s3cr" not in caplog.text + "".join(texts)


def test_a_refusal_is_not_hidden_by_another_address_of_the_host_being_down(server, connect_to):
    with server.proxied() as (url, _):  # on 127.0.0.1 alone
        port = re.search(r":(\d+)/", url)[1]
        url = f"postgresql://nobody@/postgres?host=localhost,localhost&hostaddr=::1,127.0.0.1&port={port}"
        assert "check user:password@" in failure(connect_to(url))


def test_tls_verifies_both_sides_by_the_files_as_they_are_now(server, certificates, connect_to, tmp_path):
    def present(role):
        files = {"cert": f"{role}_cert", "key": f"{role}_key", "ca": "ca"}
        for setting, file in files.items():
            server.sql(f"ALTER SYSTEM SET ssl_{setting}_file = '{server.install(getattr(certificates, file))}'")
        server.sql("ALTER SYSTEM SET ssl = on")
        server.sql("SELECT pg_reload_conf()")
        until(lambda: role in server.sql("SHOW ssl_cert_file")[0][0])

    certificates.client_key.chmod(0o600)
    server.sql("CREATE ROLE certified LOGIN SUPERUSER")
    url = server.url.replace("postgres@", "certified@")
    assert "does not support SSL" in failure(connect_to(f"{url}?{certificates.query}"))
    present("misnamed")
    assert "does not match host name" in failure(connect_to(f"{url}?{certificates.query}"))
    present("server")
    assert "with ?ca=" in failure(connect_to(f"{url}?ca={certificates.other_ca}"))
    assert "with ?cert=&key=" in failure(connect_to(f"{url}?ca={certificates.ca}"))
    assert "pg_hba.conf" in failure(connect_to(f"{url}?sslmode=disable"))
    with connect_to(f"{url}?{certificates.query}").lock("x"):
        pass

    authority = tmp_path / "ca.pem"
    authority.write_bytes(certificates.other_ca.read_bytes())
    coordinator = connect_to(f"{url}?ca={authority}&cert={certificates.client_cert}&key={certificates.client_key}")
    assert "with ?ca=" in failure(coordinator)
    authority.write_bytes(certificates.ca.read_bytes())
    with coordinator.lock("x"):
        pass


def test_libpq_options_are_passed_on_and_checked(server, connect_to):
    url = f"postgresql://postgres@/postgres?host={server.folder}&port={server.port}&application_name=a"
    with connect_to(url).lock("x"):
        assert server.sql("SELECT 1 FROM pg_stat_activity WHERE application_name = 'a' AND client_addr IS NULL")
    assert "correct the URL's options" in failure(connect_to(f"{server.url}?sslmode=maybe"))
    for rest in (
        "a/db?sslmod=require",
        "a/db?ca=ca.pem&sslmode=prefer",
        "a/db?schema=a;b",
        "a/db?restart_guard=0",
        "/db",
    ):
        with pytest.raises(ConfigError):
            leaderlib.connect(f"postgresql://{rest}")


def test_a_standby_is_refused_or_passed_over_like_a_dead_or_silent_host(server, connect_to, client):
    with Standby(server) as standby, socket.create_server(("127.0.0.1", 0)) as silent:
        assert "is a standby" in failure(connect_to(standby.url))
        ports = free_port(), silent.getsockname()[1], standby.port, server.port
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
        with connect_to(f"postgresql://postgres@{hosts}/postgres", connect_timeout=20).lock("x"):
            until(lambda: server.sql("SELECT 1 FROM pg_stat_replication"))
        assert [finding.check for finding in client().backend.diagnose(soon()) if finding.cure] == [
            "replication",
            "restart guard",
        ]
    until(lambda: not server.sql("SELECT 1 FROM pg_stat_replication"))


def test_an_outage_names_the_endpoints_and_the_cause(connect_to):
    a, b = (f"127.0.0.1:{free_port()}" for _ in range(2))
    text = failure(connect_to(f"postgresql://{a},{b}/db", connect_timeout=0.5), Unavailable)
    assert f"cannot reach PostgreSQL at {a}, {b} (connection refused)" in text


def test_a_crash_forgets_no_grant_and_repeats_no_token(server, client):
    a = client()
    held = a.take("lock/x")
    last = a.take("lock/y")
    a.backend.release(last, soon())
    woken = threading.Event()
    a.backend.watch("lock/x", woken.set)
    assert woken.wait(10)
    crash(server.server)
    woken.clear()
    server.server.start()
    server.wait()
    assert woken.wait(10)
    b = client()
    assert b.claim(b.new("lock/x")).id == held.id
    assert b.take("lock/y").token > last.token


def test_a_client_that_hears_no_reply_times_out_and_holds_no_row_lock(server, client):
    b = client()
    with server.proxied() as (url, proxy):
        a = client(url)
        claim = a.new("lock/x")
        proxy.hold("replies")
        with pytest.raises(Unavailable, match="no answer in time"):
            a.backend.claim(claim, None, now() + 0.3)
        until(lambda: b.ids("lock/x") == [claim.id])
        b.backend.close(a.session, soon())
        b.take("lock/x")


def evidence_against(client):
    """What a witness would bring after a TTL in which nobody has renewed."""
    (survey,) = client.backend.survey({}, soon())
    return {survey.generation: Evidence(0, dict.fromkeys(survey.ttls, survey.stamp))}


def test_evidence_spares_a_renewal_that_is_committing_or_came_later(server, client):
    a, b = client(), client()
    held = a.take("lock/x")
    evidence = evidence_against(b)
    with psycopg.connect(server.url) as renewal:
        renewal.execute("UPDATE leaderlib_sessions SET expires = expires WHERE id = %s", [a.session])
        b.backend.survey(evidence, soon())
    b.backend.survey(evidence, soon())
    assert b.ids("lock/x") == [held.id]


def test_a_session_that_was_witnessed_silent_can_neither_renew_nor_claim_nor_store(client):
    a = client()
    held = a.take("lock/x")
    evidence = evidence_against(a)
    a.backend.survey({"another generation": next(iter(evidence.values()))}, soon())
    assert a.ids("lock/x") == [held.id]
    a.backend.survey(evidence, soon())
    assert not a.backend.store(held, "1", soon())
    with pytest.raises(SessionGone):
        a.claim(a.new("lock/y"))
    with pytest.raises(SessionGone):
        a.backend.renew(a.session, [held], soon())


def test_a_survey_with_nothing_to_end_writes_nothing(server, client):
    a = client()
    (survey,) = a.backend.survey({}, soon())
    versions = (
        "SELECT xmin::text, xmax::text FROM leaderlib_sessions UNION ALL SELECT xmin::text, '' FROM leaderlib_values"
    )
    before = server.sql(versions)
    a.backend.survey({survey.generation: Evidence(100, dict.fromkeys(survey.ttls, 1))}, soon())
    assert server.sql(versions) == before


def test_a_slow_claim_cannot_win_with_a_token_that_was_overtaken(server, client):
    slow, rival = client(), client()
    # The trigger runs after the token is drawn and before the row is inserted.
    server.sql(f"""
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(1); RETURN new; END';
        CREATE TRIGGER dawdle BEFORE INSERT ON leaderlib_claims FOR EACH ROW WHEN (new.session = '{slow.session}')
        EXECUTE FUNCTION dawdle()""")
    with ThreadPoolExecutor() as pool:
        late = pool.submit(slow.take, "lock/x")
        until(lambda: server.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'") or late.done())
        rival.claim(brief := rival.new("lock/x"))
        rival.backend.release(brief, soon())
        assert late.result().token > brief.token


def test_requests_behind_a_table_lock_do_not_pile_up(server, client):
    a = client()
    with psycopg.connect(server.url) as operator:
        operator.execute("LOCK leaderlib_claims")
        with pytest.raises(Unavailable):
            a.backend.read("lock/x", now() + 0.1)
        until(lambda: not blocked(server))


def test_a_full_disk_is_a_refusal_that_passes(server, client):
    a = client()
    server.sql(f"""
        CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
        CREATE TRIGGER full_disk BEFORE INSERT ON leaderlib_claims FOR EACH ROW WHEN (new.session = '{a.session}')
        EXECUTE FUNCTION full_disk()""")
    with pytest.raises(Refused, match="free some of its disk"):
        a.take("lock/x")
    server.sql("DROP FUNCTION full_disk CASCADE")
    a.take("lock/x")


def test_the_holder_learns_that_an_operator_deleted_its_row(server, connect_to, namespace):
    lease = connect_to(server.url, ttl=3).elector("x").acquire()
    server.sql("DELETE FROM leaderlib_claims WHERE namespace = %s", [namespace])
    assert lease.wait_for_stop(10)


def test_many_names_and_dead_sessions_leave_nothing(server, connect_to, client, namespace):
    dead = client()
    dead.take("lock/dead")
    server.sql("UPDATE leaderlib_sessions SET ttl = '1 s'")
    with connect_to(f"{server.url}?application_name={namespace}", ttl=3) as coordinator:
        for number in range(200):
            with coordinator.lock(str(number)):
                pass
        until(lambda: not server.sql("SELECT 1 FROM leaderlib_sessions WHERE ttl = '1 s'"))
    until(lambda: not server.sql("SELECT id FROM leaderlib_sessions UNION SELECT id FROM leaderlib_claims"))
    until(lambda: not server.sql("SELECT 1 FROM pg_stat_activity WHERE application_name = %s", [namespace]))


def test_behind_a_pooler_a_waiter_wakes_however_brief_the_claim_that_it_saw(client):
    with PgBouncer() as pooler:
        a, b = client(pooler.url), client(pooler.url)
        woken = threading.Event()
        b.backend.watch("lock/x", woken.set)
        assert woken.wait(10)
        for _ in range(20):
            held = a.take("lock/x")
            assert b.claim(b.new("lock/x")).id == held.id
            woken.clear()
            a.backend.release(held, soon())
            assert woken.wait(10)
        assert "poll" in b.backend.diagnose(soon())[-1].result
