"""Ways to break the library inside one client, which show that the checker can fail."""

from leaderlib.backends.redis import PrimaryBackend
from leaderlib.backends.redis.safeguards import Safeguards
from leaderlib.contract import Claim
from leaderlib.core.session.deadline import Deadline


def no_local_deadline():
    """A holder believes in its lease until the service says otherwise."""
    slot = Deadline.valid_until
    Deadline.valid_until = property(lambda deadline: slot.__get__(deadline) + 3600, slot.__set__)


def unconditional_release():
    """A release deletes the name's record, whoever has it."""
    release = PrimaryBackend.release

    def release_any(backend, claim, deadline):
        ids = [claim.id] if claim.shared else backend.ids(claim.key, deadline)
        for id in ids:
            release(backend, Claim(claim.session, claim.key, id, shared=claim.shared), deadline)

    PrimaryBackend.release = release_any


def no_restart_guard():
    Safeguards.from_url = lambda url: Safeguards(restart_guard=0, allow_eviction=False)
