"""What the core asks of a service. A backend is a dumb store: no retry loop, no renewal timer and no policy.

A *key* is `kind/name`: two segments of letters, digits and `%._-`, neither starting with a dot, up to about 3,200
characters in all. It has a durable value, and either at most one *exclusive* claim or any number of *shared* ones.
Every claim belongs to a session and vanishes with it.

Every method may be called from several threads at once. One that takes a `deadline` (on `leaderlib.clock.now`)
returns by then, and raises only these, with the client library's error as the cause and no secret in the text:

- `Unavailable`: no answer, so the outcome is unknown. The next call should go to the next endpoint.
- `ConfigError`: a refused login, a missing right or an unsafe server. It names the cause and the cure.
- `Refused`: any other answer that needs an operator, such as a full disk, or a 404 from a gateway.
- `SessionGone` and `NotYet`, where the method says so.

The core repeats refused requests too, so a backend remembers no refusal and reads credentials at each new connection.
A shortage of descriptors, threads or memory may escape as it is, or as a cause: the core takes it for an outage.

A deadline may be a `SlidingDeadline`. A backend that waits for `seconds_left`, and calls `note_progress` at each
request and reply, then gives up only on an endpoint that has gone silent. A reply that has arrived is never a timeout.
Connections stay bounded however many threads call, and `open`, `renew`, `survey` and `close` wait for no other call.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Self

from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Url

WITNESS_SLACK = 1.0
"""A waiter ends a session within this long of its TTL. Until then, it is not worth calling overdue."""


class Grant(NamedTuple):
    """A newly opened session."""

    session: str
    """All that another process needs in order to close it. Treated as a secret."""
    ttl: float
    """The service frees none of the session's claims sooner than this after a renewal was sent."""
    lagging: bool = False
    """Whether a renewal proves only that the one before it reached the node that expires sessions."""
    recovery: float = math.inf
    """How long the service grants nothing after it has lost its data. No lease may outlast that, whatever its TTL."""
    warning: str = ""
    """Something about the set-up that its operator should know, with the cure. Each text is logged once."""


class Claim:
    """One attempt to create a record under a key."""

    __slots__ = ("data", "id", "key", "session", "shared", "token")

    def __init__(self, session: str, key: str, id: str, data: str = "", *, shared: bool = False) -> None:
        self.session = session
        self.key = key
        self.id = id
        """Up to 100 letters, digits and dashes; never used for another claim."""
        self.data = data
        """Up to 128 KiB of ASCII JSON that starts with `{"id":"<id>"`, to be stored as it is."""
        self.shared = shared
        self.token = 0
        """Set by the core once it has seen the grant; 0 while the outcome is unknown."""


class Record(NamedTuple):
    """A claim that stands."""

    id: str
    token: int
    """From 1 to 2**63 - 1, and larger than that of every earlier grant of the key."""
    data: str
    expires_in: float | None = None
    """Seconds until it lapses unless renewed. Only for a service that announces no expiry to `watch`."""
    overdue: bool = False
    """It looks expired by a clock that may have stepped. People are not shown it, but it still counts."""


class Silence(NamedTuple):
    """A stamp that was drawn at least this many seconds ago."""

    stamp: int = 0
    seconds: float = 0


class Survey(NamedTuple):
    """The state of a *register*: where a store with no sessions of its own keeps ours. See `Backend.survey`."""

    generation: str
    """Unique. It is replaced whenever the register may have lost something: by a flush, a restart or a promotion."""
    age: float
    """The generation began at least this many seconds ago."""
    stamp: int
    """A number that the register has already drawn. Each opening and renewal stamps its session with a higher one."""
    ttls: Collection[float]
    """Those of the sessions on record; more do no harm."""
    silence: Silence = Silence()
    """What earlier witnesses have left on record of an overdue session."""


class Evidence(NamedTuple):
    """What this process has witnessed of one generation of a register, by its own monotonic clock."""

    age: float
    """The generation began at least this many seconds ago."""
    expired: Mapping[float, int]
    """For a TTL, a stamp that was drawn at least that long ago."""
    silence: Silence = Silence()
    """That of the last survey, and the time since."""


class Finding(NamedTuple):
    """One line of `leaderlib doctor`. With a `cure`, it is a problem, as is whatever could not be seen."""

    check: str
    result: str
    cure: str = ""


class Refused(ConfigError):
    """An answer that is no verdict on the login or on the server's safety. It never ends a campaign."""


class RefusedForNow(Refused, Unavailable):
    """A refusal that every caller retries like an outage. After first contact, the core turns any refusal into this."""


class SessionGone(Exception):
    """The service no longer knows the session."""


class NotYet(Exception):
    """Nobody is known to hold the key, but it is not safe to grant yet. Ask again in `seconds`."""

    def __init__(self, reason: str, seconds: float) -> None:
        super().__init__(reason)
        self.seconds = seconds


def overdue_holder() -> NotYet:
    return NotYet("its holder looks dead, but no process saw it stop, so it is watched for up to a TTL first", 0.1)


def claim_id(data: str) -> str:
    """The id at the start of a record's data, or "" for something that leaderlib did not write."""
    match = re.match(r'\{"id":"([\w-]+)"', data)
    return match[1] if match else ""


