"""Finds the images that a message names, whether typed, completed with `@`, or dropped on the window."""

import os
import re
from pathlib import Path

SUFFIX = r"\.(?:png|jpe?g|gif|webp)"
MENTION = rf"""(?i)(?<!\S)@?(?:"([^"\n]+{SUFFIX})"|'([^'\n]+{SUFFIX})'|((?:\\ |\S)+{SUFFIX})(?=[\s,.;:!?)]|\Z))"""


def images_in(message: str, folder: Path) -> list[Path]:
    names = ("".join(groups).replace("\\ ", " ") for groups in re.findall(MENTION, message))
    paths = dict.fromkeys(folder / os.path.expanduser(name) for name in names)
    return [path for path in paths if os.path.isfile(path)]
