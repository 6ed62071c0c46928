"""Dialogs that the user opened. Each takes every key until it is done."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from treadle.frontends.terminal.device.keys import Key
from treadle.frontends.terminal.device.layout import hint, wrapped
from treadle.frontends.terminal.device.screen import Panel, stack
from treadle.frontends.terminal.device.style import bold, dim, one_line
from treadle.frontends.terminal.input.editor import Editor
from treadle.frontends.terminal.input.field import field
from treadle.frontends.terminal.input.menu import Menu, Option, fuzzy

T = TypeVar("T")
CLOSING = ("escape", "c-c")


class Dialog(Protocol):
    def press(self, key: Key) -> bool:
        """Take a key, and say whether the dialog is done."""

    def panel(self, columns: int) -> Panel: ...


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


class Question:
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
