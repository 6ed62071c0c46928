"""A view that fills the window: sections to scroll through, search, and act on."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from treadle.frontends.terminal.input.dialogs import CLOSING
from treadle.frontends.terminal.input.editor import Editor
from treadle.frontends.terminal.layout import bold, cyan, dim, fit, fold, hint, one_line, unstyled, yellow
from treadle.frontends.terminal.screen import Key, Panel, field, stack

Place = tuple[int, int]
"""A section, and a row in it."""
LINES = {"up": -1, "k": -1, "down": 1, "j": 1}
PAGES = {"pageup": -1, "b": -1, "pagedown": 1, " ": 1}
SECTIONS = {"left": -1, "s-tab": -1, "right": 1, "tab": 1}
Section = Callable[[int], Sequence[str]]
"""The function of the window's width that gives a section's styled lines. It is called only once they are needed."""


class Changing(partial[Sequence[str]]):
    """A section whose lines are asked for again at each frame."""


class Pager:
    """Answers with the key of one of its `actions` and the index of the marked section, or None if it is closed."""

    def __init__(
        self,
        title: str,
        sections: Sequence[Section],
        actions: Mapping[str, str],
        answer: Callable[[Any], object],
        start: int,
        notice: str,
    ) -> None:
        self.notice = notice
        """What the heading says until the next key."""
        self._title, self._sections, self._actions, self._answer = title, sections, actions, answer
        self._marked, self._top = start, (start, 0)
        self._columns, self._height = 80, 20
        self._rendered: dict[int, list[str]] = {}
        self._typing: Editor | None = None
        self._query, self._found = "", self._top

    @property
    def _end(self) -> Place:
        return (last := len(self._sections) - 1), len(self._rows(last)) - 1

    def _mark(self, index: int) -> None:
        """Mark a section, and bring it into sight."""
        self._marked = index = max(0, min(index, len(self._sections) - 1))
        if not {(index, 0), (index, len(self._rows(index)) - 1)}.issubset(self._visible()):
            self._top = (index, 0)
            self._scroll(0)

    def press(self, key: Key) -> bool:
        """Take a key, and say whether the pager is done."""
        if key.name == "text" and len(key.text) > 1:
            return any(self.press(Key("text", letter)) for letter in key.text)
        name, self.notice = key.text if key.name == "text" else key.name, ""
        if typing := self._typing:
            self._typing = None if name in (*CLOSING, "enter") else typing
            if name == "enter":
                self._query = typing.text.lower()
                self._search(1, self._top)
            typing.press(key)
        elif name in self._actions or name in (*CLOSING, "q", "c-o"):
            self._answer((name, self._marked) if name in self._actions else None)
            return True
        elif name in LINES or name in PAGES:
            self._scroll(LINES.get(name) or PAGES[name] * (self._height - 1))
        elif name in SECTIONS:
            self._mark(self._marked + SECTIONS[name])
        elif name in ("home", "g"):
            self._marked, self._top = 0, (0, 0)
        elif name in ("end", "G"):
            self._marked, self._top = len(self._sections) - 1, self._end
            self._scroll(0)
        elif name == "/":
            self._typing = Editor()
        elif name in ("n", "N"):
            self._search(1 if name == "n" else -1, self._found, skip=1)
        return False

    def page(self, columns: int, height: int) -> Panel:
        actions = "".join(f"{key} {what} · " for key, what in self._actions.items())
        keys = hint(f"↑↓ scroll · ←→ move the mark · / search, n next · {actions}q close", columns)
        footer = field(self._typing.panel(columns - 3, 1), "Search") if self._typing else Panel(keys)
        if columns != self._columns:
            self._columns, self._rendered = columns, {}
        following = self._rendered and isinstance(self._sections[-1], Changing) and self._end in self._visible()
        self._rendered = {at: it for at, it in self._rendered.items() if not isinstance(self._sections[at], Changing)}
        if following:
            self._top = self._end
        self._height = max(1, height - len(footer.rows) - 1)
        self._scroll(0)
        rows = [(cyan("▌ ") if at[0] == self._marked else "  ") + self._shown(at) for at in self._visible()]
        place = dim(f"{self._marked + 1} of {len(self._sections)}")
        heading = fit(f"{bold(one_line(self._title))} {place}  {yellow(self.notice)}", columns)
        return stack([heading], rows, [""] * (self._height - len(rows)), footer)

    def _rows(self, index: int) -> list[str]:
        if index not in self._rendered:
            room = self._columns - 2
            self._rendered[index] = [row for line in self._sections[index](room) for row in fold(line, room)]
        return self._rendered[index]

    def _walk(self, start: Place, step: int) -> Iterator[Place]:
        """The places from `start` on, forwards or backwards."""
        for index in range(start[0], len(self._sections) if step > 0 else -1, step):
            rows = range(len(self._rows(index)))
            if index == start[0]:
                rows = rows[start[1] :] if step > 0 else rows[: start[1] + 1]
            yield from ((index, row) for row in rows[::step])

    def _visible(self) -> list[Place]:
        return [*islice(self._walk(self._top, 1), self._height)]

    def _scroll(self, rows: int) -> None:
        """Move the view, but never past its end. The mark stays in sight."""
        self._top = [self._top, *islice(self._walk(self._top, -1 if rows < 0 else 1), abs(rows) + 1)][-1]
        self._top = [self._top, *islice(self._walk(self._top, -1), self._height - len(self._visible()) + 1)][-1]
        if visible := self._visible():
            self._marked = min(max(self._marked, visible[0][0]), visible[-1][0])

    def _search(self, step: int, start: Place, skip: int = 0) -> None:
        """Go to the next match, starting over at the other end if need be."""
        other_end = (0, 0) if step > 0 else (len(self._sections) - 1, 1 << 60)
        for places in (islice(self._walk(start, step), skip, None), self._walk(other_end, step)):
            for index, row in places:
                if self._query in unstyled(self._rows(index)[row]).lower():
                    self._marked, self._found, self._top = index, (index, row), (index, row)
                    self._scroll(-min(3, self._height // 3))
                    return
        self.notice = "Nothing matches."

    def _shown(self, at: Place) -> str:
        row = self._rows(at[0])[at[1]]
        if self._query and self._query in (bare := unstyled(row)).lower():
            return re.sub(re.escape(self._query), "\x1b[7m\\g<0>\x1b[27m", bare, flags=re.IGNORECASE)
        return row
