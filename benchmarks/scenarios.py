"""What is measured. A scenario takes a running service, its name and the scale, and yields its results."""

import contextlib
import itertools
import random
import subprocess
import time
import uuid
from typing import NamedTuple

from benchmarks.contenders import PEERS, TTL, addresses
from benchmarks.remote import OURS, Remote
from tests.children import Child
from tests.servers.base import program
from tests.waiting import in_thread, until

ROUNDS = 7
MAIN = ("redis", "etcd", "zookeeper", "consul")
EVERY = (*MAIN, "sqlite", "postgresql", "kubernetes", "sentinel", "cluster", "redlock")
SCENARIOS = {}


class Result(NamedTuple):
    work: str
    unit: str
    samples: dict[str, list[float]]
    """For each contender, one figure for each round. Ours comes first."""


class Figures(NamedTuple):
    """Of leaderlib alone, by unit."""

    work: str
    values: dict[str, float]


def scenario(*services):
    return lambda function: SCENARIOS.setdefault(function.__name__, (services, function))[1]


def new_name():
    return uuid.uuid4().hex


def lineup(name, *, floor=False):
    return ["leaderlib", *PEERS.get(name, ()), *["floor"] * (floor and name in MAIN)]


@contextlib.contextmanager
def workers(contenders, url, method="pairs"):
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Remote(contender, url)) for contender in contenders]
        for worker in started:
            worker.call(method, 0.2)
        yield started


def alternate(runs, rounds=ROUNDS):
    """Each contender takes a turn in each round, so that a change in the machine's speed meets them all."""
    samples = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            samples[name].append(run())
    return samples


def calls(names, started, *arguments, **options):
    return {n: lambda w=w: w.call(*arguments, **options) for n, w in zip(names, started, strict=True)}


@scenario(*EVERY)
def uncontended(service, name, scale):
    names = lineup(name, floor=True)
    with workers([*names, "leaderlib, elector"], service.url) as (*started, elector):
        for worker in started:  # a JVM needs some thousands of requests to reach its speed
            worker.call("pairs", 4 if name == "zookeeper" else 0.1)
        yield Result("uncontended", "pairs/s", alternate(calls(names, started, "pairs", 0.4)))
        if name not in MAIN:
            return
        yield Result("uncontended, fresh names", "pairs/s", alternate(calls(names, started, "pairs", 0.25, fresh=True)))
        best = calls(names[1:2], started[1:2], "pairs", 0.25)
        decorator = calls(names[:1], started[:1], "pairs", 0.25, decorator=True)
        yield Result("uncontended, decorator", "pairs/s", alternate(decorator | best))
        yield Result("uncontended, elector", "pairs/s", alternate(calls(names[:1], [elector], "pairs", 0.25) | best))
        runs = calls(names, started, "pairs", 0.4, threads=16 * scale)
        runs |= calls(["leaderlib on one thread"], started[:1], "pairs", 0.4)
        yield Result(f"{16 * scale} threads on different names", "pairs/s", alternate(runs))


@scenario(*MAIN)
def latency(service, name, scale):
    names = lineup(name, floor=True)
    for milliseconds in 1, 20:
        with service.proxied() as (url, proxy), workers(names, url) as started:
            proxy.delay = milliseconds / 2000
            work = f"{milliseconds} ms added"
            yield Result(f"uncontended, {work}", "pairs/s", alternate(calls(names, started, "pairs", 0.6), 3))
            yield Result(f"release to next holder, {work}", "ms", _handovers(lineup(name), url, 7, 0.3))


@scenario(*MAIN, "sqlite", "postgresql")
def handover(service, name, scale):
    yield Result("release to next holder", "ms", _handovers(lineup(name), service.url, 25, 0.06))


def _handovers(names, url, rounds, settle):
    def once(holder, waiter):
        holder.call("acquire", name := new_name())
        waiter.send("acquire", name)
        time.sleep(settle + random.random() * 0.1)
        released = holder.call("release")
        acquired = waiter.hear()
        waiter.call("release")
        return (acquired - released) * 1000

    with workers(names, url) as holders, workers(names, url) as waiters:
        pairs = zip(names, holders, waiters, strict=True)
        return alternate({name: lambda pair=pair: once(*pair) for name, *pair in pairs}, rounds)


@scenario(*MAIN, "sqlite", "postgresql")
def contention(service, name, scale):
    def once(fleet):
        lock, start = new_name(), time.monotonic() + 0.05
        for worker in fleet:
            worker.send("contend", lock, start, 2)
        counts, waits = zip(*(worker.hear(300) for worker in fleet), strict=True)
        return sum(counts) / 2, max(waits) * 1000

    with contextlib.ExitStack() as stack:
        fleets = {each: stack.enter_context(workers([each] * 8 * scale, service.url)) for each in lineup(name)}
        samples = alternate({each: lambda fleet=fleet: once(fleet) for each, fleet in fleets.items()}, 3)
    work = f"{8 * scale} processes on one name"
    yield Result(work, "pairs/s", {each: [rate for rate, _ in runs] for each, runs in samples.items()})
    yield Result(f"{work}, longest wait", "ms", {each: [wait for _, wait in runs] for each, runs in samples.items()})


@scenario("redis")
def asynchronous(service, name, scale):
    names = ["leaderlib", "redis-py asyncio"]
    with workers(names, service.url, "async_pairs") as started:
        for tasks in 1, 16:
            runs = calls(names, started, "async_pairs", 0.6, tasks=tasks)
            yield Result(f"async with, {tasks} task{'s' * (tasks > 1)}", "pairs/s", alternate(runs))
        for one_name, which in (True, "one name"), (False, "different names"):
            stalls, threads = zip(*(started[0].call("stall", 1000 * scale, one_name) for _ in range(3)), strict=True)
            work = f"{1000 * scale:,} tasks on {which}"
            yield Result(f"{work}, longest stall of the loop", "ms", {"leaderlib": [each * 1000 for each in stalls]})
            yield Result(work, "threads", {"leaderlib": threads})


