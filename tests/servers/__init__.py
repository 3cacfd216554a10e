"""Real servers on free loopback ports. `SERVICES` lists those that the conformance suite runs against."""

from pkgutil import resolve_name

SERVICES = {
    "memory": "embedded:Memory",
    "sqlite": "embedded:SQLite",
    "etcd": "etcd:Etcd",
    "zookeeper": "zookeeper:ZooKeeper",
    "consul": "consul:Consul",
    "redis": "redis:Redis",
    "redis-newest": "redis:NewestRedis",
    "valkey": "redis:Valkey",
    "sentinel": "redis:Sentinel",
    "cluster": "redis:Cluster",
    "redlock": "redis:Redlock",
    "postgresql": "postgresql:PostgreSQL",
    "pgbouncer": "postgresql:PgBouncer",
    "kubernetes": "kubernetes:Kubernetes",
}


def service_class(name):
    return resolve_name(f"tests.servers.{SERVICES[name]}")
