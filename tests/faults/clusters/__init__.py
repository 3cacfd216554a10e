"""The services that a fault run can be made on."""

from functools import partial

from tests.faults.clusters.consul import Consul, ConsulAgents
from tests.faults.clusters.etcd import Etcd
from tests.faults.clusters.kubernetes import Kubernetes
from tests.faults.clusters.postgresql import PostgreSQL, WithStandby
from tests.faults.clusters.redis import Redis, RedisCluster, Redlock, Sentinel
from tests.faults.clusters.sqlite import SQLite
from tests.faults.clusters.zookeeper import ZooKeeper

CLUSTERS = {
    "etcd": Etcd,
    "etcd-5": partial(Etcd, size=5),
    "zookeeper": ZooKeeper,
    "zookeeper-5": partial(ZooKeeper, size=5),
    "consul": Consul,
    "consul-5": partial(Consul, size=5),
    "consul-agents": ConsulAgents,
    "redis": Redis,
    "sentinel": Sentinel,
    "cluster": RedisCluster,
    "redlock": Redlock,
    "postgresql": PostgreSQL,
    "postgresql-standby": WithStandby,
    "kubernetes": Kubernetes,
    "sqlite": SQLite,
}
