"""A PostgreSQL server whose clock steps, whose standby takes over or stays away, or whose tables go."""

import contextlib
import re
import shutil
import signal
import subprocess
import sys
import time

import psycopg
import pytest

from leaderlib import Busy, Unavailable
from leaderlib.clock import now
from tests.backends.probes import outlives
from tests.conformance.test_contract import soon
from tests.servers.base import ROOT
from tests.servers.postgresql import PgBouncer, PostgreSQL, Standby, crash
from tests.servers.proxy import Proxy
from tests.waiting import in_thread, until, until_queued

pytestmark = pytest.mark.xdist_group("postgresql-losses")

TTL = 3
GUARD = f"restart_guard={TTL}"
REPLICATING = ["host all,replication all all trust"]

DOCUMENTED = re.search("```sql\n(.*?)```", (ROOT / "docs/backends/postgresql.md").read_text(), re.DOTALL)[1]
# What 0.1.0 documented: the same tables and grants, without the view, the marker and the right to the sequence.
NARROWEST = re.sub(r"CREATE OR REPLACE VIEW.*\$marker\$;|GRANT UPDATE ON SEQUENCE.*", "", DOCUMENTED, flags=re.DOTALL)
NARROWEST += "REVOKE CREATE ON SCHEMA public FROM public;"  # the default only since PostgreSQL 15
TABLES = "leaderlib_claims, leaderlib_sessions, leaderlib_values"


@pytest.fixture(scope="module")
def shared_server():
    with PgBouncer(stepped=True) as server:
        server.sql("CREATE ROLE app LOGIN")
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public; GRANT USAGE ON SCHEMA public TO app")
    yield shared_server
    shared_server.clock.set(0)


@pytest.fixture
def connect(connect_to):
    def connect(url, user="postgres", ttl=TTL):
        return connect_to(f"{url.replace('postgres@', f'{user}@')}?{GUARD}", ttl=ttl)

    return connect


@pytest.fixture
def behind_proxy():
    with Proxy() as proxy:
        yield proxy, lambda url: re.sub(r":(\d+)/", lambda port: f":{proxy.route(int(port[1]))}/", url)


def hold(coordinator, name="x"):
    """A lease whose token is well past the first few."""
    for _ in range(40):
        with coordinator.lock(name):
            pass
    return coordinator.elector(name).acquire()


def succeed(lease, rival, name="x"):
    """Take the name over, and say when that was."""
    with rival.lock(name, timeout=30) as successor:
        assert not lease.valid, "two holders"
        assert successor.token > lease.token
        return now()


@pytest.mark.parametrize("step", [3600, -3600])
def test_a_step_of_the_clock_ends_no_live_lease_and_delays_no_failover(server, connect, behind_proxy, step):
    proxy, route = behind_proxy
    urls = {"direct": server.direct_url, "pooled": server.url}
    leases = {name: hold(connect(route(url)), name) for name, url in urls.items()}
    rivals = {name: connect(url) for name, url in urls.items()}
    server.clock.set(step)
    for name, rival in rivals.items():
        with pytest.raises(Busy), rival.lock(name, timeout=0):
            pass
    takeovers = [in_thread(succeed, leases[name], rival, name) for name, rival in rivals.items()]
    for name, lease in leases.items():
        until_queued(rivals[name], name)
        outlives(lease)
    proxy.hold()
    cut_at = now()
    server.clock.set(2 * step)
    assert max(takeover.result(15) for takeover in takeovers) < cut_at + TTL + 1


def test_short_lived_processes_clear_away_the_dead_sessions_that_hold_nothing(server, client_of):
    holder, claimant, *_idle = (client_of(server.url) for _ in range(5))
    holder.take("lock/x")
    server.clock.set(3600)
    with psycopg.connect(server.direct_url) as uncommitted:
        uncommitted.execute(
            "INSERT INTO leaderlib_claims VALUES ('y', '', '', 'lock/y', 'y', DEFAULT, %s, '')", [claimant.session]
        )
        newcomer = client_of(server.url)
    left = {session for (session,) in server.sql("SELECT id FROM leaderlib_sessions")}
    assert left == {holder.session, claimant.session, newcomer.session}


