"""The URL is known only at run time, so every backend goes in, with each client library that is installed."""

from importlib.util import find_spec

from PyInstaller.utils.hooks import collect_data_files, collect_entry_point

from leaderlib._pyinstaller import modules
from leaderlib.schemes import ENTRY_POINT_GROUP

datas, hiddenimports = collect_entry_point(ENTRY_POINT_GROUP)
datas += collect_data_files("leaderlib.backends")
hiddenimports += modules("leaderlib.backends")
hiddenimports.append("tzdata")  # PyInstaller counts on the system's time zones, which a small image lacks
if find_spec("kubernetes"):
    hiddenimports.append("kubernetes.config.kube_config")
