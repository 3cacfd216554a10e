"""SQLite, for the processes of one machine."""

from .backend import SQLiteBackend

__all__ = ["SQLiteBackend"]
