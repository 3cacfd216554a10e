"""The narrowest rights that an earlier release documents are enough, or the error gives the grant that they lack."""

import logging
import re
import threading

import pytest
from kazoo.client import KazooClient
from kazoo.security import make_digest_acl

import leaderlib
from tests.backends.probes import outlives
from tests.children import LEADERLIB, Child
from tests.servers.consul import Consul
from tests.servers.etcd import Etcd
from tests.waiting import in_thread, until_queued

PASSWORD = "secret"


def use_everything(url, namespace):
    options = {"namespace": namespace, "ttl": 8}
    with leaderlib.connect(url, **options) as one, leaderlib.connect(url, **options) as other:
        with one.lock("job") as lease:
            waiting = in_thread(other.elector("job").acquire)
            until_queued(one, "job")
            outlives(lease, 1)
        assert waiting.result(60).token > lease.token
        waiting.result().release()

        job = one.scheduled("report", every=1e9)(dict)
        assert [job(), job(), job.last_run().outcome] == [{}, leaderlib.SKIPPED, "done"]
        job.reset()

        with one.group("workers").join():
            assert len(other.group("workers").members()) == 1

        leading, orders = threading.Event(), one.partitions("orders", count=1)
        orders.start(lambda _, lease: leading.set() or lease.wait_for_stop())
        assert leading.wait(60)
        with Child([*LEADERLIB, "status", "--namespace", namespace], LEADERLIB_URL=url) as status:
            assert status.wait() == 0, status.errors
        orders.stop()


@pytest.fixture
def check(caplog):
    """Uses everything. If that is refused, `grant(error)` does what the error says, once, and then it must work."""

    def check(url, namespace="leaderlib", grant=None):
        try:
            use_everything(url, namespace)
        except leaderlib.ConfigError as error:
            if not grant:
                raise
            grant(str(error))
            caplog.clear()
            use_everything(url, namespace)
        assert [each.getMessage() for each in caplog.records if each.levelno >= logging.ERROR] == []

    return check


@pytest.mark.on("redis", "redis-newest", "valkey", "sentinel", "cluster", "redlock")
def test_the_redis_acl(release, service, namespace, check):
    acl = release.block("text", "docs/backends/redis.md").replace("PASSWORD", PASSWORD).replace("leaderlib", namespace)
    rules = acl.split()[3:]
    if "+cluster:" in service.url:
        rules += re.findall(r"The user also needs `(.*?)`", release.read("docs/backends/redis-replicated.md"))

    def allow(rules):
        for node in service.nodes:
            node.client.execute_command("ACL", "SETUSER", namespace, *rules)

    def grant(error):
        missing = re.findall(r"(?<!\w)\+[a-z|]+", error)
        assert missing, f"no grant is given: {error}"
        allow(missing)

    allow(rules)
    check(service.address.replace("://", f"://{namespace}:{PASSWORD}@"), namespace, grant)


@pytest.mark.on("postgresql")
def test_the_postgresql_grants(release, service, namespace, check, start):
    role = namespace.replace("-", "_")
    service.sql(f"CREATE ROLE {role} LOGIN")
    service.sql(f"CREATE DATABASE {role}")
    service.sql(release.block("sql", "docs/backends/postgresql.md").replace("TO app", f"TO {role}"), database=role)
    url = f"postgresql://{role}@127.0.0.1:{service.port}/{role}"
    old, new = start("old", "new")
    old.connect(url, {})
    token = old.take("before")

    def grant(error):
        statements = re.search(r"\b(CREATE|ALTER|GRANT) .*;", error, re.DOTALL)
        assert statements, f"no SQL is given: {error}"
        service.sql(statements[0], database=role)

    check(url, grant=grant)
    assert old.token("before") == token
    new.connect(url, {})
    for holder, successor in (old, new), (new, old):
        holder.release("before")
        earlier, token = token, successor.take("before")
        assert token > earlier


@pytest.mark.on("postgresql")
def test_the_grants_on_the_fence_table(release, service, namespace, start):
    role = namespace.replace("-", "_")
    service.sql(f"CREATE ROLE {role} LOGIN")
    service.sql(f"CREATE DATABASE {role}")
    service.sql(release.block("sql", "docs/fencing.md"), database=role)
    service.sql(f"GRANT SELECT, INSERT, UPDATE ON leaderlib_fences TO {role}", database=role)
    url = f"postgresql://{role}@127.0.0.1:{service.port}/{role}"
    old, new = start("old", "new")
    assert old.passes_fence("postgresql", url, 10)
    assert [new.passes_fence("postgresql", url, token) for token in (9, 11)] == [False, True]
    assert not old.passes_fence("postgresql", url, 10)


@pytest.mark.xdist_group("etcd")
def test_the_etcd_role(release, check):
    with Etcd("--bcrypt-cost=4") as etcd:
        for line in release.block("sh", "docs/backends/etcd.md").splitlines():
            etcd.ctl(*line.replace("user add my-app", f"user add my-app:{PASSWORD}").split()[1:])
        etcd.ctl("user", "add", "root:root")
        etcd.ctl("auth", "enable")
        check(f"etcd://my-app:{PASSWORD}@{etcd.hosts}")


@pytest.mark.xdist_group("upgrade-examples")
def test_the_consul_policy(release, check):
    with Consul(acl=True) as consul:
        rules = release.block("hcl", "docs/backends/consul.md")
        policy = consul.api("PUT", "acl/policy", {"Name": "leaderlib", "Rules": rules})
        token = consul.api("PUT", "acl/token", {"Policies": [{"ID": policy["ID"]}]})["SecretID"]
        check(f"{consul.url}?token={token}")


@pytest.mark.on("zookeeper")
def test_the_zookeeper_acl(release, service, namespace, check):
    letters = re.search(r"auth::(\w+)", release.block("text", "docs/backends/zookeeper.md"))[1]
    rights = {right: right[0] in letters for right in ("create", "delete", "read", "write", "admin")}
    operator = KazooClient(service.hosts)
    operator.start(timeout=60)
    try:
        operator.create(f"/{namespace}", acl=[make_digest_acl("app", PASSWORD, **rights)])
    finally:
        operator.stop()
        operator.close()
    check(f"zookeeper://app:{PASSWORD}@{service.hosts}/{namespace}")


@pytest.mark.on("kubernetes")
def test_the_kubernetes_role(release, service, namespace, check):
    role = release.block("yaml", "docs/backends/kubernetes.md")
    service.kubectl("create", "serviceaccount", namespace)
    service.kubectl("create", "--filename=-", input=re.sub("name: (leaderlib|my-app)", f"name: {namespace}", role))
    client = service.kubeconfig({"token": service.kubectl("create", "token", namespace).strip()})
    service.apiserver.wait_until(lambda: service.kubectl("auth", "can-i", "create", "leases", f"--kubeconfig={client}"))
    check(f"kubernetes://?kubeconfig={client}", namespace)
