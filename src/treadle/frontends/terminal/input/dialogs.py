"""Menus to choose from, the fuzzy search that fills them, and the dialogs made of them."""

import heapq
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from treadle.frontends.command_context import Option
from treadle.frontends.terminal.input.editor import Editor
from treadle.frontends.terminal.layout import bold, cyan, dim, fit, hint, one_line, padded, width, wrapped
from treadle.frontends.terminal.screen import Key, Panel, field, stack

T = TypeVar("T")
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


class Picker(Generic[T]):
    """A list that narrows as one types. It answers None if it is closed."""

    def __init__(self, title: str, options: Sequence[Option[T]], answer: Callable[[T | None], object]) -> None:
        self._title, self._options, self._answer = title, options, answer
        self._query = Editor()
        self._menu = Menu(options)

    def press(self, key: Key) -> bool:
        chosen = self._menu.chosen
        if key.name in CLOSING or (key.name == "enter" and chosen):
            self._answer(chosen.value if chosen and key.name == "enter" else None)
            return True
        if key.name != "enter" and not self._menu.move(key):
            self._query.press(key)
            self._menu = Menu(fuzzy(self._query.text, self._options, lambda option: f"{option.label} {option.detail}"))
        return False

    def panel(self, columns: int) -> Panel:
        return stack(
            _title(self._title, columns),
            field(self._query.panel(columns - 3, 1), "Type to search"),
            [""],
            self._menu.rows(columns) or [dim("  Nothing matches.")],
            ["", *hint("↑↓ move · enter choose · esc close", columns)],
        )


class TextDialog:
    """One line of text. It answers None if it is closed."""

    def __init__(self, title: str, answer: Callable[[str | None], object], *, secret: bool = False) -> None:
        self._title, self._answer, self._secret = title, answer, secret
        self._editor = Editor()

    def press(self, key: Key) -> bool:
        if key.name in (*CLOSING, "enter"):
            self._answer(self._editor.text.strip() if key.name == "enter" else None)
            return True
        self._editor.press(key)
        return False

    def panel(self, columns: int) -> Panel:
        dots = min(len(self._editor.text), columns - 3)
        typed = Panel(["•" * dots], (0, dots)) if self._secret else self._editor.panel(columns - 3, 1)
        return stack(_title(self._title, columns), field(typed), hint("enter confirm · esc close", columns))


def _title(title: str, columns: int) -> list[str]:
    return [bold(row) for row in wrapped(one_line(title), columns, cut_words=True)]


Dialog = Picker[Any] | TextDialog
"""A panel that the user opened. It takes every key, until `press` says that it is done."""
