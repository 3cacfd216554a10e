"""ZooKeeper 3.6 and later. A key is a container znode, and a claim is its ephemeral child, named by the claim's id.

An exclusive claim creates both in one transaction, and its release deletes both. So the container is the mutex, and
the child ties the release to this claim: ZooKeeper's delete has no owner condition of its own.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, Self

from kazoo import exceptions as errors
from kazoo.protocol.serialization import (
    Auth,
    CheckVersion,
    Close,
    Connect,
    Create,
    Create2,
    Delete,
    Exists,
    GetACL,
    GetChildren,
    GetData,
    SetData,
    Sync,
)
from kazoo.security import OPEN_ACL_UNSAFE, make_digest_acl

from leaderlib.clock import now
from leaderlib.contract import Backend, Claim, Finding, Grant, Record, Refused, SessionGone
from leaderlib.errors import ConfigError
from leaderlib.url import Endpoint, Url

from ..transport.limit import ConcurrencyLimit
from ..transport.rotation import Rotation
from ..transport.watcher import Watcher
from .connection import Connection
from .requests import Multi, Outcome, add_watch, get_ephemerals, remove_watches

_PERSISTENT, _EPHEMERAL, _CONTAINER = 0, 1, 4
_ANY_VERSION = -1
_ANSWERS = (
    errors.NoNodeError,
    errors.NodeExistsError,
    errors.NotEmptyError,
    errors.NoWatcherError,
    errors.BadVersionError,
)

# The end of a session is one transaction that lists its znodes. A server writes one of any size to its log, but
# cannot read back more than 2 MiB, and then fails to start.
_MOST_PATH_BYTES = 1_800_000


class _Client:
    """A session, and its connection to whichever server answers."""

    def __init__(
        self, server: str, session: str | None = None, notify: Callable[[str | None], None] | None = None
    ) -> None:
        self.session = session
        """`id:password:timeout`. Without one, each connection starts a new session."""
        self.notify = notify
        self.connection: Connection | None = None
        self.connecting = ConcurrencyLimit(1, server)
        self.closing = False
        self.path_bytes = 0


class ZooKeeperBackend(Backend):
    _watcher: Watcher

    def __init__(self, url: Url) -> None:
        self._url = url
        self._secure = url.scheme.endswith("s")
        url.allow(tls=self._secure)
        if not re.fullmatch(r"(/(?!\.\.?(/|$))[^/\x00-\x1f\x7f-\x9f]+)*", url.path):
            raise ConfigError("the URL's path must be a ZooKeeper path, such as /apps/billing")
        self._login: Auth | None = None
        self._acl = OPEN_ACL_UNSAFE
        if url.username or url.password:
            if not (url.username and url.password) or ":" in url.username:
                raise ConfigError("a ZooKeeper login needs a user without a colon, and a password: user:password@host")
            self._login = Auth(0, "digest", f"{url.username}:{url.password}")
            self._acl = [make_digest_acl(url.username, url.password, read=True, write=True, create=True, delete=True)]
        self._rotation = Rotation("ZooKeeper", url.endpoints(2281 if self._secure else 2181))
        self._start()

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def bind(self, namespace: str, ttl: float) -> None:
        super().bind(namespace, ttl)
        self._root = f"{self._url.path}/{namespace}"

    def open(self, deadline: float) -> Grant:
        client = _Client(self._rotation.name)
        granted = self._connect(client, deadline).granted  # the server silently clamps the timeout to its own bounds
        client.session = f"{granted.session_id}:{granted.passwd.hex()}:{granted.time_out}"
        self._clients[client.session] = client
        return Grant(client.session, granted.time_out / 1000, lagging=True)

    def renew(self, session: str, claims: Sequence[Claim], deadline: float) -> Collection[str]:
        # A server that is cut off from its leader still answers pings and reads. A transaction needs the quorum,
        # even one that fails, and the leader checks the session on the way.
        client = self._client(session)
        proof = Multi([CheckVersion(self._root, _ANY_VERSION)])
        counted = client.path_bytes
        _, paths = self._call(client, deadline, proof, get_ephemerals(self._root))
        client.path_bytes += sum(map(_size, paths)) - counted
        return {path.rpartition("/")[2] for path in paths}

    def close(self, session: str, deadline: float) -> None:
        client = self._clients.get(session) or _Client(self._rotation.name, session)
        client.closing = True
        with suppress(SessionGone):
            self._call(client, deadline, Close())
        self._drop(client)

    def claim(self, claim: Claim, unless: str | None, deadline: float) -> Record | None:
        client = self._client(claim.session)
        key = f"{self._root}/{claim.key}"
        path = f"{key}/{claim.id}"
        if client.path_bytes > _MOST_PATH_BYTES:
            raise ConfigError(
                "this coordinator holds more names than ZooKeeper can safely end in one session: "
                "use shorter names, or spread them over several coordinators"
            )
        client.path_bytes += _size(path)
        record = None
        try:
            child = Create(path, claim.data.encode(), self._acl, _EPHEMERAL)
            if claim.shared:
                record = self._join(client, claim, key, child, deadline)
            else:
                record = self._take(client, claim, key, child, unless and f"{self._root}/{unless}", deadline)
            return record
        finally:
            if not record or record.id != claim.id:
                client.path_bytes -= _size(path)

    def _take(
        self, client: _Client, claim: Claim, key: str, child: Create, unless: str | None, deadline: float
    ) -> Record | None:
        steps = [Create(key, b"", self._acl, _CONTAINER), child]
        if unless:  # the only way to demand that a znode is absent
            steps += [Create(unless, b"", self._acl, _PERSISTENT), Delete(unless, _ANY_VERSION)]
        while True:
            outcome = self._multi(client, deadline, steps)
            if outcome.failed is None:
                return Record(claim.id, outcome.zxid, claim.data)
            obstacle = steps[outcome.failed].path
            if isinstance(outcome.error, errors.NoNodeError):
                self._make(client, obstacle.rpartition("/")[0], deadline)
                continue
            # The failed transaction passed through the leader, so these reads need no sync.
            (ids,) = self._call(client, deadline, GetChildren(obstacle, None))
            if _found(ids):
                return next(iter(self._records(client, key, ids, deadline)), None) if obstacle == key else None
            if ids == []:  # left by a session that ended; the delete fails if a rival has moved in since
                self._call(client, deadline, Delete(obstacle, _ANY_VERSION))

    def _join(self, client: _Client, claim: Claim, key: str, child: Create, deadline: float) -> Record | None:
        while True:
            (created,) = self._call(client, deadline, Create2(*child))
            if isinstance(created, errors.NodeExistsError):
                return next(iter(self._records(client, key, [claim.id], deadline)), None)
            if not isinstance(created, errors.NoNodeError):
                return Record(claim.id, created[1].czxid, claim.data)
            outcome = self._multi(client, deadline, [Create(key, b"", self._acl, _CONTAINER), child])
            if outcome.failed is None:
                return Record(claim.id, outcome.zxid, claim.data)
            if isinstance(outcome.error, errors.NoNodeError):
                self._make(client, key.rpartition("/")[0], deadline)

    def release(self, claim: Claim, deadline: float) -> None:
        key = f"{self._root}/{claim.key}"
        steps = [Delete(f"{key}/{claim.id}", _ANY_VERSION), Delete(key, _ANY_VERSION)]

        def delete(client: _Client) -> None:
            if claim.shared or isinstance(self._multi(client, deadline, steps).error, errors.NotEmptyError):
                self._call(client, deadline, *steps)  # the container stays if it has other children

        # On the claim's own connection, the release cannot overtake it.
        if client := self._clients.get(claim.session):
            with suppress(SessionGone):
                delete(client)
                client.path_bytes -= _size(steps[0].path) if claim.token else 0
                return
        delete(self._observer)

    def read(self, key: str, deadline: float) -> list[Record]:
        return self._records(self._observer, f"{self._root}/{key}", self.ids(key, deadline), deadline)

    def ids(self, key: str, deadline: float) -> list[str]:
        return self._fresh(GetChildren(f"{self._root}/{key}", None), deadline) or []

    def load(self, key: str, deadline: float) -> str | None:
        found = self._fresh(GetData(f"{self._root}/.values/{key}", None), deadline)
        return _text(found[0]) if found else None

    def store(self, guard: Claim, value: str, deadline: float) -> bool:
        key, path = f"{self._root}/{guard.key}", f"{self._root}/.values/{guard.key}"
        # Touching the key wakes its watchers.
        guarded = [CheckVersion(f"{key}/{guard.id}", _ANY_VERSION), SetData(key, b"", _ANY_VERSION)]
        client = self._clients.get(guard.session, self._observer)
        with suppress(SessionGone):
            while True:
                # The version fails a write that lands after a later one.
                stat = _found(self._call(client, deadline, Exists(path, None))[0])
                data = value.encode()
                write = SetData(path, data, stat.version) if stat else Create(path, data, self._acl, _PERSISTENT)
                outcome = self._multi(client, deadline, [*guarded, write])
                if outcome.failed != len(guarded):
                    return outcome.failed is None
                if isinstance(outcome.error, errors.NoNodeError):
                    self._make(client, path.rpartition("/")[0], deadline)
        return False

    def keys(self, kind: str, deadline: float) -> Collection[str]:
        return {f"{kind}/{name}" for folder in (kind, f".values/{kind}") for name in self.ids(folder, deadline)}

    def watch(self, topic: str, wake: Callable[[], None]) -> None:
        self._watcher.add(topic, wake)

    def unwatch(self, topic: str) -> None:
        self._watcher.remove(topic)

    def resume_watches(self) -> None:
        self._watcher.resume()

    def diagnose(self, deadline: float) -> list[Finding]:
        self._call(self._observer, deadline, get_ephemerals(self._root))  # refused before 3.6
        config = self._fresh(GetData("/zookeeper/config", None), deadline)
        voters = _text(config[0]).count(":participant") if config else 0
        findings = [
            Finding("version", "ZooKeeper 3.6 or later"),
            Finding("ensemble", f"{voters} voting servers" if voters else "one standalone server")
            if config
            else Finding("ensemble", "unknown", "let this client read /zookeeper/config"),
        ]
        if voters > 1 and len(self._rotation.endpoints) == 1:
            findings.append(Finding("endpoints", "the URL names one server", "list them all, so that one may fail"))
        if config and not voters and len(self._rotation.endpoints) > 1:
            result = "the URL names several servers, but this one is in no ensemble, and shares no lock with them"
            findings.append(Finding("endpoints", result, "list the servers of one ensemble"))
        if self._login and (found := self._fresh(GetACL(self._root), deadline)):
            exposed = any(acl.id.scheme == "world" and acl.acl_list != ["READ"] for acl in found[0])
            cure = f"setAcl -R {self._root} to this user alone" if exposed else ""
            findings.append(Finding("rights", f"{self._root} is {'open to all' if exposed else 'protected'}", cure))
        return findings

    def disconnect(self) -> None:
        watcher, observer, clients = self._watcher, self._observer, list(self._clients.values())
        self._start()
        if observer.connection:  # its session holds nothing, and would else linger for a TTL
            with suppress(OSError):
                observer.connection.call(now() + 0.1, Close())
        for client in observer, *clients:
            self._drop(client)
        watcher.stop()

    def forked(self) -> None:
        for client in self._observer, *self._clients.values():
            if client.connection:
                client.connection.forget()
        self._watcher.abandon()
        self._start()

    def _start(self) -> None:
        self._clients: dict[str, _Client] = {}
        # Reads and watches have a session of their own, so that they keep no claim alive and outlive every one.
        self._observer = observer = _Client(self._rotation.name, notify=lambda path: self._notify(watcher, path))
        self._watcher = watcher = Watcher(lambda _: self._keep_watches(watcher, observer))

    def _notify(self, watcher: Watcher, path: str | None) -> None:
        if path is None:
            watcher.interrupt()
        else:
            watcher.wake([path.removeprefix(f"{self._root}/")])

    def _keep_watches(self, watcher: Watcher, client: _Client) -> None:
        """Keep one connection's watches equal to the topics, and notice when its server falls silent."""
        connection = self._connect(client, now() + 5)
        beat = connection.granted.time_out / 5000
        placed: set[str] = set()
        while not watcher.stopped and not connection.broken:
            fresh = watcher.take_fresh()
            wanted = fresh | watcher.topics.copy().keys()
            requests = [add_watch(f"{self._root}/{topic}") for topic in wanted - placed]
            requests += [remove_watches(f"{self._root}/{topic}") for topic in placed - wanted]
            if requests or (wanted and not fresh):
                self._ask(client, connection, now() + max(beat, 1), requests or [Sync("/")])
            placed = wanted
            watcher.wake(fresh)
            watcher.sleep(beat if placed else None)
        connection.close()  # it may have been made just as the watcher was stopped

    def _records(self, client: _Client, key: str, ids: list[str], deadline: float) -> list[Record]:
        nodes = self._call(client, deadline, *(GetData(f"{key}/{name}", None) for name in ids)) if ids else []
        pairs = zip(ids, nodes, strict=True)
        return [Record(name, node[1].czxid, _text(node[0])) for name, node in pairs if _found(node)]

    def _fresh(self, request: Any, deadline: float) -> Any:
        """A read that first lets its server catch up with the leader. None if there is no such znode."""
        return _found(self._call(self._observer, deadline, Sync("/"), request)[1])

    def _make(self, client: _Client, path: str, deadline: float) -> None:
        # From the leaf up, since creating an ancestor that exists needs rights on its parent all the same.
        create = Create(path, b"", self._acl, _PERSISTENT)
        while isinstance(self._call(client, deadline, create)[0], errors.NoNodeError):
            self._make(client, path.rpartition("/")[0], deadline)

    def _multi(self, client: _Client, deadline: float, steps: list[Any]) -> Outcome:
        outcome: Outcome = self._call(client, deadline, Multi(steps))[0]
        return outcome

    def _client(self, session: str) -> _Client:
        return self._clients.get(session) or self._clients.setdefault(session, _Client(self._rotation.name, session))

    def _drop(self, client: _Client) -> None:
        self._clients.pop(client.session or "", None)
        if client.connection:
            client.connection.close()

    def _call(self, client: _Client, deadline: float, *requests: Any) -> list[Any]:
        return self._ask(client, self._connect(client, deadline), deadline, requests)

    def _ask(self, client: _Client, connection: Connection, deadline: float, requests: Sequence[Any]) -> list[Any]:
        """The results, among which the only errors are those that tell of a znode's state."""
        try:
            results = connection.call(deadline, *requests)
            for result in results:
                error = result.error if isinstance(result, Outcome) else result
                if isinstance(error, Exception) and not isinstance(error, _ANSWERS):
                    raise self._translate(client, error) from error
        except OSError as error:
            connection.close()
            raise self._rotation.failure(connection.endpoint, error) from error
        except ConfigError:
            if len(self._rotation.endpoints) > 1:  # the setting may be this server's alone
                connection.close()
                self._rotation.leave(connection.endpoint)
            raise
        return results

    def _translate(self, client: _Client, error: Exception) -> Exception:
        if isinstance(error, errors.SessionExpiredError) and client.session:
            self._drop(client)
            return SessionGone()
        if isinstance(error, errors.NoAuthError | errors.AuthFailedError | errors.InvalidACLError):
            who = f"the user {self._url.username!r}" if self._login else "a client with no login"
            return ConfigError(
                f"ZooKeeper denied {who} access to {self._root}: check user:password@ in the URL, "
                "and grant that user cdrw on the chroot"
            )
        if isinstance(error, errors.UnimplementedError):
            return ConfigError("this ZooKeeper lacks persistent watches or getEphemerals: upgrade to 3.6 or later")
        if isinstance(error, errors.BadArgumentsError | errors.NoChildrenForEphemeralsError):
            return ConfigError(f"ZooKeeper cannot keep znodes under {self._root}: choose another chroot")
        if isinstance(error, errors.QuotaExceededError):
            return Refused(f"ZooKeeper's quota on {self._root}, or above it, is used up: raise it with setquota")
        if isinstance(error, errors.SessionClosedRequireSaslError):
            return ConfigError(f"ZooKeeper refused the request ({type(error).__name__}): relax that server setting")
        return ConnectionError(str(error) or type(error).__name__)

    def _connect(self, client: _Client, deadline: float) -> Connection:
        if client.connection and client.connection.usable:
            return client.connection
        return client.connecting.run(deadline, self._reconnect, client, deadline)

    def _reconnect(self, client: _Client, deadline: float) -> Connection:
        try:
            if not client.connection or client.connection.broken:
                client.connection = self._rotation.connect(lambda *where: self._dial(client, *where), deadline)
            return client.connection
        except SessionGone:
            self._drop(client)
            raise

    def _dial(self, client: _Client, endpoint: Endpoint, deadline: float) -> Connection:
        number, password, timeout = (client.session or f"0:{'00' * 16}:{round(self.ttl * 1000)}").split(":")
        hello = Connect(0, 0, min(int(timeout), 2**31 - 1), int(number), bytes.fromhex(password), False)
        tls = self._url.tls_context() if self._secure else None
        if client.session and not client.closing:
            # Each server applies its own bounds to a session that it resumes, at once, whether or not its reply
            # arrives. The leases count on the timeout that was first granted, so a new session asks first.
            trial = hello._replace(session_id=0, passwd=bytes(16))
            if Connection(endpoint, tls, trial, deadline, client.notify, closing=True).granted.time_out < int(timeout):
                raise ConnectionError(f"{endpoint} would cut the session's timeout: give all one maxSessionTimeout")
        connection = Connection(endpoint, tls, hello, deadline, client.notify, closing=client.closing)
        try:
            if self._login and (refusal := connection.call(deadline, self._login)[0]):
                raise self._translate(client, refusal) from refusal
            if client.session and connection.granted.time_out < int(timeout):
                raise SessionGone  # another server behind the same address has cut it, so the leases must end now
        except BaseException:
            connection.close()
            raise
        return connection


def _found(result: Any) -> Any:
    return None if isinstance(result, errors.NoNodeError) else result


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


def _size(path: str) -> int:
    return len(path) + 4
