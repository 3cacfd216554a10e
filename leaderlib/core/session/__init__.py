"""Sessions: each is one TTL at the service, which carries all of a coordinator's claims and renews them together."""

from leaderlib.core.session.ledger import OwnClaim
from leaderlib.core.session.session import Session
from leaderlib.core.session.sessions import Sessions, SessionWatcher

__all__ = ["OwnClaim", "Session", "SessionWatcher", "Sessions"]
