"""The controller's plan, and its stored form: the durable value of the controller's key."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from leaderlib import records
from leaderlib.recipes.partitions.planner import Placement


class Assignment:
    """A Placement for each partition, by number. It is advice: only a partition's lease makes a leader."""

    def __init__(
        self,
        partitions: Sequence[Placement],
        replicas: int,
        *,
        epoch: int = 0,
        version: int = 0,
        controller: str | None = None,
        members: Mapping[str, str] | None = None,
    ) -> None:
        self.partitions = tuple(partitions)
        self.replicas = replicas
        self.epoch = epoch
        """The token of the controller that stored it, or 0 if none has yet."""
        self.version = version
        self.controller = controller
        self.members = dict(members or {})
        """The name of each live member, and the id of the process behind it."""

    def __repr__(self) -> str:
        return f"<Assignment of {len(self)} partitions to {len(self.members)} members, epoch {self.epoch}>"

    def __len__(self) -> int:
        return len(self.partitions)

    def __iter__(self) -> Iterator[Placement]:
        return iter(self.partitions)

    def __getitem__(self, number: int) -> Placement:
        return self.partitions[number]

    def supersedes(self, other: Assignment) -> bool:
        return (self.epoch, self.version) > (other.epoch, other.version)


def dump(assignment: Assignment) -> str:
    """Members are written once and then go by index, which keeps thousands of partitions within a value's size."""
    names = sorted({member for placement in assignment for member in placement.replicas})
    index: dict[str | None, int] = {name: position for position, name in enumerate(names)}

    def row(placement: Placement) -> object:
        if assignment.replicas == 1:
            return index.get(placement.leader)
        lists = [[index[member] for member in members] for members in (placement.replicas, placement.in_sync)]
        return [index.get(placement.leader), *lists, placement.term]

    return records.dump(
        epoch=assignment.epoch,
        version=assignment.version,
        controller=assignment.controller,
        replicas=assignment.replicas,
        members=assignment.members,
        names=names,
        partitions=[row(placement) for placement in assignment],
    )


def parse(value: str | None, name: str) -> Assignment | None:
    """None only if nothing is stored. Raises Unreadable."""
    try:
        return None if value is None else _parse(value)
    except records.LaterFormat as error:
        cause, cure = str(error), "upgrade this one"
    except records.Unreadable as error:
        cause, cure = str(error), f"restore the value of the key controller/{records.encode(name)}, or use a new name"
    raise records.Unreadable(f"the assignment of the partitions {name!r} cannot be read ({cause}): {cure}")


def _parse(value: str) -> Assignment:
    head = records.read(value, replicas=int, epoch=int, version=int, controller=(str, None), members={str: str})
    body = records.read(value, names=[str], partitions=[(None, int, list)])

    def name(index: object) -> str:
        if type(index) is not int or index < 0:
            raise IndexError
        return str(body["names"][index])

    def placement(row: Any) -> Placement:
        if not isinstance(row, list):
            return Placement() if row is None else Placement(name(row), (name(row),), (name(row),))
        leader, replicas, in_sync, term, *_ = row
        if (type(replicas), type(in_sync), type(term)) != (list, list, int):
            raise ValueError
        members = tuple(map(name, replicas)), tuple(map(name, in_sync))
        return Placement(None if leader is None else name(leader), *members, term)

    try:
        return Assignment([placement(row) for row in body["partitions"]], **head)
    except (ValueError, IndexError):
        raise records.Unreadable("it has no valid partitions") from None
