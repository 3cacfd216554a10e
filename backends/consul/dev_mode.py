"""`consul agent -dev` starts empty, so at first it grants no lease."""

from __future__ import annotations

from datetime import datetime

from ..transport.http_connection import Reply, parse_object
from .api import ConsulApi

RESTART_GUARD = 15
"""For how many seconds."""


def is_dev(agent: Reply) -> bool:
    return bool(parse_object(agent.body).get("DebugConfig", {}).get("DevMode"))


def uptime(api: ConsulApi, deadline: float) -> float:
    """A lower bound, which is 0 if the server does not tell."""
    from email.utils import parsedate_to_datetime  # slow to import

    reply = api.request("GET", "operator/autopilot/health", deadline, urgent=True)
    try:
        since = max(datetime.fromisoformat(server["StableSince"]) for server in reply.json()["Servers"])
        age = (parsedate_to_datetime(reply.headers[b"date"].decode()) - since).total_seconds()
    except (ValueError, LookupError, TypeError):
        return 0
    return max(age - 1, 0) if since.year > 1 else 0  # both are in whole seconds
