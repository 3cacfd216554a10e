"""Safety, checked after each step by asking every lease whether it is `valid`, as its holder might at any moment."""

from collections import defaultdict


class Leases:
    def __init__(self, world):
        self._world = world
        self._valid = {}
        """By token."""
        self._invalid = {}
        """Those whose holders may not have let go yet, so that a late renewal could still reach them."""
        self._all = {}
        self._limits = {}
        self._backing = {}
        """For each token: its session at the service, and the rate of its holder's clock."""
        self._highest_token = defaultdict(int)
        self._deleted = set()
        self._events = defaultdict(list)
        world.scheduler.after_each_step.append(self.check)
        world.service.on_delete.append(self._deleted_at_service)

    def add(self, actor, lease, *, limit=1):
        """A workload calls this with each lease that it gets. `limit` is how many may hold the name at once."""
        with self._world.scheduler.time_stopped():
            self._add(actor, lease, limit)

    def _add(self, actor, lease, limit):
        require, token = self._world.require, lease.token
        if self._all.get(token) is lease:
            return
        require(token not in self._all, "rising tokens", f"token {token} was granted twice")
        # A holder that was paused on its way in may find that others have come and gone.
        is_valid = lease.valid
        actor.say("holds" if is_valid else "is too late for", lease.name, "with token", token)
        self._all[token], self._limits[lease.name] = lease, limit
        self._backing[token] = self._world.service.session_of(token), actor.process.host.clock_rate
        (self._valid if is_valid else self._invalid)[token] = lease
        self.check()
        if token in self._valid:
            self._check_new(lease)

    def _check_new(self, lease):
        require, name, token = self._world.require, lease.name, lease.token
        holders = [other.token for other in self._valid.values() if other.name == name]
        require(len(holders) <= self._limits[name], "exclusion", f"{name!r} is held with the tokens {holders}")
        highest = self._highest_token[name]
        if self._limits[name] == 1:
            require(token > highest, "rising tokens", f"{name!r} went from token {highest} to {token}")
        self._highest_token[name] = max(token, highest)

    def check(self):
        """Only `add` can make one holder too many, provided that no lease turns valid again."""
        for lease in self._invalid.values():
            if lease.valid:
                self._world.scheduler.fail("loss is final", f"token {lease.token} is valid again")
        for token, lease in list(self._valid.items()):
            if lease.valid:
                self._check_backing(lease, *self._backing[token])
            else:
                self._world.trace.add("check", lease.name, "with token", token, "is no longer valid")
                self._invalid[token] = self._valid.pop(token)

    def _check_backing(self, lease, session, clock_rate):
        """These need no rival to show up: it is enough that one could be granted the name."""
        world = self._world
        if lease.token in self._deleted:
            world.scheduler.fail("exclusion", f"{lease.name!r} was freed while token {lease.token} was valid")
        if lease.remaining / clock_rate > world.service.time_left(session):
            world.scheduler.fail("exclusion", f"token {lease.token} would outlast its session, were it cut off now")

    def is_held(self, name):
        return any(lease.name == name for lease in self._valid.values())

    def check_ended(self, token):
        with self._world.scheduler.time_stopped():
            self.check()
        has_forgotten = self._world.service.has_forgotten  # then the name is safe because nobody is granted it
        self._world.require(token not in self._valid or has_forgotten, "eviction", f"token {token} is still valid")

    def _deleted_at_service(self, _, record):
        self._deleted.add(record.token)
        self._invalid.pop(record.token, None)

    def follow_events(self, process):
        """Only in some processes, since leaderlib takes shorter paths when nobody listens."""
        if self._world.random.random() < 0.3:
            process.coordinator.on_event(lambda event: self._events[process.host, event.token].append(event.kind))

    def check_at_end(self):
        for token, lease in self._all.items():
            self._world.require(
                not lease.valid, "loss is final", f"token {token} is valid after its coordinator closed"
            )
        for (host, token), kinds in self._events.items():
            is_whole = sorted(kinds) in (["acquired", "released"], ["acquired", "lost"])
            self._world.require(is_whole or not token or host.is_dead, "events", f"token {token} had {kinds}")
