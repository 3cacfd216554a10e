"""Programs that gevent or eventlet has patched. Each runs in a process of its own, and checks itself."""

import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from tests.children import Child
from tests.servers.base import free_port
from tests.servers.certificates import Certificates
from tests.servers.etcd import Etcd
from tests.servers.redis import UNGUARDED, Redis
from tests.servers.zookeeper import ZooKeeper, tls_settings
from tests.test_docs import recipe
from tests.waiting import until

LIBRARIES = {
    "gevent": """
from gevent import Timeout, get_hub, monkey, sleep, spawn
in_native_thread = lambda function: get_hub().threadpool.apply(function)
patch, result = monkey.patch_all, lambda greenlet: greenlet.get()
""",
    "eventlet": """
from eventlet import Timeout, monkey_patch as patch, sleep, spawn
from eventlet.tpool import execute as in_native_thread
result = lambda greenlet: greenlet.wait()
""",
}
PRELUDE = """
import json, os, signal, socket, sys, threading, time, warnings
from os import write
from time import sleep as block_the_hub
warnings.simplefilter("ignore")

def say(value):
    write(1, json.dumps(value).encode() + b"\\n")

def connect(**options):
    return leaderlib.connect(**json.loads(os.environ["OPTIONS"]) | options)

def until(condition, sleep=None):
    for _ in range(6000):
        if condition():
            return
        (sleep or globals()["sleep"])(0.01)
    raise TimeoutError
"""
ORDERS = {
    "patch first": "patch(); import leaderlib; coordinator = connect()",
    "import first": "import leaderlib; patch(); coordinator = connect()",
    "connect first": "import leaderlib; coordinator = connect(); patch()",
    "use first": """
import contextlib, leaderlib
coordinator = connect()
with connect() as rival, rival.lock("job"), contextlib.suppress(leaderlib.LeaderlibError):
    coordinator.elector("job").acquire(timeout=0.2)
with coordinator.lock("job"):
    pass
patch()
until(lambda: coordinator._engine().is_patched)
""",
}

both = pytest.mark.parametrize("library", LIBRARIES)


@pytest.fixture
def start(children, namespace, tmp_path):
    def start(library, code, order=ORDERS["patch first"], **options):
        defaults = {"url": f"sqlite:///{tmp_path}/locks.db", "namespace": namespace, "connect_timeout": 60}
        program = "\n".join([PRELUDE, LIBRARIES[library], order, textwrap.dedent(code)])
        return children(Child([sys.executable, "-c", program], OPTIONS=json.dumps(defaults | options)))

    return start


def succeeds(*programs):
    for program in programs:
        assert program.wait() == 0, program.errors
        assert "Traceback" not in program.errors, program.errors


CONTEND = """
rival, inside, tokens = connect(), [], []

def work(coordinator):
    with coordinator.lock("job", timeout=60) as lease:
        inside.append(lease)
        sleep(0.01)
        assert inside == [lease] == [leaderlib.current_lease()]
        tokens.append(inside.pop().token)

with coordinator.lock("job") as lease:
    waiters = [spawn(work, each) for each in (coordinator, rival, coordinator, rival)]
    sleep(0.2)
    assert not tokens
    readings = [lease.remaining]
    until(lambda: readings.append(lease.remaining) or readings[-1] > readings[-2], block_the_hub)
for waiter in waiters:
    result(waiter)
assert len(tokens) == 4 and tokens == sorted(set(tokens))
"""


def contend(start, url, namespace, orders):
    programs = [
        start(library, CONTEND, ORDERS[order], url=url, ttl=10, namespace=f"{namespace}-{library}-{number}")
        for library in LIBRARIES
        for number, order in enumerate(orders)
    ]
    succeeds(*programs)


def test_greenlets_take_turns_and_a_blocked_hub_stops_no_renewal(service, start, namespace):
    contend(start, service.url.replace("127.0.0.1", "localhost"), namespace, ["patch first", "connect first"])


@pytest.mark.parametrize("server", ["redis", "etcd", "zookeeper"])
def test_tls_works_whenever_the_patch_comes(server, start, namespace, tmp_path):
    files, port = Certificates(tmp_path / "tls"), free_port()
    services = {
        "redis": Redis,
        "etcd": lambda: Etcd(tls=files),
        "zookeeper": lambda: ZooKeeper(settings=tls_settings(files, tmp_path, port)),
    }
    with services[server]() as service:
        url = f"zookeepers://localhost:{port}?{files.query}" if server == "zookeeper" else service.url
        if server == "redis":
            identity = f"tls-cert-file {files.server_cert}", f"tls-key-file {files.server_key}"
            service.node(f"tls-port {port}", *identity, f"tls-ca-cert-file {files.ca}")
            url = f"rediss://localhost:{port}?{UNGUARDED}&{files.query}"
        contend(start, url, namespace, ["import first", "use first"])


