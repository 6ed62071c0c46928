"""Styled text: strings with SGR codes, their themes, and how they are measured in cells and fitted to the window."""

import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain, pairwise

from treadle.base.display import plain_text

Ink = Callable[[str], str]

ONE_CELL = frozenset([*map(chr, range(32, 127)), *"·…›↑↓↳⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"])
"""ASCII and the signs around the prompt, which are measured without wcwidth, since that is slow to import."""
SGR = r"(\x1b\[[\d;]*m)"
CODE = r"\x1b\[36m[^\x1b]*\x1b\[39m"
"""Code within a sentence, which is cyan. It counts as one word, so that a command copies whole."""
WORD = rf" *(?:{CODE}|[^ ])+ *| +"
UNSPACED = "[\u3000-\u30ff\u3400-\u9fff\uff01-\uff60]"
"""Chinese and Japanese, which have no spaces between words."""


def _ink(on: str, off: str) -> Ink:
    return lambda text: f"\x1b[{on}m{text}\x1b[{off}m" if text else ""


bold, dim, italic = _ink("1", "22"), _ink("2", "22"), _ink("3", "23")
underline = _ink("4", "24")
# The terminal's own colours, which its user has chosen to suit its background.
red, green, yellow, blue, magenta, cyan = (_ink(str(code), "39") for code in range(31, 37))

BAND, ADDED, REMOVED = "48;5;236;38;5;254", "48;5;22;38;5;194", "48;5;52;38;5;224"
ON_LIGHT = {BAND: "48;5;254;38;5;235", ADDED: "48;5;194;38;5;22", REMOVED: "48;5;224;38;5;52"}
SOFTER = {ADDED: "48;2;24;58;36;38;5;194", REMOVED: "48;2;72;30;34;38;5;224"}
"""Shades in true colour, since among 256 colours there is no quiet red or green."""
RUNNING = dim("○ ")
"""The mark of a running call. Its own space tells it from that of a step still to do."""
IN_WORDS = {
    green("●"): "Done:", red("✗"): "Failed:", yellow("⊘"): "Denied:", yellow("■"): "Cancelled:", f"{cyan('●')} ": "",
    green("✓"): "Done:", cyan("▸"): "Now:", dim("○"): "To do:", cyan("▌ "): "> ", "\x1b[36m› ": "Selected: ",
    "\x1b[36m›": ">", "\x1b[2m  │ ": "  ", "\x1b[2m  └ ": "  ", "\x1b[2m  ↳ ": "", "\x1b[31m✗": "Error:",
    "\x1b[33m■ ": "", RUNNING: "Running: ",
}  # fmt: skip
"""What the plain theme has in place of each mark, which a screen reader would skip or spell out."""


def shaded(shade: str, text: str) -> str:
    """A whole row on a background. Erasing paints it, so no padding is copied or rewrapped."""
    return f"\x1b[{shade}m\x1b[K" + text.replace("\x1b[39m", f"\x1b[{shade}m") + "\x1b[0m"


class Theme:
    def __init__(self) -> None:
        self.setting = "auto"
        self._light = os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")
        self._on_dark = SOFTER if os.environ.get("COLORTERM") in ("truecolor", "24bit") else {}
        self._colourless = bool(os.environ.get("NO_COLOR"))

    def learn_background(self, report: str) -> None:
        """Note whether the background is light, from the terminal's answer, such as `rgb:ffff/ffff/ffff`."""
        if found := re.match(r"rgba?:([\da-f]{2})\w*/([\da-f]{2})\w*/([\da-f]{2})", report.lower()):
            self._light = sum(int(part, 16) for part in found.groups()) > 3 * 127

    @property
    def plain(self) -> bool:
        return self.setting == "plain"

    def apply(self, text: str) -> str:
        if self.plain:
            return re.sub("|".join([*map(re.escape, IN_WORDS), SGR]), lambda found: IN_WORDS.get(found[0], ""), text)
        if self._colourless:
            return re.sub(r"\x1b\[[34]\d[\d;]*m", "", text)
        light = self._light if self.setting == "auto" else self.setting == "light"
        for written, shown in (ON_LIGHT if light else self._on_dark).items():
            text = text.replace(f"\x1b[{written}m", f"\x1b[{shown}m")
        return text


def one_line(text: str, max_chars: int = 400) -> str:
    """Anyone's text, made safe to show on one row."""
    return " ".join(plain_text(text[:max_chars]).split())


def safe_lines(text: str) -> list[str]:
    """Anyone's text, made safe to show."""
    return plain_text(text).rstrip("\n").split("\n") if text else []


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
    for word in chain.from_iterable(map(_pieces, re.findall(WORD, line))):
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


def _pieces(word: str) -> list[str]:
    """The word, or if it is Chinese or Japanese, the pieces between which a row may end."""
    if word.isascii():
        return [word]
    from wcwidth import iter_line_breaks  # noqa: PLC0415

    # Unicode's rules know nothing of styles. To them, code must look like letters, and other styles like accents.
    masked = re.sub(f"{CODE}|{SGR}", lambda found: ("\u0301" if found[1] else "x") * len(found[0]), word)
    allowed = (chance.index for chance in iter_line_breaks(masked.rstrip(" ")))
    cuts = [at for at in allowed if masked[at : at + 1].strip() and re.search(UNSPACED, masked[at - 1 : at + 1])]
    return [word[start:end] for start, end in pairwise([0, *cuts, len(word)])]


def self_contained(rows: list[str]) -> list[str]:
    """The rows, each opening and closing its own styles so that it can be drawn alone."""
    if not any("\x1b" in row for row in rows):
        return rows
    from wcwidth import propagate_sgr  # noqa: PLC0415

    return list(propagate_sgr(rows))
