"""Fits styled text to the window's width, counting cells and not characters."""

import re
from functools import lru_cache

from wcwidth import clip, iter_graphemes, propagate_sgr, width

from treadle.frontends.terminal.device.style import dim

SGR = r"(\x1b\[[\d;]*m)"


@lru_cache(256)
def fit(line: str, columns: int) -> str:
    """`line` cut to one row."""
    line = line.replace("\t", "    ")
    return line if width(line) <= columns else clip(line, 0, max(columns - 1, 0)) + dim("…")


def fold(line: str, columns: int) -> list[str]:
    """The rows into which the terminal would wrap `line`."""
    line = line.replace("\t", "    ")
    if width(line) <= columns:
        return [line]
    rows, room = [""], columns
    for index, part in enumerate(re.split(SGR, line)):
        if index % 2:
            rows[-1] += part
        elif part.isascii():
            rows[-1] += part[:room]
            rows += (part[start : start + columns] for start in range(room, len(part), columns))
            room = (room - len(part)) % columns if len(part) > room else room - len(part)
        else:
            for character in iter_graphemes(part):
                if (cells := width(character)) > room:
                    rows.append("")
                    room = columns
                rows[-1] += character
                room -= cells
    return list(propagate_sgr(rows))
