"""Menus to choose from, the fuzzy search that fills them, and the dialogs made of them."""

import heapq
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from treadle.frontends.commands import Option
from treadle.frontends.terminal.input.editor import Editor
from treadle.frontends.terminal.layout import bold, cyan, dim, fit, hint, one_line, padded, width, wrapped
from treadle.frontends.terminal.screen import Key, Panel, field, stack

T = TypeVar("T")
Options = Sequence[Option[Any]]
VISIBLE = 8
MAX_MATCHES = 200
STEPS = {"up": -1, "c-p": -1, "down": 1, "c-n": 1, "c-r": 1}
CLOSING = ("escape", "c-c")


class Menu(Generic[T]):
    def __init__(self, options: Sequence[Option[T]] = ()) -> None:
        self.options = options
        self.index = 0

    @property
    def chosen(self) -> Option[T] | None:
        return self.options[self.index] if self.options else None

    def move(self, key: Key) -> bool:
        """Whether the key was one of the menu's."""
        if not (self.options and key.name in STEPS):
            return False
        self.index = (self.index + STEPS[key.name]) % len(self.options)
        return True

    def rows(self, columns: int, *, active: bool = True) -> list[str]:
        top = max(0, min(self.index - VISIBLE // 2, len(self.options) - VISIBLE))
        visible = self.options[top : top + VISIBLE]
        room = columns * 3 // 5 if any(option.detail for option in visible) else columns - 2
        labels = [fit(one_line(option.label), room) for option in visible]
        widest = max(map(width, labels), default=0)
        rows = []
        for number, (label, option) in enumerate(zip(labels, visible, strict=True), top):
            label = padded(label, widest + 2) if option.detail else label
            marked = cyan(f"› {bold(label)}") if active and number == self.index else f"  {label}"
            rows.append((marked if active else dim(marked)) + dim(one_line(option.detail)))
        return rows + ([dim(f"  {self.index + 1} of {len(self.options)}")] if len(self.options) > VISIBLE else [])


def fuzzy(query: str, candidates: Iterable[T], text: Callable[[T], str]) -> list[T]:
    """The candidates that hold the query's letters in order. Tight matches lead, most of all after the last slash."""
    if not (query := query.lower()):
        return list(candidates)
    # Each gap is possessive, so that a near miss costs one pass.
    match = re.compile("".join(f"[^{letter}]*+({letter})" for letter in map(re.escape, query[:80]))).match
    ranked = []
    for order, candidate in enumerate(candidates):
        if found := match(lowered := text(candidate).lower()):
            name = lowered.rstrip("/").rpartition("/")[2]
            spread = 0 if query in lowered else found.end() - found.start(1)
            ranked.append((name != query, not name.startswith(query), query not in name, spread, order, candidate))
    return [entry[-1] for entry in heapq.nsmallest(MAX_MATCHES, ranked)]


class Dialog:
    """A line of text or, given `options`, a list that narrows as one types. It answers None if it is closed."""

    def __init__(self, title: str, options: Options | None, answer: Callable[[Any], object], secret: bool = False):
        self._title, self._options, self._answer, self._secret = title, options, answer, secret
        self._typed, self._menu = Editor(), Menu(options or ())

    def press(self, key: Key) -> bool:
        """Take a key, and say whether the dialog is done."""
        chosen = self._menu.chosen
        if key.name in CLOSING or (key.name == "enter" and (chosen or self._options is None)):
            self._answer(None if key.name in CLOSING else chosen.value if chosen else self._typed.text.strip())
            return True
        if key.name != "enter" and not self._menu.move(key):
            self._typed.press(key)
            self._narrow()
        return False

    def update(self, options: Options) -> None:
        """Replace the options. The one that is chosen stays so, wherever it has moved."""
        chosen, self._options = self._menu.chosen, options
        self._narrow()
        same = (at for at, option in enumerate(self._menu.options) if chosen and option.value == chosen.value)
        self._menu.index = next(same, 0)

    def _narrow(self) -> None:
        self._menu = Menu(fuzzy(self._typed.text, self._options or (), lambda one: f"{one.label} {one.detail}"))

    def panel(self, columns: int) -> Panel:
        title = [bold(row) for row in wrapped(one_line(self._title), columns, cut_words=True)]
        dots = min(len(self._typed.text), columns - 3)
        typed = Panel(["•" * dots], (0, dots)) if self._secret else self._typed.panel(columns - 3, 1)
        if self._options is None:
            return stack(title, field(typed), hint("enter confirm · esc close", columns))
        menu = ["", *(self._menu.rows(columns) or [dim("  Nothing matches.")]), ""]
        return stack(title, field(typed, "Type to search"), menu, hint("↑↓ move · enter choose · esc close", columns))
