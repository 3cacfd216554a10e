"""One process of a fleet. It runs on every release, so it uses only the public interface of the oldest.

Each line of its input names a method of Member with its arguments, and each line of its output is the result.
"""

import json
import sqlite3
import sys
import threading
import time
import traceback
from pathlib import Path

import leaderlib
from leaderlib.fencing import FileFence, RedisFence, fence_sql

DECADES = 1e9
"""A period whose slot does not change during a test."""


class Member:
    def __init__(self):
        self.leases = {}
        self.led = {}

    def connect(self, url, options):
        self.coordinator = leaderlib.connect(url, **options)
        self.coordinator.elector("any").leader()

    def close(self):
        self.coordinator.close()

    def hold(self, name):
        """Wait for the lock in the background, and keep it until it is released or lost."""

        def hold():
            try:
                with self.coordinator.lock(name) as lease:
                    self.leases[name] = lease
                    lease.wait_for_stop()
            except leaderlib.LeaseLost:
                pass

        self.leases.pop(name, None)
        threading.Thread(target=hold, daemon=True).start()

    def campaign(self, name, priority=0):
        elector = self.coordinator.elector(name, value=f"{self.coordinator.identity}:80", priority=priority)
        elector.start(lambda lease: self.leases.update({name: lease}))

    def token(self, name):
        """That of its lease, while it is valid."""
        lease = self.leases.get(name)
        return lease.token if lease and lease.valid else None

    def remaining(self, name):
        return self.leases[name].remaining

    def release(self, name):
        self.leases[name].release()

    def evict(self, name):
        return self.coordinator.evict(name)

    def leader(self, name):
        return self.coordinator.elector(name).leader()

    def refused_by(self, name):
        """The holder that a lock is told of, provided that an elector and a singleton stay out too."""
        assert self.coordinator.elector(name).try_acquire() is None
        assert self.coordinator.singleton(name)(dict)() is leaderlib.SKIPPED
        try:
            with self.coordinator.lock(name, timeout=0):
                return None
        except leaderlib.Busy as busy:
            return busy.holder

    def count(self, path, grants):
        """Add to a file under a lock, on two threads, until both members of the fleet have had that many grants."""
        file = Path(path)

        def work():
            while True:
                with self.coordinator.lock("counter") as lease:
                    entries = json.loads(file.read_text())
                    names = [name for name, _ in entries]
                    if sum(names.count(name) >= grants for name in set(names)) == 2:
                        return
                    time.sleep(0.002)
                    file.write_text(json.dumps([*entries, [self.coordinator.identity, lease.token]]))
                    added.append(lease.token)

        added = []
        threads = [threading.Thread(target=work) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return added

    def join(self):
        self.membership = self.coordinator.group("workers").join(f"{self.coordinator.identity}:80")
        self.membership.__enter__()

    def leave(self):
        self.membership.__exit__(None, None, None)

    def members(self):
        return self.coordinator.group("workers").members()

    def _partitions(self, replicas):
        def follow(partition):
            partition.report(in_sync=True)
            partition.wait_for_stop()

        options = {"replicas": replicas, "follow": follow} if replicas > 1 else {}
        return self.coordinator.partitions("orders", count=4, **options)

    def start_partitions(self, replicas=1):
        def lead(partition, lease):
            self.led[partition.number] = lease
            lease.wait_for_stop()

        self.partitions = self._partitions(replicas)
        self.partitions.start(lead)

    def stop_partitions(self):
        self.partitions.stop()

    def leading(self):
        """The number and token of each partition that it leads."""
        return [[number, lease.token] for number, lease in self.led.copy().items() if lease.valid]

    def assignment(self, replicas=1):
        stored = self._partitions(replicas).assignment()
        placements = [[each.leader, each.replicas, each.in_sync] for each in stored]
        return {"epoch": stored.epoch, "controller": stored.controller, "placements": placements}

    def serve(self, path):
        @self.coordinator.scheduled("tick", every=0.1)
        def tick():
            run = leaderlib.current_run()
            with open(path, "a") as log:
                print(json.dumps([run.slot.timestamp(), run.attempt, run.runner]), file=log)

        self.tick = tick
        threading.Thread(target=tick.serve, daemon=True).start()

    def stop_serving(self):
        self.tick.stop()

    def call_job(self, name, fail=False):
        """The attempt that it made, or None if it skipped the slot."""
        attempts = []

        @self.coordinator.scheduled(name, every=DECADES, timezone="Asia/Seoul")
        def job():
            attempts.append(leaderlib.current_run().attempt)
            if fail:
                raise ZeroDivisionError

        try:
            job()
        except ZeroDivisionError:
            assert fail
        return attempts[0] if attempts else None

    def last_run(self, name):
        run = self.coordinator.scheduled(name, every=DECADES, timezone="Asia/Seoul")(dict).last_run()
        return {field: getattr(run, field) for field in ("slot", "attempt", "runner", "token", "outcome", "ended")}

    def passes_fence(self, kind, address, token):
        try:
            if kind == "file":
                FileFence(address).write(str(token), token)
            elif kind == "redis":
                import redis

                RedisFence(redis.Redis.from_url(address), "ledger").execute(token, "SET", "ledger", token)
            elif kind == "sqlite":
                with sqlite3.connect(address) as connection:
                    fence_sql(connection, "ledger", token)
            else:
                import psycopg

                with psycopg.connect(address) as connection:
                    fence_sql(connection, "ledger", token)
        except leaderlib.StaleToken:
            return False
        return True


def main():
    member = Member()
    print(json.dumps({"result": [leaderlib.__version__, leaderlib.__file__]}), flush=True)
    for line in sys.stdin:
        method, arguments, options = json.loads(line)
        try:
            reply = {"result": getattr(member, method)(*arguments, **options)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply, default=str), flush=True)


if __name__ == "__main__":
    main()
