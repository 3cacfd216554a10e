"""The backend that a simulated process is given: the service, behind a network that does all the contract allows."""

import itertools
from queue import Empty

from greenlet import getcurrent

from leaderlib.contract import Backend, Claim, NotYet, Refused, SessionGone
from leaderlib.errors import Unavailable
from tests.simulator.services import Server, WitnessedService

REFUSAL = "the service's disk is full"
HARMLESS_TO_REPEAT = {"renew", "close", "release"}
"""A copy of one of these may arrive at any time. The others take effect after their call only if it got no answer."""


class Connection(Backend):
    def __init__(self, world, name, host, round_trip):
        self.round_trip = round_trip
        self.cut_until = 0.0
        self.topics = {}
        self._world = world
        self._name = name
        self._host = host
        self._server = Server(store=world.service)
        self._numbers = itertools.count()
        self._last_store = {}
        self._served_threads = set()
        self._is_served = False
        """Before first contact, a refusal would rightly end a campaign."""

    @classmethod
    def from_url(cls, url):
        raise NotImplementedError

    def bind(self, namespace, ttl):
        super().bind(namespace, ttl)
        self._server.bind(namespace, ttl)

    # The way of one message

    def _send(self, arrive, fault):
        """Have the message arrive once, unless `fault` or a cut gets it."""
        world = self._world
        if world.scheduler.time < self.cut_until or world.faults.happens(fault):
            return
        delay = self.round_trip * (0.4 + 0.1 * world.random.random())
        if world.faults.happens("delays"):  # which also reorders
            delay += world.faults.duration()
        world.scheduler.after(delay, arrive)

    def _call(self, method, *arguments):
        *arguments, deadline = map(_as_sent, arguments)
        world, replies, number = self._world, self._host.queue(), next(self._numbers)
        is_answered = False
        self._is_served |= getcurrent() in self._served_threads  # only now is the core sure to have noticed

        def arrive():
            if is_answered and method not in HARMLESS_TO_REPEAT:
                return
            reply = self._carry_out(method, arguments, number)
            if world.faults.happens("repeats"):  # as a proxy does that has missed the first answer
                self._send(arrive, "lost requests")
                if method not in HARMLESS_TO_REPEAT:
                    return
            self._send(lambda: replies.put(reply), "lost replies")

        self._send(arrive, "lost requests")
        self._host.may_preempt()
        if world.faults.happens("resets"):
            deadline = min(deadline, self._host.read_clock() + self.round_trip * world.random.random())
        try:
            reply = replies.get(deadline - self._host.read_clock())
        except Empty:
            world.trace.add(self._name, "has no answer to", method, *(arguments[:1] if method != "survey" else ()))
            raise Unavailable("the service did not answer in time") from None
        is_answered = True
        if method in ("claim", "read", "load"):
            self._served_threads.add(getcurrent())
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _carry_out(self, method, arguments, number):
        if self._is_served and self._world.faults.happens("refusals"):
            self._world.trace.add("FAULT", "the service refuses", self._name, method)
            return Refused(REFUSAL)
        if method == "store":  # the contract has those under one guard take effect in order
            if number < self._last_store.get(arguments[0].id, 0):
                return Unavailable("a later write has overtaken this one")
            self._last_store[arguments[0].id] = number
        try:
            reply = getattr(self._server, method)(*arguments, 0.0)
        except (SessionGone, NotYet) as error:
            reply = error
        if method != "survey":
            shown = arguments if method == "store" else arguments[:1]
            self._world.trace.add(
                "service", self._name, method, *shown, "->", repr(reply) if isinstance(reply, Exception) else reply
            )
        return reply

    # The contract

    def open(self, deadline):
        return self._call("open", deadline)

    def renew(self, session, claims, deadline):
        return self._call("renew", session, claims, deadline)

    def survey(self, evidence, deadline):
        return self._call("survey", evidence, deadline) if isinstance(self._world.service, WitnessedService) else ()

    def close(self, session, deadline):
        self._call("close", session, deadline)

    def claim(self, claim, unless, deadline):
        return self._call("claim", claim, unless, deadline)

    def release(self, claim, deadline):
        self._call("release", claim, deadline)

    def read(self, key, deadline):
        records = self._call("read", key, deadline)
        return self._world.random.sample(records, len(records))

    def load(self, key, deadline):
        return self._call("load", key, deadline)

    def store(self, guard, value, deadline):
        return self._call("store", guard, value, deadline)

    def keys(self, kind, deadline):
        return sorted(self._call("keys", kind, deadline))

    def watch(self, topic, wake):
        if topic in self.topics:
            self._world.scheduler.fail("contract", f"{self._name} watches {topic} twice")
        self.topics[topic] = wake

        def notify():
            if self.topics.get(topic) is wake and not self._host.is_dead:
                self._world.trace.add(self._name, "is notified of", topic)
                wake()

        def arrive():
            if self.topics.get(topic) is wake:
                self._server.watch(topic, lambda: self._send(notify, "lost notifications"))

        self._world.scheduler.after(self.round_trip / 2, arrive)

    def unwatch(self, topic):
        self.topics.pop(topic, None)
        self._server.unwatch(topic)

    def disconnect(self):
        for topic in list(self.topics):
            self.unwatch(topic)

    def forked(self):
        raise NotImplementedError


def _as_sent(argument):
    """A message holds copies, so that it neither sees a later change nor keeps the core's objects alive."""
    if isinstance(argument, Claim):
        return Claim(argument.session, argument.key, argument.id, argument.data, shared=argument.shared)
    return list(map(_as_sent, argument)) if isinstance(argument, list | tuple) else argument
