"""Lengths of time, as users give them."""

from __future__ import annotations

import math
from datetime import timedelta

Duration = float | timedelta | str
"""Seconds, a timedelta, or text such as "30s" or "5m"."""


def seconds(value: Duration, what: str, *, least: float = 0, most: float = math.inf) -> float:
    """`value` in seconds. Raises TypeError or ValueError, naming `what`."""
    if isinstance(value, timedelta):
        result = value.total_seconds()
    elif isinstance(value, str):
        result = _parse(value, what)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        result = value
    else:
        raise TypeError(f"{what} must be a number of seconds or a timedelta, not {type(value).__name__}")
    if not least <= result <= most:
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{what} must be {bounds} seconds, not {result:g}")
    return result


def _parse(text: str, what: str) -> float:
    from pytimeparse2 import parse

    # "1:30" may be minutes or hours.
    result = None if ":" in text or not text.strip() else parse(text.strip())
    if not isinstance(result, int | float):
        raise ValueError(f"{what} must be a duration such as 30, 30s or 5m, not {text!r}")
    return result
