"""Styled text is a string with SGR codes in it, written for a dark terminal. A theme adapts it on its way out."""

import os
import re
from collections.abc import Callable

from treadle.base.display import plain_text

Ink = Callable[[str], str]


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

    def apply(self, text: str) -> str:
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
