"""The safety options, and what a server's INFO has to say before it is used. A proxy may leave out any field."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

from leaderlib.clock import seconds_left
from leaderlib.contract import Finding
from leaderlib.durations import Duration, seconds
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Url

from ..restart_guard import DEFAULT, LONGEST, SHORTEST
from .connection import Server
from .scripts import Command

OPTIONS = ("restart_guard", "allow_eviction")
INFO: Command = ("INFO",)  # hosted services disable CONFIG

_LONGEST_WAIT = 1  # a deposed primary never gets its acknowledgements, and the caller should look for the new one
_SCHEMES = {"standalone": "redis://", "sentinel": "redis+sentinel://", "cluster": "redis+cluster://"}


def parse_info(text: str) -> dict[str, str]:
    return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)


def acknowledgement(probe: Command, replicas: int, deadline: float) -> list[Command]:
    """What follows a command. The last reply is how many replicas have shown that they follow the server."""
    # WAIT covers only this connection's writes, and a read or a repeated claim makes none: hence the probe.
    timeout = max(1, int(min(seconds_left(deadline) * 0.8, _LONGEST_WAIT) * 1000))
    return [probe, ("WAIT", replicas, timeout)]


@dataclass(frozen=True)
class Safeguards:
    restart_guard: float
    """0 if it is off."""
    allow_eviction: bool

    @classmethod
    def of(cls, restart_guard: Duration | bool, allow_eviction: bool) -> Self:
        if isinstance(restart_guard, bool):
            return cls(DEFAULT * restart_guard, allow_eviction)
        try:
            guard = seconds(restart_guard, "restart_guard", most=LONGEST)
        except ValueError as error:
            raise ConfigError(f"{error}; or true or false") from error
        return cls(guard and max(guard, SHORTEST), allow_eviction)

    @classmethod
    def from_url(cls, url: Url) -> Self:
        guard = url.options.get("restart_guard", "")
        return cls.of(
            guard if guard[:1].isdigit() else url.flag("restart_guard", default=True), url.flag("allow_eviction")
        )

    @property
    def recovery(self) -> float:
        return self.restart_guard or math.inf

    def check(self, server: Server, mode: str, info: dict[str, str]) -> None:
        """Raises unless the server is a primary of this mode, and fit for use."""
        found = info.get("redis_mode") or info.get("server_mode", mode)
        if found != mode:
            raise ConfigError(f"{server} runs in {found} mode: use {_SCHEMES.get(found)}")
        if info.get("role", "master") != "master":  # the scripts find out too
            raise Unavailable(f"{server} cannot serve now (it is a replica)")
        if _evicts_anything(info) and not self.allow_eviction:
            raise ConfigError(
                f"{server} may evict any key (maxmemory-policy {info['maxmemory_policy']}), which would end every "
                "lease and repeat jobs: set the policy to noeviction or volatile-lru, or accept that with "
                "?allow_eviction=true"
            )


def findings(server: Server, info: dict[str, str], replicas: int) -> list[Finding]:
    product = "valkey" if "valkey_version" in info else "redis"
    version = info.get(f"{product}_version", "of a hidden version")
    found = [Finding("server", f"{product.title()} {version} at {server.name}")]
    cure = "have maxmemory-policy be noeviction or volatile-lru: evicting any key ends leases and repeats jobs"
    if "maxmemory" not in info or "maxmemory_policy" not in info:
        found.append(Finding("eviction", "hidden by the server", cure))
    elif info["maxmemory"] == "0" or info["maxmemory_policy"] == "noeviction":
        found.append(Finding("eviction", "never"))
    else:
        found.append(Finding("eviction", info["maxmemory_policy"], cure if _evicts_anything(info) else ""))
    if "connected_slaves" not in info:
        cure = "check that a failover stops the old primary, or set min_replicas"
        found.append(Finding("replicas", "hidden by the server", cure))
    elif (connected := int(info["connected_slaves"])) or replicas:
        cure = "" if replicas else f"set min_replicas={(connected + 1) // 2}, unless a failover stops the old primary"
        cure = "bring the replicas back" if connected < replicas else cure
        found.append(Finding("replicas", f"{connected} connected, {replicas} must acknowledge", cure))
    if "aof_enabled" not in info:
        cure = "check that appendonly is on, if job history must survive a restart"
        found.append(Finding("persistence", "hidden by the server", cure))
    else:
        durable = info["aof_enabled"] == "1"
        found.append(Finding("persistence", "append-only file" if durable else "a restart may forget job history"))
    return found


def _evicts_anything(info: dict[str, str]) -> bool:
    return info.get("maxmemory") != "0" and info.get("maxmemory_policy", "").startswith("allkeys")
