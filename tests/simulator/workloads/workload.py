"""What a workload must do. It uses only leaderlib's public interface."""

from abc import ABC, abstractmethod


class Workload(ABC):
    calm_share = 0.15
    """The share of its histories that are calm."""
    worst_faults = ("pauses", "crashes", "cuts", "forgetting", "lost replies")
    """Half of its other histories have one of these."""
    ttls = (3, 3, 6, 15)

    def __init__(self, world):
        self.world = world
        self.random = world.random
        self.processes = world.random.randint(2, 3)
        self.busy_for = world.ttl
        """About how long the actors have work. Pauses, crashes and the like strike within this time."""

    @abstractmethod
    def start(self, process):
        """Spawn the actors of a new process, which may be replacing one that has crashed."""

    def unfinished(self):
        """What should yet happen now that the faults are over, or nothing. The actors are told to stop after that."""
        return ""

    def check_at_end(self):  # noqa: B027
        """Called once every actor has finished."""

    def expects_error(self, text):
        """Whether leaderlib has a reason to log this as an error."""
        return False
