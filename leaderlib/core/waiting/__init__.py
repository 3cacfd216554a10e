"""Getting a name, and waiting for it in order of arrival."""

from leaderlib.core.waiting.claimant import Options

__all__ = ["Options"]
