"""Watches, as streams of events."""

from __future__ import annotations

import json

from leaderlib.clock import now

from ..transport.http_connection import parse_object
from ..transport.streams import CONNECT_TIMEOUT, SILENCE, Stream
from .api import NEEDS_LEADER, EtcdApi
from .kv import encode, prefix, topics_of


def follow(api: EtcdApi, stream: Stream) -> None:
    """Watches from the present revision, which no compaction can have removed."""
    match stream.topic.split("/") if stream.topic else ():
        case kind, name, id:
            keys = {"key": encode(f"/{api.namespace}/{kind}/{name}/claim/{id}")}
        case segments:
            keys = prefix("/".join(["", api.namespace, *segments, ""]))
    deadline = now() + CONNECT_TIMEOUT
    headers = NEEDS_LEADER + api.logged_in(deadline)
    with api.http.stream(deadline) as connection, stream.over(connection):
        connection.send([("POST", "/v3/watch", headers, json.dumps({"create_request": keys}))], deadline)
        if connection.status(deadline) != 200:
            raise api.error(connection.reply(deadline))
        for line in connection.lines(SILENCE):
            result = parse_object(line).get("result")
            if not result or result.get("canceled"):
                # The refusal of a watch does not tell an expired login from a narrow role. That of a read does.
                api.call("kv/range", keys | {"count_only": True}, now() + CONNECT_TIMEOUT)
                return
            if result.get("created"):
                stream.in_place()
            stream.changed(*{topic for event in result.get("events", ()) for topic in topics_of(event["kv"])})
