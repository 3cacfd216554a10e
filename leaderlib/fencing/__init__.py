"""Fences make a resource refuse a holder that has been replaced, even one that does not know it yet.

Each remembers the highest token seen for a resource, atomically with the write, and raises `StaleToken` for a lower
one. An equal token passes. The clients are the caller's own: this package imports none of their libraries.
"""

from leaderlib.errors import StaleToken

from .file import FileFence
from .redis import RedisFence
from .sql import fence_sql

__all__ = ["FileFence", "RedisFence", "StaleToken", "fence_sql"]