@pytest.mark.on("kubernetes")
def test_a_credential_plugin_can_be_run(service, start):
    version = "client.authentication.k8s.io/v1"
    credential = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": service.token}})
    config = service.kubeconfig({"exec": {"apiVersion": version, "command": "echo", "args": [credential]}})
    url = f"kubernetes://?kubeconfig={config}"
    succeeds(*[start(library, "with coordinator.lock('job'): pass", url=url) for library in LIBRARIES])


@pytest.mark.on("redis")
@both
def test_a_backend_object_that_was_used_before_the_patch_works_after_it(library, service, start):
    order = f"""
import leaderlib, redis
from leaderlib.backends.redis import RedisBackend
coordinator = connect(url=RedisBackend(redis.Redis(port={service.nodes[0].port}), restart_guard=False))
with coordinator.lock("job"): pass
patch()
"""
    succeeds(start(library, CONTEND, order, url=service.url, ttl=10))


@pytest.mark.on("consul", "zookeeper")
def test_it_works_where_threads_are_left_unpatched(service, start):
    order = "patch(thread=False); import leaderlib; coordinator = connect()"
    programs = [
        start(name, CONTEND, order, url=service.url, ttl=10, namespace=f"{name}-{os.getpid()}") for name in LIBRARIES
    ]
    succeeds(*programs)


def test_a_lease_is_kept_while_python_is_busy_for_most_of_a_ttl(start):
    code = """
    with coordinator.lock(str(os.getpid())) as lease:
        end = time.monotonic() + 4.5
        while time.monotonic() < end:
            pass
        assert lease.valid
    """
    succeeds(*[start(library, code, ttl=6) for library in LIBRARIES])


@both
@pytest.mark.on("redis")
def test_a_lease_and_a_campaign_from_before_the_patch_go_on(library, service, start):
    order = """
import leaderlib
coordinator = connect()
elector = coordinator.elector("leader")
elector.start(lambda lease: None)
until(lambda: elector.is_leader, block_the_hub)
"""
    code = """
    with coordinator.lock("outer") as lease:
        patch()
        with coordinator.lock("inner"):
            pass
        readings = [lease.remaining]
        until(lambda: readings.append(lease.remaining) or readings[-1] > readings[-2])
        assert elector.is_leader
    elector.stop()
    with connect().lock_all(["outer", "leader"], timeout=30):
        until(lambda: coordinator._engine().is_patched)
    """
    program = start(library, textwrap.dedent(code) + CONTEND, order, url=service.url, ttl=10)
    succeeds(program)
    assert program.errors.count("patch before taking a lease") == 1


@both
def test_a_greenlet_that_asks_for_its_own_lock_gets_deadlock_and_another_waits(library, start):
    code = """
    def ask():
        assert leaderlib.current_lease() is None
        with coordinator.lock("job", timeout=0.1):
            pass

    def outcome():
        try:
            ask()
        except leaderlib.LeaderlibError as error:
            return type(error).__name__

    with coordinator.lock("job"):
        assert result(spawn(outcome)) == "Busy"
        try:
            with coordinator.lock("job"):
                sys.exit("it entered twice")
        except leaderlib.Deadlock:
            pass
    """
    succeeds(start(library, code))


@both
@pytest.mark.on("redis")
def test_a_timeout_or_a_kill_at_any_point_leaves_nothing_held(library, service, start):
    code = """
    rival = connect()

    def work(coordinator):
        with coordinator.lock("job"), coordinator.lock_all(["a", "b"]):
            sleep(0)

    def limited(seconds):
        with Timeout(seconds, False):
            work(coordinator)

    for step in range(60):
        other, victim, timed = spawn(work, rival), spawn(work, coordinator), spawn(limited, step / 4000)
        sleep(step / 5000)
        victim.kill()
        result(other), result(timed)
    for each in rival, coordinator:
        with each.lock_all(["job", "a", "b"], timeout=20):
            pass
    (session,) = coordinator._engine().sessions.all()
    until(lambda: not session.ledger.wanted and not session.ledger.orphans)
    """
    succeeds(start(library, code, url=service.url, ttl=60))


