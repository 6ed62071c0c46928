"""Claude Code's and Codex's set-ups, read in place and translated into Treadle's settings."""

import os

from treadle.base.config.folders import Folders, real_path
from treadle.base.config.foreign.setup import Setup, machine_folder
from treadle.base.config.layers import file_layer


def read_settings(setup: Setup) -> None:
    """Read both agents' files into `setup`. For a user who has none, the readers do not even load."""
    elsewhere = real_path("~/.claude.json"), machine_folder()
    present = setup.folders("claude") or setup.folders("codex") or any(map(os.path.exists, elsewhere))
    # The user's file is asked here, so that no option can bring into use what `treadle trust` passed over.
    if present and file_layer(Folders.find().config / "config.toml").get("other_agents", True):
        from treadle.base.config.foreign import claude, codex

        claude.read(setup)
        codex.read(setup)
