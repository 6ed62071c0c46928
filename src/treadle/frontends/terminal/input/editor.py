"""A text field with readline's keys, and the rows that show it."""

import re
import sys
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable

from treadle.base.display import plain_text
from treadle.frontends.terminal.layout import characters, fold, width
from treadle.frontends.terminal.screen import Key, Panel

Motion = Callable[[str, str], int]
"""How far the caret would go, in characters, given the text before it and after it."""
WORD, LINE = r"\W*\w*", r".*"
MAX_UNDO_STEPS = 200


def _back(over: str, within: int = sys.maxsize) -> Motion:
    """The motion back across `over`, which is matched against the text read backwards."""
    return lambda before, _: -_length(over, characters(before[-within:])[::-1])


def _on(over: str, within: int = sys.maxsize) -> Motion:
    return lambda _, after: _length(over, characters(after[:within]))


def _length(pattern: str, whole: list[str]) -> int:
    """The length of what `pattern` matches. It sees only each character's base, so never parts an accent from it."""
    found = re.match(pattern, "".join(character[0] for character in whole))
    return sum(map(len, whole[: found.end()])) if found else 0


PREVIOUS, NEXT = _back("(?s).", within=32), _on("(?s).", within=32)
MOVES = {
    **dict.fromkeys(("left", "c-b"), PREVIOUS),
    **dict.fromkeys(("right", "c-f"), NEXT),
    **dict.fromkeys(("c-left", "m-left", "m-b"), _back(WORD)),
    **dict.fromkeys(("c-right", "m-right", "m-f"), _on(WORD)),
    **dict.fromkeys(("home", "c-a"), _back(LINE)),
    **dict.fromkeys(("end", "c-e"), _on(LINE)),
}
DELETIONS = {"backspace": PREVIOUS, "delete": NEXT, "c-d": NEXT}
KILLS = {
    "c-w": _back(r"\s*\S*"),
    "m-backspace": _back(WORD),
    **dict.fromkeys(("m-d", "c-delete"), _on(WORD)),
    "c-u": _back(rf"\n|{LINE}"),
    "c-k": _on(rf"\n|{LINE}"),
}


class Editor:
    def __init__(self) -> None:
        self.before = self.after = ""
        """The text on each side of the caret."""
        self._earlier: deque[tuple[str, str]] = deque(maxlen=MAX_UNDO_STEPS)
        self._killed = ""
        self._after_kill: tuple[str, str] | None = None
        """What the last key left on each side of the caret, if it was a kill."""
        self._columns = 80

    @property
    def text(self) -> str:
        return self.before + self.after

    @text.setter
    def text(self, text: str) -> None:
        self._change(text, "")

    def insert(self, text: str, *, replacing: int = 0) -> None:
        """Insert at the caret, in place of the last `replacing` characters."""
        if text.isalnum() and self.before[-1:].isalnum() and not replacing:  # undo takes back a word at a time
            self.before += text
        else:
            self._change(self.before[: len(self.before) - replacing] + text, self.after)

    def press(self, key: Key) -> None:
        killing, self._after_kill = self._after_kill == (self.before, self.after), None
        if key.name in ("text", "paste"):
            self.insert(key.text)
        elif key.name == "c-y":
            self._change(self.before + self._killed, self.after)
        elif key.name == "c-_" and self._earlier:
            self.before, self.after = self._earlier.pop()
        elif motion := MOVES.get(key.name):
            self._move(motion(self.before, self.after))
        elif motion := DELETIONS.get(key.name):
            self._delete(motion(self.before, self.after))
        elif motion := KILLS.get(key.name):
            self._kill(motion(self.before, self.after), joining=killing)

    def change_row(self, step: int) -> bool:
        """Move up or down by one row as it is shown. False if there is none."""
        before, after = self._nearby(1)
        rows, row, column = _laid_out(before, after, self._columns)
        if not 0 <= (row := row + step) < len(rows):
            return False
        within = bisect_right(range(len(rows[row])), column, key=lambda end: width(rows[row][:end])) - 1
        text, shown_at = before + after, sum(map(len, rows[:row])) + within
        self._move(bisect_left(range(len(text)), shown_at, key=lambda end: len(_shown(text[:end]))) - len(before))
        return True

    def panel(self, columns: int, max_rows: int) -> Panel:
        """The rows around the caret."""
        self._columns = columns
        rows, row, column = _laid_out(*self._nearby(max_rows), columns)
        top = max(0, row - max_rows + 1)
        return Panel([each.removesuffix("\n") for each in rows[top : top + max_rows]], (row - top, column))

    def _nearby(self, lines: int) -> tuple[str, str]:
        """The text on each side of the caret, as far as `lines` lines from its own."""
        count = lines + 1
        return "\n".join(self.before.rsplit("\n", count)[-count:]), "\n".join(self.after.split("\n", count)[:count])

    def _move(self, distance: int) -> None:
        text, caret = self.text, len(self.before) + distance
        self.before, self.after = text[:caret], text[caret:]

    def _delete(self, distance: int) -> str:
        text, (start, end) = self.text, sorted((len(self.before), len(self.before) + distance))
        self._change(text[:start], text[end:])
        return text[start:end]

    def _kill(self, distance: int, *, joining: bool) -> None:
        """Delete text for a later yank. Kills in a row are yanked back as one."""
        cut, earlier = self._delete(distance), self._killed if joining else ""
        if joined := cut + earlier if distance < 0 else earlier + cut:
            self._killed, self._after_kill = joined, (self.before, self.after)

    def _change(self, before: str, after: str) -> None:
        if before + after != self.text:
            self._earlier.append((self.before, self.after))
        self.before, self.after = before, after


def _shown(text: str) -> str:
    return plain_text(text).replace("\t", "    ")


def _laid_out(before: str, after: str, columns: int) -> tuple[list[str], int, int]:
    """The rows, and the caret's row and column."""
    rows = [row for line in _shown(before + after).split("\n") for row in _rows_of(line, columns)]
    row, offset = 0, len(_shown(before))
    while offset >= len(rows[row]):
        offset -= len(rows[row])
        row += 1
    return rows, row, width(rows[row][:offset])


def _rows_of(line: str, columns: int) -> list[str]:
    """The line's rows, broken after spaces. They add up to `line` and a newline, so the caret can be placed."""
    rows = []
    while len(row := fold(line[: 2 * columns], columns)[0]) < len(line):
        rows.append(row[: row.rfind(" ") + 1] or row)
        line = line[len(rows[-1]) :]
    return [*rows, f"{line}\n"]
