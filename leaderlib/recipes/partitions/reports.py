"""What members tell the controller, and its stored form: a shared claim of each member under the key `reports`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from leaderlib import records
from leaderlib.contract import Record

_BY_NUMBER = {re.compile("[0-9]{1,9}"): int}
_FIELDS = {"process": str, "version": int, "terms": _BY_NUMBER, "failures": (_BY_NUMBER, None), "error": (str, None)}


class Report(NamedTuple):
    terms: dict[int, int]
    """For a partition that it follows: the term in which it is in sync, or 0 if it is not."""
    failures: dict[int, int]
    """For a partition that it leads or has led: how many calls of `lead` have raised in a row."""
    error: str
    """The type of the last of those exceptions."""


def latest(found: list[Record], members: Mapping[str, str]) -> dict[str, Report]:
    """The newest report of each of `members`, which gives the process behind each name.

    One that cannot be read says nothing, so it puts no replica in sync.
    """
    names = {process: name for name, process in members.items()}
    known = [fields for each in found if (fields := records.parse(each.data, **_FIELDS)).get("process") in names]
    return {
        names[fields["process"]]: Report(
            _by_number(fields["terms"]), _by_number(fields.get("failures", {})), fields.get("error", "")
        )
        for fields in sorted(known, key=lambda fields: fields["version"])
    }


def _by_number(fields: Mapping[str, Any]) -> dict[int, int]:
    return {int(number): value for number, value in fields.items()}
