"""From a URL's scheme to its backend, whose client library is imported only now."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import cast

from leaderlib.contract import Backend
from leaderlib.errors import ConfigError
from leaderlib.url import Url, unknown

ENTRY_POINT_GROUP = "leaderlib.backends"

# Listed here, because a search of the installed entry points costs more than importing leaderlib does.
_BUILT_IN = {
    ("etcd", "etcds"): "etcd:EtcdBackend",
    ("zookeeper", "zookeepers", "zk", "zks"): "zookeeper:ZooKeeperBackend",
    ("consul", "consuls"): "consul:ConsulBackend",
    ("redis", "rediss", "redis+unix", "valkey", "valkeys"): "redis:RedisBackend",
    ("redis+sentinel", "rediss+sentinel"): "redis.sentinel:SentinelBackend",
    ("redis+cluster", "rediss+cluster"): "redis.cluster:ClusterBackend",
    ("redlock", "redlocks"): "redis.redlock:RedlockBackend",
    ("postgresql", "postgres"): "postgresql:PostgreSQLBackend",
    ("kubernetes",): "kubernetes:KubernetesBackend",
    ("sqlite",): "sqlite:SQLiteBackend",
    ("memory",): "memory:MemoryBackend",
}
_TARGETS = {scheme: target for schemes, target in _BUILT_IN.items() for scheme in schemes}


def backend_for(url: Url) -> Backend:
    """Raises ConfigError for an unknown scheme, a missing client library, or a URL that the backend refuses."""
    scheme = "postgresql" if url.scheme.startswith("postgresql+") else url.scheme  # SQLAlchemy names a driver
    return _backend_class(scheme).from_url(url)


def _backend_class(scheme: str) -> type[Backend]:
    if target := _TARGETS.get(scheme):
        try:
            backend = resolve_name(f"leaderlib.backends.{target}")
        except ImportError as error:
            extra = target.partition(":")[0].partition(".")[0]
            raise ConfigError(
                f"{scheme}:// needs a client library ({error}): pip install 'leaderlib[{extra}]'"
            ) from error
    else:
        from importlib.metadata import entry_points

        plugins = entry_points(group=ENTRY_POINT_GROUP)
        if scheme not in plugins.names:
            raise unknown("scheme", scheme, {*_TARGETS, *plugins.names})
        backend = plugins[scheme].load()
    return cast("type[Backend]", backend)