@both
def test_callbacks_hooks_and_log_handlers_run_in_the_applications_hub(library, start):
    code = """
    import logging
    near, far = socket.socketpair()
    threads, turn = {}, threading.Lock()

    def note(name):
        with turn:
            spawn(far.send, b".")
            near.recv(1)  # waits in the hub, so it fails on any other thread
        threads[name] = threading.get_native_id()

    class Handler(logging.Handler):
        def emit(self, record):
            note("log")

    logging.getLogger("leaderlib").addHandler(Handler())
    coordinator.on_event(lambda event: note(event.kind))
    elector = coordinator.elector("leader", healthy=lambda: note("healthy") or True)
    elector.start(lambda lease: note("on_elected"), lambda lease: note("on_lost"))
    until(lambda: "on_elected" in threads)
    connect().evict("leader")
    until(lambda: threads.keys() >= {"healthy", "acquired", "on_lost", "lost", "log"})
    elector.stop()
    assert set(threads.values()) == {threading.get_native_id()}, threads
    """
    succeeds(start(library, code, ttl=5))


@both
def test_coordinators_run_their_campaigns_and_partitions_side_by_side(library, start):
    code = """
    led = set()

    def lead(partition, lease):
        led.add(partition.number)
        lease.wait_for_stop()

    electors = [each.elector(f"leader-{n}") for n, each in enumerate([coordinator, connect()])]
    for elector in electors:
        elector.start(lambda lease: None)
    members = [connect().partitions("shards", count=4) for _ in range(2)]
    running = [spawn(member.run, lead) for member in members]
    until(lambda: len(led) == 4 and all(elector.is_leader for elector in electors))
    with coordinator.group("workers").join():
        assert len(coordinator.group("workers").members()) == 1
    for each in *electors, *members:
        each.stop()
    for greenlet in running:
        result(greenlet)
    """
    succeeds(start(library, code))


@both
@pytest.mark.on("redis")
def test_a_forked_child_starts_afresh_and_its_parents_waiters_do_not_resume_there(library, service, start):
    code = """
    rival, parent = connect(), os.getpid()

    def wait():
        with rival.lock("job"):
            say(os.getpid() == parent)

    with coordinator.lock("job") as lease:
        waiter = spawn(wait)
        sleep(0.2)
        if not (child := os.fork()):
            with coordinator.lock("other"):
                sleep(1.5)
            os._exit(lease.valid)
        assert os.waitpid(child, 0)[1] == 0
    result(waiter)
    """
    program = start(library, code, url=service.url, ttl=10)
    succeeds(program)
    assert (program.hear(), program.lines.get(timeout=20)) == (True, None)


@both
def test_an_idle_leader_does_not_spin_and_releases_at_exit(library, start, connect_to, tmp_path):
    code = """
    coordinator.elector("leader").acquire()
    campaign = coordinator.elector("other")
    campaign.start(lambda lease: None)
    until(lambda: campaign.is_leader)
    before = time.process_time()
    sleep(1)
    assert time.process_time() - before < 0.3
    """
    succeeds(start(library, code, ttl=600))
    with connect_to(f"sqlite:///{tmp_path}/locks.db").lock_all(["leader", "other"], timeout=0):
        pass


@both
def test_exit_handlers_can_lock_and_then_no_greenlet_wakes_to_crash_the_interpreter(library, start):
    order = "import atexit; atexit.register(lambda: last_handler()); " + ORDERS["patch first"]
    code = """
    import posix
    from leaderlib import hubs

    def tick():
        while True:
            sleep(0.001)

    class DuringShutdown:
        def __del__(self, pause=block_the_hub, write=posix.write, listdir=posix.listdir):
            pause(0.1)
            write(1, b"%d\\n" % len(listdir("/proc/self/task")))

    def last_handler():
        with connect() as late, late.lock("job"):
            say(len(os.listdir("/proc/self/task")))

    hubs.own().spawn(tick)
    sys.modules["witness"] = DuringShutdown()
    """
    program = start(library, code, order, url="memory://")
    succeeds(program)
    assert program.hear() == program.hear()  # Python ends a thread that wakes