def test_a_long_ttl_gets_a_warning_and_once_overdue_is_witnessed_only_for_the_guard(
    server, connect, behind_proxy, caplog
):
    proxy, through = behind_proxy
    lease = hold(connect(through(server.direct_url), ttl=600))
    assert "?restart_guard=600" in caplog.text
    proxy.hold()
    server.clock.set(3600)
    succeed(lease, connect(server.direct_url))


def test_a_session_that_renews_as_0_1_does_is_ended_only_once_it_stops(server, connect, namespace):
    rival = connect(server.url)
    rival.elector("x").acquire()
    server.sql("""
        INSERT INTO leaderlib_sessions VALUES ('old', '2 s', now() + '2 s');
        UPDATE leaderlib_claims SET session = 'old', id = 'old', data = '{"id":"old","v":1,"identity":"old"}'""")
    takeover = in_thread(connect(server.url).elector("x").acquire)
    renew = "UPDATE leaderlib_sessions SET expires = clock_timestamp() + ttl WHERE id = 'old' RETURNING 1"
    for _ in range(10):
        renewed_at = now()
        assert server.sql(renew)
        time.sleep(0.3)
    takeover.result(10)
    assert 2 < now() - renewed_at < 3.3


@pytest.mark.parametrize(("missed", "user"), [("the grant", "app"), ("all", "postgres"), ("all", "app")])
def test_a_promoted_standby_waits_out_what_it_missed_and_repeats_no_token(connect, behind_proxy, missed, user):
    proxy, route = behind_proxy
    with PgBouncer(rules=REPLICATING) as primary:
        if user == "app":
            primary.sql(f"CREATE ROLE app LOGIN; {NARROWEST}")
        with Standby(primary) as standby:
            rival = connect(standby.url, user)
            if missed == "the grant":  # the rival's connections and session are older than the promotion
                rival = connect(primary.url, user)
                with rival.lock("y"):
                    pass
            standby.fall_behind()
            standby.promote()  # nobody is led to it until the old primary has stopped
            lease = hold(connect(route(primary.direct_url), user, ttl=60))
            proxy.hold()
            primary.lead_to(standby)
            crash(primary.server)
            succeed(lease, rival)


def test_a_first_use_does_not_wait_nor_does_one_long_after_a_promotion(connect_to):
    def first_use(url):
        started = now()
        with connect_to(url).lock("x"):
            return now() - started

    with PostgreSQL(rules=REPLICATING) as primary, Standby(primary, stepped=True) as standby:
        standby.fall_behind()
        assert first_use(primary.url) < 10
        standby.promote()
        standby.sql("CHECKPOINT")
        standby.clock.set(60)
        assert first_use(standby.url) < 10


@pytest.mark.parametrize("fsync", ["on", "off"])
def test_a_server_that_comes_back_with_older_files_repeats_no_token(connect, fsync):
    """With fsync off that is an ordinary power cut, which may also come under a running holder."""
    with PostgreSQL(settings={"fsync": fsync}) as server, server.proxied() as (url, proxy):
        data, older = server.folder / "data", server.folder / "older"
        holder = connect(url)
        with holder.lock("y"):
            subprocess.run(["cp", "-a", data, older], check=True)
        lease = hold(holder)
        proxy.hold()
        server.server.signal(signal.SIGQUIT)
        server.server.process.wait()
        shutil.rmtree(data)
        older.rename(data)
        server.server.start()
        server.wait()
        if fsync == "on":
            until(lambda: not lease.valid)
        succeed(lease, connect(server.url))
        holder.close()


