"""A client process. It uses leaderlib as a program would, and tells the history what it was promised."""

import contextlib
import functools
import itertools
import json
import logging
import os
import random
import sys
import threading
import time
import traceback
from pathlib import Path
from pkgutil import resolve_name

import leaderlib
from leaderlib.clock import now
from tests.faults.history import History
from tests.faults.ledger import Pen

PARTITIONS = 3
ATTEMPTS = 3
WRONG_CLOCK = "which is in the future"


class Client:
    def __init__(self, *, name, url, ttl, fast_failover, history_path, ledger, clock):
        self.history = History(history_path, client=name, pid=os.getpid())
        self.coordinator = leaderlib.connect(url, ttl=ttl, identity=name, fast_failover=fast_failover)
        self._ledger = ledger
        self._clock = Path(clock)
        self._skew = 0.0
        numbers = itertools.count()
        self._term = functools.lru_cache(lambda lease: next(numbers))  # a job may run several slots under one lease

    @contextlib.contextmanager
    def witness(self, lease):
        """Records a lease, and yields a function that records its latest promise and returns when that ends."""
        term, recorded = self._term(lease), 0.0

        def promise():
            nonlocal recorded
            at = now()  # read first, so that a pause here can only understate the promise
            if (remaining := lease.remaining) and at + remaining > recorded + 0.05:
                recorded = at + remaining
                self.history.add("promise", at=at, term=term, name=lease.name, token=lease.token, until=recorded)
            return recorded

        try:
            promise()
            yield promise
        finally:
            promise()
            self.history.add("release", term=term)

    # Workloads

    def ledger(self):
        """Lead, and write. It lets go only just after a renewal, so a holder that is cut off stays to the end."""
        pen = Pen(self._ledger)
        while True:
            with (
                contextlib.suppress(leaderlib.Unavailable, leaderlib.LeaseLost),
                self.coordinator.lock("ledger") as lease,
                self.witness(lease) as promise,
            ):
                try:
                    line, first = pen.write(lease.token), promise()
                    while lease.valid and promise() < first + random.uniform(0, 1):
                        time.sleep(0.1)  # a freeze lands here, between the check and the write
                        pen.write(lease.token, line)
                        self.history.add("written", token=lease.token, line=line)
                        line += 1
                except leaderlib.StaleToken:
                    self.history.add("fenced", token=lease.token)
            time.sleep(0.1)

    def churn(self):
        """Short holds and short waits, so that faults land inside claims and releases."""
        while True:
            with (
                contextlib.suppress(leaderlib.Unavailable, leaderlib.LeaseLost, leaderlib.Busy),
                self.coordinator.lock("churn", timeout=random.choice([0, 0.2, 2])) as lease,
                self.witness(lease),
            ):
                time.sleep(0.05)
            time.sleep(random.uniform(0.2, 0.8))

    def job(self):
        """Serve a job, or call it as cron would."""
        for era in itertools.count():
            self._job = job = self.coordinator.scheduled(f"job#{era}", every=1, attempts=ATTEMPTS)(self._run)
            while True:
                try:
                    job.serve() if os.getpid() % 2 else self._call(job, f"job#{era}")
                except leaderlib.ConfigError as error:
                    if WRONG_CLOCK not in str(error):
                        raise
                self.history.add("refused")
                if not self._skew:
                    break  # a wrong clock has spoilt the history; a new name keeps the old one checkable
                time.sleep(0.5)

    def _call(self, job, name):
        while True:
            with contextlib.suppress(leaderlib.Unavailable, leaderlib.LeaseLost):
                job()
                if (last := job.last_run()) and last.outcome == "done":
                    self.history.add("done", name=name, slot=last.slot.timestamp(), token=last.token)
            time.sleep(0.5)

    def _run(self):
        lease, run = leaderlib.current_lease(), leaderlib.current_run()
        with self.witness(lease):
            self.history.add("ran", name=lease.name, slot=run.slot.timestamp(), attempt=run.attempt, token=lease.token)
            time.sleep(0.2)

    def partitions(self):
        self.coordinator.partitions("orders", count=PARTITIONS).run(lambda _, lease: self._keep(lease))

    def tenure(self):
        """Lead for as long as the library allows."""
        self.coordinator.elector("tenure").run(self._keep)

    def _keep(self, lease):
        with self.witness(lease) as promise:
            while not lease.wait_for_stop(0.2):
                promise()

    # The process

    def run(self, workloads):
        threading.excepthook = lambda failure: self._fail(failure.exc_value)
        logging.getLogger("leaderlib").addFilter(self._notice)
        for workload in workloads:
            threading.Thread(target=getattr(self, workload), daemon=True).start()
        self.history.add("started")
        self._follow_clock()

    def _notice(self, record):
        """The library logs the errors that it survives. Any but its own is a defect."""
        if record.exc_info and not isinstance(record.exc_info[1], leaderlib.LeaderlibError):
            self._fail(record.exc_info[1])
        elif WRONG_CLOCK in record.getMessage():  # `serve` would wait for that slot, where a call raises
            self._job.stop()
        return True

    def _fail(self, error):
        self.history.add("error", text="".join(traceback.format_exception(error)))

    def _follow_clock(self):
        traveller = None
        while True:
            if (skew := float(self._clock.read_text())) != self._skew:
                import time_machine  # here, because it brings pytest with it and would slow every restart

                traveller = traveller or time_machine.travel(time.time()).start()
                traveller.shift(skew - self._skew)
                self._skew = skew
            time.sleep(0.2)


def main(workloads, mutation, **options):
    def stamp(record):
        record.at = now()
        return True

    logging.basicConfig(format="%(at).3f %(levelname)s %(message)s", level=logging.INFO)
    logging.root.handlers[0].addFilter(stamp)
    if mutation:
        resolve_name(f"tests.faults.mutations:{mutation}")()
    Client(**options).run(workloads)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
