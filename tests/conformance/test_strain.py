"""A distant service, a busy interpreter, a shortage of descriptors or threads, and a crowd of callers."""

import contextlib
import socket
import threading
import time

import pytest

from leaderlib.clock import now
from tests.backends.probes import bare, outlives
from tests.conformance.test_contract import Client, soon
from tests.waiting import in_thread, until

REMOTE = ("redis", "sentinel", "redlock", "etcd", "consul", "zookeeper", "postgresql", "kubernetes")
"""One service for each way of connecting."""


@contextlib.contextmanager
def wholly_proxied(service, monkeypatch):
    """Like `proxied`, but also for the servers whose addresses a client learns from the service."""
    with service.proxied() as (url, proxy):
        routes = {node.port: proxy.route(node.port) for node in service.nodes} if "network" in service.lacks else {}
        look_up = socket.getaddrinfo

        def reroute(host, port, *arguments, **options):
            is_proxy = threading.current_thread().name == "proxy"
            return look_up(host, port if is_proxy else routes.get(port, port), *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", reroute)
        yield url, proxy


# A distant service


@pytest.mark.on(*REMOTE)
def test_default_settings_connect_and_renew_over_a_450_ms_round_trip(service, connect_to, monkeypatch):
    with wholly_proxied(service, monkeypatch) as (url, proxy), connect_to(url) as coordinator:
        proxy.delay = 0.225
        with coordinator.lock("job") as lease:
            outlives(lease, 1)
            proxy.delay = 0


@pytest.mark.on("redis", "zookeeper")
def test_a_distant_holder_connects_again_in_time_after_a_reset(service, connect_to):
    with service.proxied() as (url, proxy), connect_to(url) as coordinator, coordinator.lock("job") as lease:
        proxy.delay = 0.225
        proxy.reset()
        outlives(lease, 1)
        proxy.delay = 0


@pytest.fixture
def slow_lookups(monkeypatch):
    """Every name stands for 127.0.0.1, after 2 s. Those in the set that this gives are never answered."""
    look_up, hanging, ended = socket.getaddrinfo, set(), threading.Event()

    def slowly(host, port, *arguments, flags=0, **options):
        if not flags & socket.AI_NUMERICHOST and isinstance(host, bytes):
            ended.wait(60 if host.decode() in hanging else 2)
            host = "127.0.0.1"
        return look_up(host, port, *arguments, flags=flags, **options)

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    yield hanging
    ended.set()


@pytest.mark.on("redis", "sentinel", "postgresql")
def test_default_settings_connect_when_a_name_lookup_takes_two_seconds(service, connect_to, namespace, slow_lookups):
    with connect_to(service.url.replace("127.0.0.1", f"{namespace}.invalid")).lock("job") as lease:
        assert lease.valid


@pytest.mark.on("etcd")
def test_slow_lookups_of_many_endpoints_overlap(service, connect_to, namespace, slow_lookups):
    hosts = ",".join(f"{number}.{namespace}.invalid:{service.endpoints[0].port}" for number in range(9))
    with connect_to(f"etcd://{hosts}").lock("job") as lease:
        assert lease.valid


@pytest.mark.on("redis")
def test_a_lookup_that_hangs_does_not_outlast_the_resolvers_outage(service, connect_to, namespace, slow_lookups):
    slow_lookups.add(host := f"{namespace}.invalid")
    threading.Timer(0.5, slow_lookups.clear).start()
    with connect_to(service.url.replace("127.0.0.1", host), connect_timeout=8).lock("job") as lease:
        assert lease.valid


@pytest.mark.on("etcd", "zookeeper")
def test_two_silent_endpoints_leave_time_for_a_third(service, connect_to):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        silent = "".join(f"127.0.0.1:{each.getsockname()[1]}," for each in (one, two))
        with connect_to(service.url.replace("://", f"://{silent}")).lock("job") as lease:
            assert lease.valid


# A busy interpreter

HOG = """
    import ctypes, threading
    turns = 0

    def hog(seconds):
        global turns
        while True:
            ctypes.PyDLL(None).usleep(round(seconds * 1e6))  # keeps the GIL, but leaves the core to others
            turns += 1
"""


@pytest.mark.on(*REMOTE, "cluster")
def test_a_renewal_is_one_write_to_each_server_and_needs_no_new_connection(service, namespace, monkeypatch):
    servers = {"sentinel": 4, "redlock": 3}.get(type(service).__name__.lower(), 1)
    with wholly_proxied(service, monkeypatch) as (url, proxy), contextlib.closing(Holder(url, namespace)) as holder:

        def writes():
            before = proxy.requests
            holder.renew(soon())
            return proxy.requests - before

        until(lambda: writes() <= servers, 5)  # a server that a busy machine holds up is dialled again


@pytest.mark.on("sentinel", "redlock", "etcd", "sqlite")
def test_a_renewal_waits_for_the_gil_at_most_twice(service, spawn, namespace):
    """A lease has time for three such waits of 1.5 s. A busy machine adds more, so three good tries are enough."""
    child = spawn(
        HOG
        + f"""
    from tests.conformance.test_contract import Client, soon
    client = Client({service.url!r}, {namespace!r})
    held = client.take("lock/job")
    client.backend.renew(client.session, [held], soon())
    threading.Thread(target=hog, args=[0.06], daemon=True).start()
    waits = []
    while len(waits) < 30 and sum(each <= 2 for each in waits) < 3:
        time.sleep(0.001)
        before = turns
        assert held.id in client.backend.renew(client.session, [held], soon())
        waits.append(turns - before)
    say(waits)
    """
    )
    waits = child.hear()
    assert sum(each <= 2 for each in waits) == 3, waits


@pytest.mark.on("redis")
def test_a_lease_outlives_a_thread_that_keeps_the_gil_for_a_tenth_of_the_ttl_at_a_time(spawn):
    child = spawn(
        HOG
        + """
    with coordinator.lock("job") as lease:
        threading.Thread(target=hog, args=[0.75], daemon=True).start()
        time.sleep(6)
        say(lease.valid)
    """,
        ttl=7.5,
    )
    assert child.hear() is True


@pytest.mark.on("redlock", "etcd")
def test_a_reply_that_arrived_while_another_thread_kept_the_gil_is_no_timeout(service, spawn, namespace):
    """On a busy machine the GIL may be lost before the request has left, so one good try is enough."""
    code = f"""
    from tests.conformance.test_contract import Client, soon
    client = Client({service.url!r}, {namespace!r})
    held = client.take(f"lock/{{os.getpid()}}")
    threading.Thread(target=hog, args=[1], daemon=True).start()
    try:
        say(held.id in client.backend.renew(client.session, [held], now() + 0.9))
    except leaderlib.Unavailable:
        say(False)
    """
    assert any(spawn(HOG + code).hear() for _ in range(8))


# A shortage


@pytest.mark.on(*REMOTE, "sqlite")
def test_a_second_without_descriptors_or_threads_and_a_reset_is_ridden_out(service, spawn):
    with contextlib.ExitStack() as stack:
        url, proxy = (service.url, None) if "sqlite" in service.url else stack.enter_context(service.proxied())
        child = spawn(
            """
            import resource, threading

            def refuse(thread):
                raise RuntimeError("can't start new thread")

            def end_shortage():
                input()
                time.sleep(1)
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                threading.Thread.start = start

            limits, start = resource.getrlimit(resource.RLIMIT_NOFILE), threading.Thread.start
            with coordinator.lock("job") as lease:
                time.sleep(1)  # the first renewal falls in the shortage
                (ending := threading.Thread(target=end_shortage)).start()
                modules, end = set(sys.modules), now() + lease.remaining
                threading.Thread.start = refuse
                resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
                say("short")
                time.sleep(0.1)
                with coordinator.lock("other"):
                    ending.join()
                while lease.valid and now() + lease.remaining < end + 0.05:
                    time.sleep(0.01)
                say(lease.valid, sorted(set(sys.modules) - modules))
            """,
            url=url.replace("127.0.0.1", "localhost"),
            ttl=9,
        )
        assert child.hear() == "short"
        if proxy:
            proxy.reset()
        child.tell()
        assert child.hear() == [True, []]


@pytest.mark.on(*REMOTE, "sqlite")
def test_an_elector_leads_once_a_shortage_of_descriptors_and_threads_has_passed(spawn):
    child = spawn(
        """
        import resource, signal, threading

        def refuse(thread):
            raise RuntimeError("can't start new thread")

        def give_descriptors(*_):
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            signal.signal(signal.SIGALRM, lambda *_: setattr(threading.Thread, "start", start))
            signal.setitimer(signal.ITIMER_REAL, 0.2)

        limits, start = resource.getrlimit(resource.RLIMIT_NOFILE), threading.Thread.start
        threading.Thread.start = refuse
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        signal.signal(signal.SIGALRM, give_descriptors)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        say(coordinator.elector("job").run(lambda lease: lease.valid))
        """,
        ttl=15,
    )
    assert child.hear() is True


@pytest.mark.on(*REMOTE, "sqlite")
def test_a_watch_that_found_no_thread_is_resumed(service, namespace, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with bare(service.url, namespace) as backend:
        woken = threading.Event()
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            backend.watch("lock/job", woken.set)
        backend.resume_watches()
        assert woken.wait(20)


# A crowd


@pytest.mark.on(*REMOTE)
def test_two_hundred_callers_in_a_pause_share_a_few_connections(service, namespace, monkeypatch):
    with wholly_proxied(service, monkeypatch) as (url, proxy), contextlib.closing(Holder(url, namespace)) as holder:
        backend, claims = holder.backend, [holder.take(f"lock/{number}") for number in range(200)]
        holder.renew(soon())
        proxy.hold("replies")
        calls = [in_thread(backend.release, claim, now() + 60) for claim in claims]
        time.sleep(0.3)
        assert proxy.connections <= 30
        proxy.heal()
        for call in calls:
            call.result(60)
        until(lambda: proxy.connections <= 30)


# The end


def test_disconnecting_twice_frees_every_thread_and_descriptor(service, spawn, namespace):
    child = spawn(
        f"""
        import gc, threading
        from tests.backends.probes import watching
        from tests.conformance.test_contract import Client, soon
        from tests.waiting import until

        gc.disable()  # so that nothing is freed by luck
        before = len(os.listdir("/dev/fd"))
        client = Client({service.url!r}, {namespace!r})
        client.backend.renew(client.session, [client.take("lock/job")], soon())
        watching(client.backend, "lock/job")
        client.backend.read("lock/job", soon())
        client.backend.disconnect()
        client.backend.disconnect()
        until(lambda: threading.active_count() == 1 and len(os.listdir("/dev/fd")) == before)
        say("freed")
        """
    )
    assert child.hear() == "freed"


def test_surveys_and_reads_may_overlap_the_renewals_of_their_session(service, namespace):
    def monitor():
        while not done.is_set():
            holder.backend.survey({}, soon())
            assert holder.backend.ids("lock/job", soon()) == [holder.held.id]

    done = threading.Event()
    with contextlib.closing(Holder(service.url, namespace)) as holder:
        monitoring = in_thread(monitor)
        try:
            for _ in range(20):
                holder.renew(soon())
        finally:
            done.set()
        monitoring.result(30)


class Holder(Client):
    """A bare backend with one claim."""

    def __init__(self, url, namespace):
        super().__init__(url, namespace)
        self.held = self.take("lock/job")

    def renew(self, deadline):
        assert self.held.id in self.backend.renew(self.session, [self.held], deadline)

    def close(self):
        self.backend.disconnect()
