"""A client process. It uses leaderlib as a program would, and tells the history what it was promised."""

import contextlib
import ctypes
import faulthandler
import functools
import itertools
import json
import logging
import os
import random
import signal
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
CHILD_LIFE = 20
WRONG_CLOCK = "which is in the future"


class Client:
    def __init__(self, *, name, url, ttl, fast_failover, history_path, ledger, orders):
        self._open_history = functools.partial(History, history_path, client=name, pid=os.getpid())
        self.history = self._open_history(process=os.getpid())
        self.coordinator = leaderlib.connect(url, ttl=ttl, identity=name, fast_failover=fast_failover)
        self._ledger = ledger
        self._clock, self._fork_order, self._rush = (Path(orders, x) for x in (f"{name}.clock", f"{name}.fork", "rush"))
        self._skew = 0.0
        self._served = None
        numbers = itertools.count()
        # A job may run several slots under one lease.
        self._term = functools.lru_cache(lambda lease: f"{os.getpid()}-{next(numbers)}")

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

    @contextlib.contextmanager
    def _trying(self, *expected):
        """For one call, which faults may make fail. The checker judges a ConfigError that is no outage."""
        try:
            yield
        except (leaderlib.Unavailable, leaderlib.LeaseLost, *expected) as error:
            if getattr(error, "holder", None) and self._served != os.getpid():
                self._served = os.getpid()
                self.history.add("served")
        except leaderlib.ConfigError as error:
            if WRONG_CLOCK in str(error):
                raise
            self.history.add("turned away", text=repr(error))
            time.sleep(0.2)

    def _campaign(self, name, run, *, stopped=lambda: False):
        """Nothing should end `run` before it is `stopped`. If something does, say so and start it again."""
        while True:
            error = None
            try:
                run()
            except leaderlib.LeaderlibError as raised:
                error = raised
            if stopped() and not error:
                return
            config_error = isinstance(error, leaderlib.ConfigError) and not isinstance(error, leaderlib.Unavailable)
            self.history.add("ended", campaign=name, text=repr(error), config_error=config_error, running_at=now())
            time.sleep(0.5)

    # Workloads

    def ledger(self):
        """Lead, and write. It lets go only just after a renewal, so a holder that is cut off stays to the end."""
        pen = Pen(self._ledger)
        while True:
            with (
                self._trying(),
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
            self._hold("churn", 0.05, timeout=random.choice([0, 0.2, 2]))
            time.sleep(random.uniform(0.2, 0.8))

    def rival(self):
        """Long holds, which the others try to take without queueing, and without pause during a rush."""
        while True:
            self._hold("rival", 3, timeout=0)
            if not self._rush.exists():
                time.sleep(0.3)

    def _hold(self, name, seconds, *, timeout):
        with (
            self._trying(leaderlib.Busy),
            self.coordinator.lock(name, timeout=timeout) as lease,
            self.witness(lease) as promise,
        ):
            end = now() + seconds
            while (left := end - now()) > 0 and not lease.wait_for_stop(min(left, 0.3)):
                promise()

    def job(self):
        """Serve a job, or call it as cron would."""
        for era in itertools.count():
            self._job = job = self.coordinator.scheduled(f"job#{era}", every=1, attempts=ATTEMPTS)(self._run)
            while True:
                self._future_slot = False
                if os.getpid() % 2:
                    self._campaign("serve", job.serve, stopped=lambda: self._future_slot)
                else:
                    self._call(job, f"job#{era}")
                self.history.add("future slot")
                if not self._skew:
                    break  # a wrong clock has spoilt the history; a new name keeps the old one checkable
                time.sleep(0.5)

    def _call(self, job, name):
        """Until the job's last slot is in the future."""
        with contextlib.suppress(leaderlib.ConfigError):
            while True:
                with self._trying(leaderlib.Busy, leaderlib.JobFailed):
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
        member = self.coordinator.partitions("orders", count=PARTITIONS)
        self._campaign("partitions", lambda: member.run(lambda _, lease: self._keep(lease)))

    def tenure(self):
        """Lead for as long as the library allows, under `run` or under `start`."""
        elector = self.coordinator.elector("tenure")
        if random.random() < 0.5:
            self._campaign("run", lambda: elector.run(self._keep))
        elector.start(self._keep)
        running_at = now()
        while True:
            time.sleep(0.5)
            asked_at = now()
            with contextlib.suppress(RuntimeError):  # which says that it is still campaigning
                elector.start(self._keep)
                self.history.add(
                    "ended", campaign="start", text="see the log", config_error=True, running_at=running_at
                )
            running_at = asked_at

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
        self._follow_orders()

    def _notice(self, record):
        """The library logs the errors that it survives. Any but its own is a defect."""
        if record.exc_info and not isinstance(record.exc_info[1], leaderlib.LeaderlibError):
            self._fail(record.exc_info[1])
        elif WRONG_CLOCK in record.getMessage():  # `serve` would wait for that slot, where a call raises
            self._future_slot = True
            self._job.stop()
        return True

    def _fail(self, error):
        self.history.add("error", text="".join(traceback.format_exception(error)))

    def _follow_orders(self):
        traveller = None
        while True:
            if (skew := float(self._clock.read_text())) != self._skew:
                import time_machine  # here, because it brings pytest with it and would slow every restart

                traveller = traveller or time_machine.travel(time.time()).start()
                traveller.shift(skew - self._skew)
                self._skew = skew
            with contextlib.suppress(FileNotFoundError):
                self._fork_order.unlink()
                threading.Thread(target=self._fork, daemon=True).start()
            time.sleep(0.2)

    def _fork(self):
        """Fork as uWSGI does, behind Python's back. Both sides then want one name, on the same coordinator."""
        time.sleep(0.01)  # the thread that started this one wants the GIL, and a child would wait for it to take it
        if child := ctypes.PyDLL(None).fork():
            self._hold("twins", 0.3, timeout=2)
            if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == -signal.SIGALRM:
                self.history.add("child hung")  # its stack is in the log
            elif status:
                self.history.add("error", text=f"its forked child ended with status {status}")
            return
        try:
            # The interpreter's own locks may have been copied while another thread held them.
            signal.alarm(CHILD_LIFE)
            self.history = self._open_history(process=os.getpid())
            for name in "twins", "churn", "twins":
                self._hold(name, 0.3, timeout=1)
            self.coordinator.close()  # which must end nothing of the parent's
        except BaseException as error:
            self._fail(error)
        finally:
            os._exit(0)


def main(workloads, mutation, **options):
    def stamp(record):
        record.at = now()
        return True

    logging.basicConfig(format="%(at).3f %(levelname)s %(message)s", level=logging.INFO)
    logging.root.handlers[0].addFilter(stamp)
    faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)  # a fork still lists threads that it lacks
    if mutation:
        resolve_name(f"tests.faults.mutations:{mutation}")()
    Client(**options).run(workloads)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