@scenario("redis")
def nested(service, name, scale):
    with workers(["leaderlib"] * 2, service.url) as (detecting, blind):
        for tasks in 1000 * scale, 10_000 * scale:
            runs = calls(["leaderlib"], [detecting], "nested", tasks)
            runs |= calls(["without deadlock detection"], [blind], "nested", tasks, detect=False)
            yield Result(f"{tasks:,} tasks that hold a lock each and wait for one more", "s", alternate(runs, 3))


@scenario(*MAIN, "sqlite")
def failover(service, name, scale):
    def once(contender):
        with workers([contender] * 2, service.url) as (holder, waiter):
            holder.call("acquire", lock := new_name())
            waiter.send("acquire", lock)
            time.sleep(0.5)
            killed = time.monotonic()
            holder.kill()
            return (waiter.hear(120) - killed) * 1000

    def wrapped():
        command = [OURS / "leaderlib", "run", new_name(), "--wait", "--ttl", TTL, "--url", service.url, "--"]
        command += ["sh", "-c", "echo 1; exec sleep 60"]
        with Child(command) as holder:
            holder.hear()
            with Child(command) as waiter:
                time.sleep(1.5)
                killed = time.monotonic()
                holder.kill()
                waiter.hear()
                return (time.monotonic() - killed) * 1000

    ours = alternate({"library": lambda: once("leaderlib, fast_failover"), "run": wrapped}, 7)
    # These wait out a TTL, so they do it once, and together.
    slow = {each: in_thread(once, each) for each in lineup(name)}
    peers = {each.replace("leaderlib", "leaderlib by default"): [future.result()] for each, future in slow.items()}
    yield Result("kill -9 to next holder, fast_failover", "ms", {"leaderlib": ours["library"]} | peers)
    yield Result("kill -9 to next command, leaderlib run", "ms", {"leaderlib": ours["run"]})


@scenario(*MAIN, "sqlite")
def command_line(service, name, scale):
    def timed(*command):
        def run():
            start = time.monotonic()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return (time.monotonic() - start) * 1000

        return run

    runs = {"leaderlib": timed(OURS / "leaderlib", "run", "job", "--url", service.url, "--", "true")}
    hosts = ",".join(f"{host}:{port}" for host, port in addresses(service.url))
    if name == "etcd":
        runs["etcdctl lock"] = timed(program("etcdctl"), "--endpoints", hosts, "lock", "job", "true")
    if name == "consul":
        runs["consul lock"] = timed(program("consul", "consul"), "lock", "-http-addr", hosts, "job", "true")
    yield Result("leaderlib run NAME -- true", "ms", alternate(runs))
    if name == "sqlite":
        yield Result("leaderlib --help", "ms", alternate({"leaderlib": timed(OURS / "leaderlib", "--help")}))
        code = "import time; start = time.monotonic(); import leaderlib; print((time.monotonic() - start) * 1000)"
        importing = [OURS / "python", "-c", code]
        yield Result(
            "import leaderlib", "ms", alternate({"leaderlib": lambda: float(subprocess.check_output(importing))})
        )


@scenario(*MAIN)
def queues(service, name, scale):
    with workers(["leaderlib"], service.url) as (worker,):
        for waiters in 10, 100 * scale:
            yield Result(f"{waiters} waiters", "requests a handover", {"leaderlib": [worker.call("queue", waiters)]})


@scenario(*MAIN, "sqlite")
def leases(service, name, scale):
    with workers(["leaderlib"], service.url) as (worker,):
        found = worker.call("leases", 10_000 * scale)
    figures = {
        "lost": found["lost"],
        "threads more than for one": found["threads"],
        "% of a core": found["cpu"] * 100,
        "bytes each": found["bytes"],
        "time of the last over the first": found["last"],
    }
    yield Figures(f"{10_000 * scale:,} leases for three TTLs", figures)


@scenario(*MAIN)
def electors(service, name, scale):
    names = [new_name() for _ in range(1000 * scale)]
    with workers(["leaderlib"] * 2, service.url) as (holder, standby):
        holder.call("hold_all", names)
        threads, connections = standby.call("stand_by", names)
        released = holder.call("release")
        took = standby.call("until_all_lead") - released
    figures = {"threads": threads, "connections": connections, "s until all lead": took}
    yield Figures(f"{len(names):,} electors waiting", figures)


@scenario(*MAIN, "sqlite")
def partitions(service, name, scale):
    count = 1000 * scale

    def settle(fleet):
        def settled():
            time.sleep(0.03)
            shares = [worker.call("led") for worker in fleet]
            whole = sorted(itertools.chain(*shares)) == list(range(count))
            return whole and max(map(len, shares)) - min(map(len, shares)) <= 1

        until(settled, 300)

    def joins(contender):
        group = new_name()
        with workers([contender] * 10, service.url) as fleet:
            for worker in fleet[:9]:
                worker.call("join", group, count)
            settle(fleet[:9])
            start = time.monotonic()
            fleet[9].call("join", group, count)
            settle(fleet)
            return time.monotonic() - start

    names = ["leaderlib", "kazoo"][: 1 + (name == "zookeeper")]
    yield Result(f"{count:,} partitions, a tenth member joins", "s", {each: [joins(each)] for each in names})
