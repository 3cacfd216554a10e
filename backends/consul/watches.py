"""Watches, as blocking queries."""

from __future__ import annotations

from collections.abc import Iterator

from leaderlib.clock import now

from ..transport.http_connection import Reply
from ..transport.streams import CONNECT_TIMEOUT, SILENCE, Stream
from .api import ConsulApi
from .kv import quote, topics_of


def follow(api: ConsulApi, stream: Stream) -> None:
    match stream.topic.split("/") if stream.topic else ():
        case kind, name, id:
            for reply in _changes(api, stream, f"{api.namespace}/{kind}/{name}/claim/{id}?keys", queued=True):
                stream.in_place()
                if reply.status == 404:  # gone for good, and a query for it would block for nothing
                    stream.lingers = False
                    stream.ended.wait(SILENCE if stream.wakes else 0)
        case kind, name:
            for _ in _changes(api, stream, f"{api.namespace}/{kind}/{name}/?keys"):
                stream.in_place()
        case _:
            _follow_namespace(api, stream)


def _follow_namespace(api: ConsulApi, stream: Stream) -> None:
    """Consul reports no events, only the new state of all that a query covers."""
    before: set[tuple[str, int]] = set()
    for reply in _changes(api, stream, f"{api.namespace}/?recurse"):
        entries = api.parse(reply) or ()
        after = {(entry["Key"], entry["ModifyIndex"]) for entry in entries}
        claimed = {topic for entry in entries if "Session" in entry for topic in topics_of(entry["Key"])}
        vacant = set(stream.wakes) - claimed  # a claim may have come and gone between two replies
        if stream.live:
            stream.changed(*vacant.union(*(topics_of(path) for path, _ in before ^ after)))
        else:
            stream.in_place()
        before = after
        stream.ended.wait(min(1, len(entries) / 10_000 + len(vacant) / 200))  # caps the cost in a busy namespace


def _changes(api: ConsulApi, stream: Stream, query: str, *, queued: bool = False) -> Iterator[Reply]:
    """The reply to a query now, and after each change.

    A waiter that is `queued` behind another makes do with this one connection, so that a hundred fit on a host.
    """
    index, wait = 0, 1
    while stream.wakes:
        # An agent counts an abandoned query against its 200 connections until the query ends. So waits start
        # short and run out, and only a watch that has lasted gets a long one that may be abandoned.
        stream.lingers = wait == 1
        deadline = now() + CONNECT_TIMEOUT
        with api.http.stream(deadline, pooled=True, frugal=queued) as connection, stream.over(connection):
            path = f"/v1/kv/{quote(query)}&index={index}&wait={wait}s"
            connection.send([("GET", path, api.headers, "")], deadline)
            reply = connection.reply(deadline + wait * 17 / 16)  # Consul adds up to a sixteenth
        if reply.status not in (200, 404) or b"x-consul-index" not in reply.headers:
            raise api.error(reply)
        latest = max(1, int(reply.headers[b"x-consul-index"]))
        if latest == index:
            wait = min(2 * wait, SILENCE)
        else:
            index, wait = latest if latest > index else 0, 1  # a restore can move the index backwards
            yield reply
