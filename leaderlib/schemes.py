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
    return backend_class(url).from_url(url)


def backend_class(url: Url) -> type[Backend]:
    scheme = "postgresql" if url.scheme.startswith("postgresql+") else url.scheme  # SQLAlchemy names a driver
    if target := _TARGETS.get(scheme):
        try:
            backend = resolve_name(f"leaderlib.backends.{target}")
        except ImportError as error:
            raise _missing(scheme, target.partition(":")[0].partition(".")[0], error) from error
    else:
        from importlib.metadata import entry_points

        plugins = entry_points(group=ENTRY_POINT_GROUP)
        if scheme not in plugins.names:
            raise unknown("scheme", scheme, {*_TARGETS, *plugins.names})
        backend = plugins[scheme].load()
    return cast("type[Backend]", backend)


def _missing(scheme: str, extra: str, error: ImportError) -> ConfigError:
    from leaderlib.interpreter import is_frozen

    if (error.name or "").partition(".")[0] == "leaderlib":
        cure = "build it with all of leaderlib.backends and its data files" if is_frozen() else "reinstall leaderlib"
        return ConfigError(f"this program lacks the backend for {scheme}:// ({error}): {cure}")
    cure = "use a build of Python that has it" if extra == "sqlite" else f"pip install 'leaderlib[{extra}]'"
    if is_frozen():
        cure += ", and then build this program again"
    return ConfigError(f"{scheme}:// needs a client library ({error}): {cure}")
