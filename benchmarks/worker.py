"""One contender in a process of its own. Each line of input names a method; each line of output is its result."""

import asyncio
import itertools
import json
import os
import sys
import threading
import time

from benchmarks.contenders import CONTENDERS, TTL, coordinator, kazoo_client

now = time.monotonic


class Worker:
    def __init__(self, contender, url):
        self.url = url
        if not contender.startswith("leaderlib") and "hiredis" not in contender:
            sys.modules["hiredis"] = None  # which no peer installs by default
        self.lock = CONTENDERS[contender](url)
        self.loop = asyncio.new_event_loop()
        self.numbers = itertools.count()
        self.prefix = os.urandom(4).hex()

    def fresh_name(self):
        return f"{self.prefix}-{next(self.numbers)}"

    def pairs(self, seconds, fresh=False, decorator=False, threads=1):
        """Acquisitions and releases a second, with nobody else on the name."""
        lock, counts = self.lock, []

        def use(name):
            with lock(name):
                pass

        if decorator:
            use = lock.__self__.singleton("{name}")(lambda name: None)

        def loop():
            name, count = self.fresh_name(), 0
            while now() < end:
                use(self.fresh_name() if fresh else name)
                count += 1
            counts.append(count)

        end = (start := now()) + seconds
        others = [threading.Thread(target=loop) for _ in range(threads - 1)]
        for thread in others:
            thread.start()
        loop()
        for thread in others:
            thread.join()
        assert len(counts) == threads
        return sum(counts) / (now() - start)

    def async_pairs(self, seconds, tasks=1):
        async def loop():
            name, count = self.fresh_name(), 0
            while now() < end:
                async with self.lock(name):
                    count += 1
            return count

        async def main():
            return await asyncio.gather(*(loop() for _ in range(tasks)))

        end = (start := now()) + seconds
        return sum(self.loop.run_until_complete(main())) / (now() - start)

    def stall(self, tasks, one_name):
        """The longest that the loop was held up while so many tasks each took a lock, and the most threads."""

        async def use(name):
            async with self.lock(name):
                await asyncio.sleep(0)

        async def main():
            longest = threads = 0
            work = asyncio.gather(*(use(self.prefix if one_name else self.fresh_name()) for _ in range(tasks)))
            while not work.done():
                before = now()
                await asyncio.sleep(0.001)
                longest, threads = max(longest, now() - before), max(threads, threading.active_count())
            await work
            return longest, threads

        return self.loop.run_until_complete(main())

    def acquire(self, name):
        self.held = self.lock(name)
        self.held.__enter__()
        return now()

    def release(self):
        moment = now()
        self.held.__exit__(None, None, None)
        time.sleep(0.01)  # so that reporting does not compete with the handover
        return moment

    def nested(self, tasks, detect=True):
        """Seconds until every task has had one shared name, while it holds a name of its own."""
        import asyncio

        if not detect:
            self.lock.__self__._engine().waiting.deadlocks.add = lambda _: None
        ledger = self.fresh_name()

        async def settle():
            async with self.lock(self.fresh_name()), self.lock(ledger):
                await asyncio.sleep(0)

        async def main():
            await asyncio.gather(*(settle() for _ in range(tasks)))

        start = now()
        asyncio.run(main())
        return now() - start

    def contend(self, name, start, seconds):
        """How often it got the name, and its longest wait."""
        time.sleep(max(start - now(), 0))
        count = longest = 0
        while (asked := now()) < start + seconds:
            with self.lock(name):
                longest = max(longest, now() - asked)
                count += now() < start + seconds
        return count, longest

    def queue(self, waiters):
        """Requests for each handover down a queue of so many coordinators."""
        name, requests, got = self.fresh_name(), itertools.count(), threading.Semaphore(0)
        coordinators = [coordinator(self.url) for _ in range(waiters)]

        def counted(method):
            return lambda *arguments: (next(requests), method(*arguments))[1]

        def wait(each):
            with each.lock(name):
                time.sleep(0.005)
            got.release()

        with self.lock(name):
            for count, each in enumerate(coordinators, 1):
                backend = each._engine().service._backend
                for method in "claim", "release", "read", "watch":
                    setattr(backend, method, counted(getattr(backend, method)))
                if type(backend).ids.__qualname__ != "Backend.ids":  # which calls read
                    backend.ids = counted(backend.ids)
                threading.Thread(target=wait, args=[each]).start()
                while len(backend.ids(f"queue/{name}", time.clock_gettime(time.CLOCK_BOOTTIME) + 10)) < count:
                    time.sleep(0.002)
            time.sleep(0.5)
            before = next(requests)
        for _ in coordinators:
            got.acquire()
        total = next(requests) - before
        for each in coordinators:
            each.close()
        return total / waiters

    def leases(self, count):
        import psutil

        elector, process = self.lock.__self__.elector, psutil.Process()
        leases, times = [elector(self.fresh_name()).acquire()], []
        time.sleep(TTL / 4)
        threads, memory = threading.active_count(), process.memory_info().rss
        for _ in range(count):
            before = now()
            leases.append(elector(self.fresh_name()).acquire())
            times.append(now() - before)
        memory = process.memory_info().rss - memory
        cpu = time.process_time()
        time.sleep(3 * TTL)
        first, last = (sorted(part)[len(part) // 2] for part in (times[: count // 10], times[-count // 10 :]))
        return {
            "lost": sum(not lease.valid for lease in leases),
            "threads": threading.active_count() - threads,
            "cpu": (time.process_time() - cpu) / (3 * TTL),
            "bytes": memory / count,
            "last": last / first,
        }

    def hold_all(self, names):
        self.held = self.lock.__self__.lock_all(names)
        self.held.__enter__()

    def stand_by(self, names):
        """Threads and connections of so many waiting electors, once all of them are in their queues."""
        import psutil

        engine = self.lock.__self__._engine()
        self.electors = [self.lock.__self__.elector(name) for name in names]
        for elector in self.electors:
            elector.start()
        while len(engine.watches._wakeups) < len(names):
            assert all(elector._campaign.running for elector in self.electors), "a campaign has ended"
            time.sleep(0.1)
        threads = threading.active_count()
        return threads, len(psutil.Process().net_connections())

    def until_all_lead(self):
        while not all(elector.is_leader for elector in self.electors):
            time.sleep(0.01)
        return now()

    def join(self, name, count):
        self.leading = set()
        if not hasattr(self.lock, "__self__"):
            threading.Thread(target=self._partition_with_kazoo, args=[name, count], daemon=True).start()
            return

        def lead(partition, lease):
            self.leading.add(partition.number)
            lease.wait_for_stop()
            self.leading.discard(partition.number)

        self.lock.__self__.partitions(name, count=count).start(lead)

    def _partition_with_kazoo(self, name, count):
        # Its default waits 30 s for the members to settle, which would say nothing of its speed.
        partitioner = kazoo_client(self.url).SetPartitioner(f"/{name}", set=range(count), time_boundary=1)
        while not partitioner.failed:
            self.leading = set(partitioner) if partitioner.acquired else set()
            if partitioner.release:
                partitioner.release_set()
            time.sleep(0.01)

    def led(self):
        return sorted(self.leading.copy())


if __name__ == "__main__":
    worker = Worker(*sys.argv[1:])
    for line in sys.stdin:
        method, arguments, options = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments, **options)), flush=True)
    if hasattr(worker.lock, "__self__"):
        worker.lock.__self__.close()
    os._exit(0)
