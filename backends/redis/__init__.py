"""Redis and Valkey. The stored layout is in scripts.lua."""

from .primary import PrimaryBackend
from .standalone import RedisBackend

__all__ = ["PrimaryBackend", "RedisBackend"]
