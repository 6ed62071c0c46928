"""Fits styled text to the window's width, counting cells and not characters."""

import re
from collections.abc import Iterable
from functools import lru_cache

from wcwidth import clip, iter_graphemes, propagate_sgr, width, wrap

from treadle.frontends.terminal.device.style import dim, safe_lines

SGR = r"(\x1b\[[\d;]*m)"
LONGEST_WRAPPED = 4_000


@lru_cache(256)
def fit(line: str, columns: int) -> str:
    """`line` cut to one row."""
    line = line.replace("\t", "    ")
    return line if width(line) <= columns else clip(line, 0, max(columns - 1, 0)) + dim("…")


def wrapped(text: str, columns: int, lead: str = "", *, cut_words: bool = False) -> list[str]:
    """Anyone's text, made safe and broken between words, hanging under `lead`. Answers are not: they must copy whole.

    A word wider than the window, such as an address, is left for the terminal to wrap, unless `cut_words`.
    """
    rows = []
    for line in safe_lines(text):
        words = line.lstrip(" ")
        indent = " " * min(len(line) - len(words), columns // 2)
        room = max(columns - width(lead) - len(indent), 2)
        if width(words := words.expandtabs(4)) <= room or len(words) > LONGEST_WRAPPED:
            rows.append(indent + words)
        else:
            rows += (indent + row for row in wrap(words, room, break_long_words=cut_words, break_on_hyphens=False))
    return [(" " * width(lead) if number else lead) + row for number, row in enumerate(rows)]


def flowed(parts: Iterable[str], columns: int) -> list[str]:
    """Short parts side by side, on as few rows as hold them."""
    rows: list[str] = []
    for part in filter(None, parts):
        if rows and width(rows[-1]) + 3 + width(part) <= columns:
            rows[-1] += dim(" · ") + part
        else:
            rows.append(part)
    return rows


def hint(text: str, columns: int) -> list[str]:
    """A quiet line about keys, whose parts are parted by dots."""
    return [f"  {row}" for row in flowed(map(dim, text.split(" · ")), columns - 2)]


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
