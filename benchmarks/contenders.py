"""Each contender takes a URL and returns `lock(name)`, a context manager. Peers keep their defaults, but the TTL."""

import base64
import contextlib
import json
import os
import re
import socket
import threading

TTL = 10


def addresses(url):
    return [(host, int(port)) for host, port in re.findall(r"(127\.0\.0\.1):(\d+)", url)]


def coordinator(url, **options):
    import leaderlib

    return leaderlib.connect(url, ttl=TTL, **options)


def ours(url):
    return coordinator(url).lock


def ours_guarded(url):
    return coordinator(url, fast_failover=True).lock


def ours_elector(url):
    elector = coordinator(url).elector

    class Leading:
        def __init__(self, name):
            self.elector = elector(name)

        def __enter__(self):
            self.elector.acquire()

        def __exit__(self, *_):
            self.elector.resign()

    return Leading


def redis_py(url):
    import redis

    client = redis.Redis(*addresses(url)[0])
    return lambda name: client.lock(name, timeout=TTL)


def redis_py_async(url):
    import redis.asyncio

    host, port = addresses(url)[0]
    client = redis.asyncio.Redis(host=host, port=port)
    return lambda name: client.lock(name, timeout=TTL)


def python_redis_lock(url):
    import redis
    import redis_lock

    client = redis.Redis(*addresses(url)[0], socket_timeout=None)  # or its BLPOP raises after 5 s
    return lambda name: redis_lock.Lock(client, name, expire=TTL, auto_renewal=True)


def pottery_redlock(url):
    import pottery
    import redis

    masters = {redis.Redis(*address) for address in addresses(url)}
    return lambda name: pottery.Redlock(key=name, masters=masters, auto_release_time=TTL)


def tooz(url):
    from tooz import coordination

    host, port = addresses(url)[0]
    scheme = "etcd3+http" if url.startswith("etcd") else "redis"
    client = coordination.get_coordinator(
        f"{scheme}://{host}:{port}?timeout={TTL}&lock_timeout={TTL}", os.urandom(8).hex().encode()
    )
    client.start(start_heart=True)
    return lambda name: client.get_lock(name.encode())


def python_etcd3(url):
    import etcd3
    import tenacity

    client = etcd3.client(*addresses(url)[0])
    retry = tenacity.retry

    def retry_as_it_once_was(wait, **options):
        """Its lock waits through a signature that tenacity has dropped, and would crash under contention."""
        return retry(wait=lambda state: wait(state.attempt_number, state.seconds_since_start), **options)

    tenacity.retry = retry_as_it_once_was

    @contextlib.contextmanager
    def lock(name):
        held = client.lock(name, ttl=TTL)
        held.acquire(timeout=None)  # `with` would enter after 10 s, without the lock
        yield
        held.release()

    return lock


def kazoo_client(url):
    from kazoo.client import KazooClient

    client = KazooClient("{}:{}".format(*addresses(url)[0]), timeout=TTL)
    client.start()
    return client


def kazoo(url):
    client = kazoo_client(url)
    return lambda name: client.Lock(f"/kazoo/{name}")


def consul_recipe(url):
    """The steps of Consul's leader-election guide: a session, acquire or block on the key, release."""
    import consul

    client = consul.Consul(*addresses(url)[0])

    @contextlib.contextmanager
    def lock(name):
        session, index = client.session.create(ttl=TTL), None
        while not client.kv.put(name, "holder", acquire=session):
            index, _ = client.kv.get(name, index=index, wait="1s")
            client.session.renew(session)
        yield
        client.kv.put(name, "holder", release=session)
        client.session.destroy(session)

    return lock


def floor(url):
    """No lock at all: a write and a delete, on a bare socket, or through kazoo on ZooKeeper."""
    local = threading.local()

    def exchange(request):
        if not hasattr(local, "socket"):
            local.socket = socket.create_connection(addresses(url)[0])
            local.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        local.socket.sendall(request.encode())
        reply = local.socket.recv(65536)
        assert reply.startswith((b"+", b":", b"HTTP/1.1 200")), reply

    def http(method, path, body=""):
        exchange(f"{method} {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}")

    def etcd(path):
        return lambda name: http("POST", path, json.dumps({"key": base64.b64encode(name.encode()).decode()}))

    if url.startswith("zookeeper"):
        client = kazoo_client(url)
        write, delete = (lambda name: client.create(f"/{name}", ephemeral=True)), lambda name: client.delete(f"/{name}")
    else:
        write, delete = {
            "redis": (lambda name: exchange(f"SET {name} 1\r\n"), lambda name: exchange(f"DEL {name}\r\n")),
            "etcd": (etcd("/v3/kv/put"), etcd("/v3/kv/deleterange")),
            "consul": (lambda name: http("PUT", f"/v1/kv/{name}", "1"), lambda name: http("DELETE", f"/v1/kv/{name}")),
        }[url.partition(":")[0]]

    class Pair:
        def __init__(self, name):
            self.name = name

        def __enter__(self):
            write(self.name)

        def __exit__(self, *_):
            delete(self.name)

    return Pair


CONTENDERS = {
    "leaderlib": ours,
    "leaderlib, fast_failover": ours_guarded,
    "leaderlib, elector": ours_elector,
    "redis-py": redis_py,
    "redis-py with hiredis": redis_py,
    "redis-py asyncio": redis_py_async,
    "python-redis-lock": python_redis_lock,
    "pottery": pottery_redlock,
    "tooz": tooz,
    "python-etcd3": python_etcd3,
    "kazoo": kazoo,
    "Consul's recipe": consul_recipe,
    "floor": floor,
}

PEERS = {
    "redis": ["redis-py", "redis-py with hiredis", "tooz", "python-redis-lock"],
    "etcd": ["python-etcd3", "tooz"],
    "zookeeper": ["kazoo"],
    "consul": ["Consul's recipe"],
    "redlock": ["pottery"],
}
