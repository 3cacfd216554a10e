"""The ways in which Redis forgets a claim whose holder still believes in it: restart, failover and eviction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from leaderlib.clock import now
from leaderlib.contract import Finding, NotYet
from leaderlib.durations import Duration, seconds
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Url

from .link import Link, Server
from .scripts import LOAD, Command, Scripts

OPTIONS = ("restart_guard", "allow_eviction")
INFO: Command = ("INFO",)  # hosted services disable CONFIG

_DEFAULT_GUARD = 15  # in which a holder with a longer TTL renews, and so learns of its loss
_LONGEST_WAIT = 1  # a deposed primary never gets its acknowledgements, and the caller should look for the new one
_SCHEMES = {"standalone": "redis://", "sentinel": "redis+sentinel://", "cluster": "redis+cluster://"}


def parse_info(text: str) -> dict[str, str]:
    return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)


def acknowledged(link: Link, command: Command, probe: Command, replicas: int, deadline: float) -> Any:
    """The reply to a command, once that many replicas have shown that they follow the server that gave it."""
    # WAIT covers only this connection's writes, and a read or a repeated claim makes none: hence the probe.
    timeout = max(1, int(min((deadline - now()) * 0.8, _LONGEST_WAIT) * 1000))
    reply, _, count = link.ask([command, probe, ("WAIT", replicas, timeout)], deadline)
    if count < replicas:
        raise Unavailable(f"{link.server} has too few replicas ({count} of {replicas} acknowledged)")
    return reply


def not_yet(link: Link) -> NotYet:
    reason = f"{link.server} has just started or been promoted, and may have forgotten a holder"
    reason += " (in development, add ?restart_guard=false)"
    return NotYet(reason, max(link.guarded_until - now(), 0))


@dataclass(frozen=True)
class Safeguards:
    restart_guard: float
    """0 if it is off. Otherwise it lasts for the TTL at least."""
    allow_eviction: bool

    @classmethod
    def of(cls, restart_guard: Duration | bool, allow_eviction: bool) -> Self:
        if isinstance(restart_guard, bool):
            return cls(_DEFAULT_GUARD * restart_guard, allow_eviction)
        try:
            return cls(seconds(restart_guard, "restart_guard", most=86400), allow_eviction)
        except ValueError as error:
            raise ConfigError(f"{error}; or true or false") from error

    @classmethod
    def from_url(cls, url: Url) -> Self:
        guard = url.options.get("restart_guard", "")
        return cls.of(
            guard if guard[:1].isdigit() else url.flag("restart_guard", default=True), url.flag("allow_eviction")
        )

    def admit(self, server: Server, mode: str, scripts: Scripts, ttl: float, replicas: int, deadline: float) -> Link:
        """A new link to a primary, which knows how long that may not grant.

        No connection outlives a restart, so this is the place to look. The data cannot tell: it may be an old copy.
        """
        link, [text] = server.connect([INFO], deadline)
        try:
            info = parse_info(text)
            found = info.get("redis_mode") or info.get("server_mode", mode)
            if found != mode:
                raise ConfigError(f"{server} runs in {found} mode: use {_SCHEMES.get(found)}")
            if info["role"] != "master":
                raise Unavailable(f"{server} cannot serve now (it is a replica)")
            link.ask(LOAD, deadline)
            link.history = info.get("master_replid", "")
            if self.restart_guard:
                age = int(info["uptime_in_seconds"]) - 1.0  # the difference of two whole seconds
                if info.get("master_replid2", "").strip("0"):
                    # It was promoted. The old primary could renew until the replicas followed this one.
                    if replicas:
                        acknowledged(link, scripts.probe, scripts.probe, replicas, deadline)
                    age = min(age, link.call((*scripts.epoch, link.history), deadline) / 1000)
                link.guarded_until = now() + max(self.restart_guard, ttl) - age
        except BaseException:
            link.close()
            raise
        return link

    def check_eviction(self, server: Server, info: dict[str, str]) -> None:
        if _evicts(info) and not self.allow_eviction:
            raise ConfigError(
                f"{server} may evict a lock that is held (maxmemory-policy {info['maxmemory_policy']}): "
                "set the policy to noeviction, or accept the risk with ?allow_eviction=true"
            )

    def findings(self, link: Link, info: dict[str, str], replicas: int) -> list[Finding]:
        product = "valkey" if "valkey_version" in info else "redis"
        found = [Finding("server", f"{product.title()} {info[f'{product}_version']} at {link.server.name}")]
        if _evicts(info):
            found.append(Finding("eviction", info["maxmemory_policy"], "set maxmemory-policy to noeviction"))
        else:
            found.append(Finding("eviction", "never"))
        if not self.restart_guard:
            found.append(Finding("restart guard", "off", "remove restart_guard=false, except in development"))
        else:
            left = link.guarded_until - now()
            found.append(Finding("restart guard", f"grants nothing for another {left:.0f} s" if left > 0 else "on"))
        if (connected := int(info.get("connected_slaves", 0))) or replicas:
            majority = (connected + 1) // 2
            cure = f"set min_replicas={majority}, a majority of the copies" if replicas < majority else ""
            cure = "bring the replicas back" if connected < replicas else cure
            found.append(Finding("replicas", f"{connected} connected, {replicas} must acknowledge", cure))
        durable = info.get("aof_enabled") == "1"
        found.append(Finding("persistence", "append-only file" if durable else "a restart may forget job history"))
        return found


def _evicts(info: dict[str, str]) -> bool:
    # The volatile-* policies too: every record has an expiry.
    return info.get("maxmemory", "0") != "0" and info.get("maxmemory_policy", "noeviction") != "noeviction"
