from pathlib import Path

from treadle.config.folders import Folders


def is_trusted(folders: Folders, workspace: Path) -> bool:
    """UNBUILT."""
    return False
