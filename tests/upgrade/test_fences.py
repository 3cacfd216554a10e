"""The fences of an earlier release count for this one, and the other way round."""

import pytest

TOKEN = 2**60
"""Too large for a float to tell from its neighbours."""


def take_turns(start, kind, address):
    old, new = start("old", "new")
    for writer, other, token in (old, new, TOKEN), (new, old, TOKEN + 10), (old, new, TOKEN + 20):
        assert writer.passes_fence(kind, address, token)
        assert [other.passes_fence(kind, address, each) for each in (token - 1, token)] == [False, True]


@pytest.mark.parametrize("kind", ["file", "sqlite"])
def test_they_share_a_local_fence(start, kind, tmp_path):
    take_turns(start, kind, tmp_path / "ledger")


@pytest.mark.on("redis")
def test_they_share_a_redis_fence(start, service):
    take_turns(start, "redis", f"redis://{service.node()}")


@pytest.mark.on("postgresql")
@pytest.mark.parametrize("schema", ["public", "billing"])
def test_they_share_a_postgresql_fence(start, service, namespace, schema):
    service.sql(f'CREATE DATABASE "{namespace}"')
    service.sql(f"CREATE SCHEMA IF NOT EXISTS {schema}", database=namespace)
    take_turns(start, "postgresql", f"{service.url}?dbname={namespace}&options=-csearch_path%3D{schema}")
