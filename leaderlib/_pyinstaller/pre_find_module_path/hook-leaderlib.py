"""An editable install is found by an import hook, which PyInstaller does not follow."""

from typing import Any

from leaderlib._pyinstaller import folder


def pre_find_module_path(api: Any) -> None:
    api.search_dirs = [str(folder("leaderlib").parent)]