@both
def test_a_lone_greenlet_can_wait_and_sigterm_drains_its_work(library, start, connect_to, tmp_path):
    code = """
    def work(lease):
        say("leading")
        lease.wait_for_stop()
        say("drained")

    say("waiting")
    coordinator.elector("leader").run(work)
    """
    coordinator = connect_to(f"sqlite:///{tmp_path}/locks.db")
    with coordinator.lock("leader"):
        program = start(library, code, ttl=600)
        assert program.hear() == "waiting"
    assert program.hear() == "leading"
    program.signal(signal.SIGTERM)
    assert (program.hear(), program.wait()) == ("drained", -signal.SIGTERM)
    with coordinator.lock("leader", timeout=0):
        pass


@both
def test_a_signal_handler_can_stop_an_elector(library, start):
    code = """
    elector = coordinator.elector("leader")
    elector.start(lambda lease: None)
    until(lambda: elector.is_leader)
    signal.signal(signal.SIGALRM, lambda *_: elector.stop())
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with connect().lock("leader", timeout=30):
        pass
    """
    succeeds(start(library, code, ttl=600))


@both
def test_threads_can_be_started_on_both_os_threads_at_once(library, start):
    code = """
    import logging
    from leaderlib import hubs
    sys.setswitchinterval(1e-5)

    def start_threads():
        for _ in range(2000):
            (thread := threading.Thread(target=logging.getLogger, args=["any"])).start()
            thread.join()

    in_background = spawn(hubs.call, hubs.own().spawn, start_threads)
    start_threads()
    result(in_background)
    """
    succeeds(start(library, code))


@both
def test_a_lock_works_on_a_native_thread_and_in_asyncio(library, start):
    code = """
    import asyncio

    def on_thread():
        with coordinator.lock("job"):
            pass

    async def in_task():
        async with coordinator.lock("job"):
            await asyncio.sleep(0.01)

    async def main():
        await asyncio.gather(in_task(), in_task())

    in_native_thread(on_thread)
    asyncio.run(main())
    """
    succeeds(start(library, code))


def test_green_threads_without_green_sockets_are_refused_where_a_watch_would_block(start):
    url, order = f"etcd://127.0.0.1:{free_port()}", "patch(socket=False); import leaderlib; coordinator = connect()"
    program = start("gevent", "coordinator.elector('job').leader()", order, url=url)
    assert program.wait() == 1
    assert "patch sockets too" in program.errors


def test_a_program_without_green_threads_imports_neither_library(children):
    code = """
    with coordinator.lock("job"):
        say(sorted({"gevent", "eventlet", "greenlet", "leaderlib.core.runtime.green"} & sys.modules.keys()))
    """
    assert children(Child.python(code, url="memory://")).hear() == []


@pytest.mark.usefixtures("as_a_user")
@pytest.mark.parametrize("preload", ["", "--preload"])
def test_one_of_gunicorns_gevent_workers_leads_and_another_takes_over(preload, children, redis_url):
    Path("gunicorn.conf.py").write_text(recipe('python title="gunicorn.conf.py"'))
    command = f"gunicorn --workers 2 -k gevent {preload} --bind unix:socket wsgiref.simple_server:demo_app"
    server = children(Child(command.split(), LEADERLIB_URL=f"{redis_url}?{UNGUARDED}&namespace=gevent{preload}"))
    first = server.hear()
    assert server.lines.empty()
    os.kill(first, signal.SIGKILL)
    second = server.hear()
    assert second != first
    os.kill(second, signal.SIGTERM)
    assert server.hear() != second
    assert "Traceback" not in server.errors


TASKS = """
import time
from celery import Celery
import leaderlib

app = Celery("green")
coordinator = leaderlib.connect()

@app.task(ignore_result=True)
def count():
    with coordinator.lock("counter"), open("turns", "a", buffering=1) as turns:
        print("in", file=turns)
        time.sleep(0.05)
        print("out", file=turns)

if __name__ == "__main__":
    for _ in range(5):
        app.send_task("green.count", queue=QUEUE)
"""


@both
@pytest.mark.usefixtures("as_a_user")
def test_tasks_in_celerys_green_pools_take_turns(library, children, redis_url):
    Path("green.py").write_text(TASKS.replace("QUEUE", repr(library)))
    command = f"celery -A green worker -P {library} -c 5 --queues {library} --without-mingle --without-gossip"
    children(Child(command.split(), CELERY_BROKER_URL=redis_url))
    assert children(Child([sys.executable, "green.py"], CELERY_BROKER_URL=redis_url)).wait() == 0
    turns = Path("turns")
    until(lambda: turns.exists() and turns.read_text().count("out") == 5, 90)
    assert turns.read_text().split() == ["in", "out"] * 5
