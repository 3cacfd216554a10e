"""Hooks that PyInstaller finds through an entry point. They name what leaderlib imports or reads by name."""

from importlib.util import find_spec
from pathlib import Path


def hook_dirs() -> list[str]:
    return [str(Path(__file__).parent)]


def folder(package: str) -> Path:
    spec = find_spec(package)
    assert spec and spec.origin  # noqa: PT018
    return Path(spec.origin).parent


def modules(package: str) -> list[str]:
    """Every module of a package, found without importing it: a backend's client library may not be installed."""
    root = folder(package)
    paths = (path.relative_to(root).with_suffix("") for path in root.rglob("*.py"))
    return sorted(".".join([package, *path.parts]).removesuffix(".__init__") for path in paths)
