"""Each subcommand is imported by its name."""

from leaderlib._pyinstaller import modules

hiddenimports = modules("leaderlib.cli")
