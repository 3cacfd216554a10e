"""What every fence checks of its arguments, and how it refuses a token."""

from __future__ import annotations

from leaderlib.errors import ConfigError, StaleToken


def check_resource(resource: str) -> None:
    if not isinstance(resource, str):
        raise TypeError(f"a resource is named by text, not {type(resource).__name__}")
    if not 0 < len(resource.encode()) <= 1024:
        raise ValueError("a resource's name must have from 1 to 1,024 bytes")


def check_token(token: int) -> None:
    if isinstance(token, bool) or not isinstance(token, int):
        raise TypeError(f"a token is an int, such as lease.token, not {type(token).__name__}")
    if not 0 < token < 2**63:
        raise ValueError(f"a token is between 1 and 2**63 - 1, not {token}")


def unreadable(resource: str, found: object) -> ConfigError:
    return ConfigError(
        f"the fence of {resource!r} cannot be read, since it has {found!r:.100} in place of a token: upgrade "
        "leaderlib, or if no later release wrote that, stop every holder and reset the fence"
    )


def stale(resource: str, token: int, highest: int) -> StaleToken:
    return StaleToken(f"{resource!r} refused token {token}, having seen {highest}: another holder has taken over")