def test_alembic_cannot_drop_the_tables_and_is_told_the_cure(server, connect, tmp_path):
    def alembic(*arguments):
        command = [sys.executable, "-m", "alembic", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    (tmp_path / "migrations/versions").mkdir(parents=True)
    (tmp_path / "alembic.ini").write_text("[alembic]\nscript_location = migrations\n")
    (tmp_path / "migrations/script.py.mako").write_text(
        "from alembic import op\nrevision, down_revision = '${up_revision}', None\ndef upgrade():\n    ${upgrades}\n"
    )
    (tmp_path / "migrations/env.py").write_text(
        "import sqlalchemy\nfrom alembic import context\n"
        f"with sqlalchemy.create_engine('{server.direct_url.replace(':', '+psycopg:', 1)}').begin() as connection:\n"
        "    context.configure(connection=connection, target_metadata=sqlalchemy.MetaData())\n"
        "    context.run_migrations()\n"
    )
    server.sql(NARROWEST)  # tables that 0.1.0 made gain the protection too
    lease = hold(connect(server.url, ttl=15))
    assert alembic("revision", "--autogenerate").returncode == 0
    assert "must_be_excluded_from_migrations" in alembic("upgrade", "head").stderr
    with pytest.raises(Busy) as busy, connect(server.url).lock("x", timeout=0):
        pass
    assert busy.value.holder.token == lease.token


@pytest.mark.parametrize(
    ("loss", "user"),
    [
        (f"DROP TABLE {TABLES} CASCADE", "postgres"),
        (f"DROP TABLE {TABLES} CASCADE; {DOCUMENTED}", "app"),
        (f"TRUNCATE {TABLES} RESTART IDENTITY", "app"),
        ("TRUNCATE leaderlib_sessions RESTART IDENTITY CASCADE", "postgres"),
    ],
    ids=["dropped", "dropped and set up again", "flushed", "claims flushed"],
)
def test_tables_that_lose_their_rows_are_waited_out_aloud(server, connect, behind_proxy, caplog, loss, user):
    proxy, route = behind_proxy
    if user == "app":
        server.sql(DOCUMENTED if "DROP" in loss else NARROWEST)
    lease = hold(connect(route(server.url), user))
    proxy.hold()
    server.sql(loss)
    succeed(lease, connect(server.url, user))
    assert "job history" in caplog.text


def test_a_server_that_hides_its_timeline_is_waited_out_at_each_start(connect_to):
    def waits():
        started = now()
        with connect_to(f"{server.url.replace('postgres@', 'app@')}?restart_guard=1") as coordinator:
            tokens.append(coordinator.elector("x").acquire().token)
        return now() - started > 1

    with PostgreSQL() as server:
        server.sql(f"CREATE ROLE app LOGIN; {NARROWEST} REVOKE ALL ON FUNCTION pg_walfile_name FROM public")
        tokens = []
        assert waits()
        server.server.signal(signal.SIGINT)
        server.server.process.wait()
        server.server.start()
        server.wait()
        assert waits()
        assert tokens[0] < tokens[1]


def test_vacuum_full_and_a_restart_cost_no_lease(client_of):
    with PostgreSQL() as server:
        a = client_of(server.url)
        held = a.take("lock/x")
        server.sql(f"VACUUM FULL {TABLES}")
        assert a.backend.store(held, "1", soon())
        crash(server.server)
        server.server.start()
        server.wait()
        assert held.id in a.backend.renew(a.session, [held], soon())
        assert a.backend.claim(a.new("lock/y"), None, soon()).token > held.token


@contextlib.contextmanager
def without_its_synchronous_standby(server):
    server.configure("synchronous_standby_names", "absent")
    try:
        until(lambda: commit_waits(server))  # the checkpointer has to pass the setting on
        yield
    finally:
        server.configure("synchronous_standby_names", "")


def commit_waits(server):
    probe = in_thread(server.sql, "SELECT pg_logical_emit_message(true, '', '')")
    waited = until(lambda: probe.done() or cancel_commits(server))
    probe.result(10)
    return waited is not True


def cancel_commits(server):
    return server.sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")


@pytest.mark.parametrize("way", ["direct_url", "url"])
def test_a_commit_that_no_standby_confirmed_is_no_grant_and_no_renewal(server, client_of, way):
    a = client_of(getattr(server, way))
    claim = a.new("lock/x")
    claiming, renewing = (a.backend.claim, claim, None), (a.backend.renew, a.session, [])
    with without_its_synchronous_standby(server):
        for request in claiming, claiming, renewing:
            answer = in_thread(*request, soon())
            until(lambda answer=answer: cancel_commits(server) or answer.done())
            with pytest.raises(Unavailable, match="synchronous standby"):
                answer.result()
    assert a.claim(claim).id == claim.id


@pytest.mark.parametrize("way", ["direct_url", "url"])
def test_abandoned_commits_do_not_use_up_the_connections(client_of, way):
    def busy():
        return server.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'leaderlib'")[0][0]

    with PgBouncer(settings={"max_connections": 30}) as server:
        a = client_of(getattr(server, way))
        with without_its_synchronous_standby(server):
            for _ in range(15):
                with pytest.raises(Unavailable):
                    a.backend.open(now() + 0.1)
            until(lambda: busy() <= 4, 5)
            assert "no synchronous standby" in str(a.backend.diagnose(soon()))
        a.take("lock/x")


def test_a_store_that_lands_late_changes_nothing(server, client_of):
    a = client_of(server.direct_url)
    held = a.take("lock/x")
    # Delays the write itself, as a network would, and none of the reads before it.
    server.sql("""
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            WHILE current_query() ~ 'running' AND NOT EXISTS (SELECT FROM leaderlib_values WHERE value = 'done')
            LOOP PERFORM pg_sleep(0.01); END LOOP; RETURN NULL; END $$;
        CREATE TRIGGER dawdle BEFORE INSERT ON leaderlib_values EXECUTE FUNCTION dawdle()""")
    writing = "SELECT 1 FROM pg_stat_activity WHERE state = 'active' AND application_name = 'leaderlib'"
    with pytest.raises(Unavailable):
        a.backend.store(held, "running", now() + 0.5)
    assert server.sql(writing)
    assert a.backend.store(held, "done", soon())
    until(lambda: not server.sql(writing))
    assert a.backend.load("lock/x", soon()) == "done"


def test_doctor_does_not_vouch_for_what_the_narrowest_rights_hide(client_of):
    with PostgreSQL(rules=REPLICATING) as primary, Standby(primary):
        primary.sql(f"CREATE ROLE app LOGIN; {NARROWEST}")
        primary.configure("synchronous_standby_names", "*")
        until(lambda: primary.sql("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))
        findings = client_of(primary.url.replace("postgres@", "app@")).backend.diagnose(soon())
        cures = {finding.check: finding.cure for finding in findings if finding.cure}
        assert cures.keys() == {"replication", "migrations", "tokens", "restart guard"}
        primary.sql(f"{DOCUMENTED} {cures['tokens']}; {cures['replication'].partition(',')[0]}")
        findings = client_of(primary.url.replace("postgres@", "app@")).backend.diagnose(soon())
        assert [finding.check for finding in findings if finding.cure] == ["restart guard"]  # the TTL is 20 s


def test_a_campaign_outlasts_a_read_only_database_and_a_password_that_rotates(connect_to, tmp_path, monkeypatch):
    def write_password(password):
        passwords.write_text(f"*:*:*:app:{password}")
        passwords.chmod(0o600)

    def disturb(change):
        server.sql(change)
        server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'")

    monkeypatch.setenv("PGPASSFILE", str(passwords := tmp_path / "pgpass"))
    write_password("first")
    with PostgreSQL(rules=["host all app all scram-sha-256", "host all all all trust"]) as server:
        server.sql(f"CREATE ROLE app LOGIN PASSWORD 'first'; {NARROWEST}")
        coordinator, leases = connect_to(server.url.replace("postgres@", "app@"), ttl=TTL), []
        coordinator.elector("x").start(leases.append)
        until(lambda: leases)
        for change, complaint in [
            ("SET default_transaction_read_only = on", "read-only transaction"),
            ("CONNECTION LIMIT 0", "too many connections"),
            ("PASSWORD 'second'", "password authentication failed"),
        ]:
            disturb(f"ALTER ROLE app {change}")
            until(lambda complaint=complaint: complaint in server.server.log.read_text())
            until(lambda: not leases[-1].valid)
        write_password("second")
        disturb("ALTER ROLE app RESET ALL; ALTER ROLE app CONNECTION LIMIT -1")
        until(lambda: leases[-1].valid)
        coordinator.close()