class Backend(ABC):
    """One service, for one coordinator. Making one checks its options and does no I/O."""

    namespace: str
    """Encoded like a key's segment. Two namespaces share nothing."""
    ttl: float
    """The TTL to ask for."""
    retry_outages = True
    """False for a test double, so that a call which finds it away fails without waiting for `connect_timeout`."""

    @classmethod
    @abstractmethod
    def from_url(cls, url: Url) -> Self:
        """Raises ConfigError for anything in the URL that the service cannot honour."""

    def bind(self, namespace: str, ttl: float) -> None:
        """Called once, before anything below. No I/O."""
        self.namespace = namespace
        self.ttl = ttl

    @abstractmethod
    def open(self, deadline: float) -> Grant:
        """Open a session. An ended one may still be open beside it."""

    @abstractmethod
    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        """Extend the session and its claims, with proof from the service's quorum. Raises SessionGone.

        Returns the ids of those `claims` that stand; more ids do no harm. `claims` lists all that may stand, up to
        10,000, but for any that is made while this call is under way: that must be extended too.

        Each release of the GIL can cost seconds beside busy threads. So it takes one round trip, on a connection that
        no other call uses, and leaves every chore to `survey`.
        """

    def survey(self, evidence: Mapping[str, Evidence], deadline: float) -> Sequence[Survey]:
        """For a store whose only clock is a wall clock: act on the evidence, and report on each register.

        Such a store ends no session that has a claim by that clock. It uses it only as a hint: a record that looks
        renewed in the future, or expired for over `WITNESS_SLACK`, is `overdue`, and makes `claim` raise NotYet.
        `evidence` is by generation, and only that for the current one counts. Atomically with that check:

        - End each session whose stamp is at most the one given for its TTL, as `close` does.
        - Raise the recorded silence to the one given, if that is of the same stamp, so that the evidence of processes
          that each live for less than a TTL adds up. If no overdue session is at or below its stamp, start it again
          from that of the latest.
        - Raise the recorded age to the one given. While that is less than the longest lease that an earlier
          generation may have granted, an exclusive claim on a free key raises NotYet.

        The core calls this after each renewal, and three times a second while anything waits or has just lost a
        claim, on a thread that may overlap the next renewal. A service that ends sessions by a monotonic clock of its
        own has no register, and is called only after each renewal, to clear away what dead sessions have left.
        """
        return ()

    @abstractmethod
    def close(self, session: str, deadline: float) -> None:
        """End the session and free its keys at once, waking their watchers. Idempotent; works from any process."""

    @abstractmethod
    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        """Create the record if absent, in one round trip when it wins. Raises SessionGone or NotYet, creating nothing.

        Returns the key's exclusive record, which is the caller's if the id matches: repeating a claim that stands
        returns its record again. A shared claim always wins. Returns None, creating nothing, if the key is free
        but the key `unless` has an exclusive claim, or if the holder left before it could be read.
        """

    @abstractmethod
    def release(self, claim: Claim, deadline: float) -> None:
        """Delete the record with this key and id if it stands, and never any other. One round trip with a token.

        The record may be another session's, with `data` and `token` unknown. `claim.session` may have ended.
        """

    @abstractmethod
    def read(self, key: str, deadline: float) -> list[Record]:
        """The key's records in any order, as of some moment during the call. Needs no session."""

    def ids(self, key: str, deadline: float) -> list[str]:
        """The ids that `read` would give, in a number of requests that does not grow with them."""
        return [record.id for record in self.read(key, deadline)]

    @abstractmethod
    def load(self, key: str, deadline: float) -> str | None:
        """The key's durable value, as of some moment during the call."""

    @abstractmethod
    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        """Set the durable value of `guard.key`, only if that exclusive claim stands, atomically. Says if it did.

        The value is up to 200 KiB of ASCII, and outlives every session. Calls with one guard take effect in the
        order in which they were made: one that got no answer changes nothing once a later one has returned.
        """

    @abstractmethod
    def keys(self, kind: str, deadline: float) -> Collection[str]:
        """The keys of one kind that have a record or a value; more do no harm. For people, so it may be slow."""

    @abstractmethod
    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        """Call `wake`, from any thread, whenever the topic may have changed. Never blocks and never raises.

        A topic is a key (a record came or went, or the value was stored) or `key/id` (that shared record went).
        `wake` is also due once the watch is in place, and again whenever it is restored after a break, so that
        no change falls in a gap. A topic has one watch at a time. Threads and connections stay bounded however
        many topics there are.
        """

    @abstractmethod
    def unwatch(self, topic: str) -> None:
        """End a watch and free what it used. Never blocks and never raises."""

    def resume_watches(self) -> None:
        """Start any watch for which there was no thread or descriptor to spare. Never blocks and never raises."""
        return

    def diagnose(self, deadline: float) -> list[Finding]:
        """What an operator should know of this server: its version, and any setting that weakens a guarantee."""
        return []

    @abstractmethod
    def disconnect(self) -> None:
        """Close every connection and end every thread, promptly even in an outage. Closes no session. Idempotent."""

    @abstractmethod
    def forked(self) -> None:
        """In a forked child: start afresh. Send nothing on the parent's sockets and take none of its locks.

        A fork that skips Python's hooks is noticed only at the child's first use of leaderlib, which may be late.
        Under gevent or eventlet this is also called before the first request, on the OS thread that makes them all.
        """
