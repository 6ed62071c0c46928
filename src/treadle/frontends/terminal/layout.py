"""Measures styled text in the terminal's cells, and fits it to the window's width."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

from treadle.frontends.terminal.style import dim, safe_lines

ONE_CELL = frozenset([*map(chr, range(32, 127)), *"·…›↑↓↳⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"])
"""ASCII and the signs around the prompt, which are measured without wcwidth, since that is slow to import."""
SGR = r"(\x1b\[[\d;]*m)"
CODE = r"\x1b\[36m[^\x1b]*\x1b\[39m"
"""Code within a sentence, which is cyan. It counts as one word, so that a command copies whole."""
UNSPACED = "[\u3000-\u30ff\u3400-\u9fff\uff01-\uff60]"
"""Chinese and Japanese, which have no spaces between words."""


def unstyled(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*[mK]", "", text) if "\x1b" in text else text


def width(text: str) -> int:
    if ONE_CELL.issuperset(bare := unstyled(text)):
        return len(bare)
    import wcwidth  # noqa: PLC0415

    return wcwidth.width(bare)


def padded(text: str, cells: int) -> str:
    return text + " " * (cells - width(text))


def characters(text: str) -> list[str]:
    """The characters as a reader sees them: an accent or a joined emoji is part of one."""
    if text.isascii():
        return list(text)
    from wcwidth import iter_graphemes  # noqa: PLC0415

    return list(iter_graphemes(text))


@lru_cache(256)
def fit(line: str, columns: int) -> str:
    """`line` cut to one row."""
    line = line.replace("\t", "    ")
    if width(line) <= columns:
        return line
    from wcwidth import clip  # noqa: PLC0415

    return clip(line, 0, max(columns - 1, 0)) + dim("…")


def wrap(line: str, columns: int) -> list[str]:
    """A styled line, broken between words. A word wider than the window, such as an address, gets one long row."""
    if width(line := line.replace("\t", "    ")) <= columns:
        return [line]
    rows, room = [""], columns
    for word in _words(line):
        cells, spaces = width(word), len(word) - len(word.rstrip(" "))
        if cells - spaces > room and rows[-1]:
            rows.append("")
            room = columns
        rows[-1] += word
        room -= cells
    return self_contained([row.rstrip(" ") for row in rows])


def wrapped(text: str, columns: int, lead: str = "", *, cut_words: bool = False) -> list[str]:
    """Anyone's text, made safe and broken between words, hanging under `lead`.

    A word wider than the window is left for the terminal to wrap, so that it copies whole, unless `cut_words`.
    """
    rows: list[str] = []
    for line in safe_lines(text):
        words = line.lstrip(" ")
        indent = " " * min(len(line) - len(words), columns // 2)
        room = max(columns - width(lead) - len(indent), 2)
        for row in wrap(words, room):
            rows += (indent + part for part in (fold(row, room) if cut_words else [row]))
    return hanging(lead, rows)


def hanging(lead: str, rows: Iterable[str]) -> list[str]:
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
            for character in characters(part):
                if (cells := width(character)) > room:
                    rows.append("")
                    room = columns
                rows[-1] += character
                room -= cells
    return self_contained(rows)


def _words(line: str) -> Iterator[str]:
    """The pieces between which a row may end, each with the spaces after it."""
    for word in re.findall(rf" *(?:{CODE}|[^ ])+ *| +", line):
        yield from [word] if word.isascii() else _unspaced_words(word)


def _unspaced_words(word: str) -> Iterator[str]:
    from wcwidth import iter_line_breaks  # noqa: PLC0415

    # Unicode's rules know nothing of styles. To them, code must look like letters, and other styles like accents.
    masked = re.sub(f"{CODE}|{SGR}", lambda found: ("\u0301" if found[1] else "x") * len(found[0]), word)
    allowed = (chance.index for chance in iter_line_breaks(masked.rstrip(" ")))
    cuts = [at for at in allowed if masked[at : at + 1].strip() and re.search(UNSPACED, masked[at - 1 : at + 1])]
    return (word[start:end] for start, end in pairwise([0, *cuts, len(word)]))


def self_contained(rows: list[str]) -> list[str]:
    """The rows, each opening and closing its own styles so that it can be drawn alone."""
    if not any("\x1b" in row for row in rows):
        return rows
    from wcwidth import propagate_sgr  # noqa: PLC0415

    return list(propagate_sgr(rows))
