"""Starting a second Python that runs this very copy of leaderlib, whatever program this one is embedded in."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from importlib.util import find_spec

from leaderlib.errors import ConfigError

# It travels in the environment, to keep the process list readable. Without `site`, no code of the host's runs, but
# neither do the import hooks of an editable install: so our own packages are found by their location.
_BOOTSTRAP = """
import sys
if (sys.implementation.cache_tag, sys.abiflags) != {build!a}:
    sys.exit("it is another version of Python")
from importlib.machinery import PathFinder
class Finder:
    def find_spec(name, path=None, target=None, folders={folders!a}):
        return PathFinder.find_spec(name, [folders[name]]) if name in folders else None
sys.meta_path.insert(0, Finder)
sys.path += [entry for entry in {path!a} if entry not in sys.path]
from {module} import main
main(*sys.argv[2:])
"""
_VARIABLE = "_LEADERLIB_BOOTSTRAP"


def is_frozen() -> bool:
    """Whether PyInstaller, cx_Freeze, Nuitka or their like built this program, so that it has no interpreter."""
    return bool(getattr(sys, "frozen", False)) or "__compiled__" in globals()


def candidates() -> list[str]:
    """The interpreters that may match this one, best first. Raises FileNotFoundError, with the cure, for none.

    `sys.executable` counts only if it is named like one: it can be uWSGI, or a program that would start itself.
    """
    if is_frozen():
        raise FileNotFoundError("a frozen program has no Python interpreter to start")
    name = f"{'pypy' if sys.implementation.name == 'pypy' else 'python'}{sys.version_info[0]}.{sys.version_info[1]}"
    paths = [os.path.join(prefix, "bin", name + sys.abiflags) for prefix in (sys.exec_prefix, sys.base_exec_prefix)]
    if re.fullmatch(r"(python|pypy)[\d.]*[dt]*", os.path.basename(sys.executable or ""), re.IGNORECASE):
        paths.insert(0, sys.executable)
    usable = [path for path in dict.fromkeys(paths) if os.access(path, os.X_OK)]
    if not usable:
        raise FileNotFoundError(f"there is no Python interpreter at {paths[-1]}: install it, or set sys.executable")
    return usable


def required_for(purpose: str) -> str:
    """The best candidate. Raises ConfigError if there is none."""
    try:
        return candidates()[0]
    except FileNotFoundError as error:
        cure = ": use the leaderlib command that pip installs" if is_frozen() else ""
        raise ConfigError(f"{purpose} needs a second process, but {error}{cure}") from None


def command(python: str, module: str, *arguments: object) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment with which `python` calls the module's `main` with these, as strings."""
    options = ["-P", "-S", f"-Xutf8={sys.flags.utf8_mode}"]
    if sys.dont_write_bytecode:
        options.append("-B")
    if sys.pycache_prefix:
        options.append(f"-Xpycache_prefix={sys.pycache_prefix}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    if (home := os.environ.get("PYTHONHOME", "")) and home.partition(os.pathsep)[0] == sys.base_prefix:
        environment["PYTHONHOME"] = home  # a Python that was moved finds its own library by it
    environment[_VARIABLE] = _BOOTSTRAP.format(
        build=(sys.implementation.cache_tag, sys.abiflags),
        folders={package: folder_of(package) for package in ("leaderlib", "leaderlib.backends")},
        path=_import_path(),
        module=module,
    )
    code = f"import os; exec(os.environ.pop({_VARIABLE!r}))"
    return [python, *options, "-c", code, module, *map(str, arguments)], environment


def folder_of(name: str) -> str:
    """The folder or archive from which a module or package is imported, or "" if it has none."""
    spec = find_spec(name)
    if not spec or not spec.origin or not spec.has_location:
        return ""
    return os.path.dirname(os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin)


def _import_path() -> list[str]:
    entries = []
    for entry in sys.path:
        with contextlib.suppress(OSError, TypeError):  # relative to a folder that was deleted, or not a path
            entries.append(os.path.abspath(entry))
    return entries
