"""The fence for keys in Redis."""

from __future__ import annotations

from typing import Any

from leaderlib.errors import ConfigError

from .tokens import check_resource, check_token, stale, unreadable

_STALE, _PASSED, _EVICTS, _UNKNOWN, _UNREADABLE = range(5)

# Lua's numbers are doubles, which confuse tokens above 2**53. So compare the digits.
_SCRIPT = f"""
    local highest, token, trusted = redis.call('GET', KEYS[1]), ARGV[1], ARGV[2] == '1'
    if highest and not highest:find('^%d+$') then return {{{_UNREADABLE}, highest}} end
    if highest and (#highest > #token or (#highest == #token and highest > token)) then return {{{_STALE}, highest}} end
    if not highest and not trusted then  -- a first use, unless the fence was evicted
        local info = redis.pcall('INFO', 'memory')
        info = type(info) == 'string' and info or ''
        local policy = info:match('maxmemory_policy:([%w-]+)')
        if not policy then return {{{_UNKNOWN}, ''}} end
        if policy:find('^allkeys') and not info:find('\\nmaxmemory:0%s') then return {{{_EVICTS}, ''}} end
    end
    if highest ~= token then redis.call('SET', KEYS[1], token) end
    local reply = redis.call(unpack(ARGV, 3))
    redis.call('SET', KEYS[1], token, 'NX')  -- the command may have deleted it, as FLUSHDB does
    return {{{_PASSED}, reply}}"""


class RedisFence:
    """Guards commands on a blocking redis-py client. On a cluster, give `resource` the hash tag of their keys.

    A missing fence counts as a first use only if the server cannot have evicted it. For a server that does not show
    its policy, `never_evicted=True` promises that it keeps keys which have no expiry.
    """

    def __init__(self, client: Any, resource: str, *, never_evicted: bool = False) -> None:
        check_resource(resource)
        if ".asyncio." in type(client).__module__ or hasattr(client, "execute") or not hasattr(client, "evalsha"):
            raise TypeError("RedisFence needs a blocking Redis client: an asyncio one or a pipeline defers the answer")
        self.resource = resource
        self._never_evicted = never_evicted
        self._script = client.register_script(_SCRIPT)

    def execute(self, token: int, *command: str | bytes | float) -> Any:
        """Run one command and return the server's raw reply, or raise StaleToken or ConfigError and run nothing."""
        check_token(token)
        if not command:
            raise ValueError('give a command, as in execute(token, "SET", "key", "value")')
        key = f"leaderlib-fence:{self.resource}"
        verdict, reply = self._script(keys=[key], args=[str(token), int(self._never_evicted), *command])
        if verdict == _STALE:
            raise stale(self.resource, token, int(reply))
        if verdict == _UNREADABLE:
            raise unreadable(self.resource, reply)
        if verdict == _EVICTS:
            raise ConfigError(
                f"Redis has no fence for {self.resource!r}, and its allkeys-* policy may have evicted one: "
                "set maxmemory-policy to noeviction or a volatile-* one"
            )
        if verdict == _UNKNOWN:
            raise ConfigError(
                f"Redis has no fence for {self.resource!r}, and does not show whether it may have evicted one: "
                "grant INFO with ACL SETUSER <user> +info, or pass never_evicted=True if its policy is not allkeys-*"
            )
        return reply
