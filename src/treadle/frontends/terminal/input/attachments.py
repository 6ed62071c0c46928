"""Finds the images that a message names, whether typed, completed with `@`, or dropped on the window."""

import os
import re
from pathlib import Path

SUFFIX = r"\.(?:png|jpe?g|gif|webp)"
MENTION = rf"""(?ai)(?<!\S)@?(?:"([^"\n]+{SUFFIX})"|'([^'\n]+{SUFFIX})'|((?:\\ |\S)+{SUFFIX})(?=[\s,.;:!?)]|\Z))"""
"""In quotes, or with backslashes. Only ASCII spaces end it, since macOS puts another kind in a screenshot's name."""


def images_in(message: str, folder: Path) -> list[Path]:
    names = (double or single or re.sub(r"\\(.)", r"\1", bare) for double, single, bare in re.findall(MENTION, message))
    paths = dict.fromkeys(folder / os.path.expanduser(name) for name in names)
    return [path for path in paths if os.path.isfile(path)]
