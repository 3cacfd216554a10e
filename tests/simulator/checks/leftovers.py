"""What is still there when it should have gone. Each function returns a description, or nothing."""

import gc
import types

from leaderlib.core.lease.managed import ManagedLease

_CONTAINERS = (dict, list, set, tuple, types.MethodType, types.CellType)


def while_open(world):
    """Every actor has finished, but the coordinators are open, so their sessions would keep a stray claim for ever."""
    live, tables = world.service.live_sessions(), world.service.claims.items()
    if claims := [f"{key}#{id}" for key, table in tables for id, (session, _) in table.items() if session in live]:
        return f"the service still has {claims}"
    for process in world.living():
        if topics := list(process.connection.topics):
            return f"{process.name} still watches {topics}"
        if not process.is_closed and (path := _find_in_tables(process.engine)):
            return f"{process.name} still keeps {path}"
    return None


def once_closed(world):
    if left := [*world.service.live_sessions(), *world.service.watches]:
        return f"the service still has these sessions and watches: {left}"
    threads = [f"{process.name}'s {thread.name}" for process in world.living() for thread in process.host.threads]
    return threads and f"these threads still run: {threads}"


def _find_in_tables(engine):
    """The path to a lease or a name that the core still knows. It follows references, so a new table is found too."""
    pending, seen = [(engine, "engine")], set()
    while pending:
        thing, path = pending.pop()
        if isinstance(thing, ManagedLease) or (isinstance(thing, dict) and any(map(_is_name, thing))):
            return path
        if id(thing) not in seen:
            seen.add(id(thing))
            if type(thing).__module__.startswith("leaderlib.core") and hasattr(thing, "__dict__"):
                pending += [(value, f"{path}.{name}") for name, value in vars(thing).items()]
            elif isinstance(thing, _CONTAINERS):
                pending += [(value, path) for value in gc.get_referents(thing)]
    return None


def _is_name(key):
    return isinstance(key, str) and "/" in key
