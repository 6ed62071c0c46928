"""A text field with readline's keys, and the rows that show it."""

from collections.abc import Callable

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from wcwidth import iter_graphemes, iter_graphemes_reverse, width

from treadle import plain_text
from treadle.frontends.terminal.device.keys import Key
from treadle.frontends.terminal.device.layout import fold
from treadle.frontends.terminal.device.screen import Panel

Motion = Callable[[Document], int]
"""How far the caret would go, in characters."""


def _character_back(document: Document) -> int:
    return -len(next(iter_graphemes_reverse(document.text_before_cursor[-32:]), ""))


def _character_on(document: Document) -> int:
    return len(next(iter_graphemes(document.text_after_cursor[:32]), ""))


def _word_back(document: Document) -> int:
    return document.find_previous_word_beginning() or 0


def _word_on(document: Document) -> int:
    return document.find_next_word_ending(include_current_position=True) or 0


MOVES: dict[tuple[str, ...], Motion] = {
    ("left", "c-b"): _character_back,
    ("right", "c-f"): _character_on,
    ("c-left", "m-left", "m-b"): _word_back,
    ("c-right", "m-right", "m-f"): _word_on,
    ("home", "c-a"): Document.get_start_of_line_position,
    ("end", "c-e"): Document.get_end_of_line_position,
    ("up", "c-p"): Document.get_cursor_up_position,
    ("down", "c-n"): Document.get_cursor_down_position,
}
DELETIONS: dict[tuple[str, ...], Motion] = {("backspace",): _character_back, ("delete", "c-d"): _character_on}
KILLS: dict[tuple[str, ...], Motion] = {
    ("c-w",): lambda document: document.find_start_of_previous_word(WORD=True) or 0,
    ("m-backspace",): _word_back,
    ("m-d", "c-delete"): _word_on,
    ("c-u",): lambda document: document.get_start_of_line_position() or -1,
    ("c-k",): lambda document: document.get_end_of_line_position() or 1,
}


class Editor:
    def __init__(self) -> None:
        self._buffer = Buffer()
        self._killed = ""

    @property
    def document(self) -> Document:
        return self._buffer.document

    @property
    def text(self) -> str:
        return self._buffer.text

    @text.setter
    def text(self, text: str) -> None:
        self._buffer.save_to_undo_stack()
        self._buffer.document = Document(text)

    def insert(self, text: str, *, replacing: int = 0) -> None:
        """Insert at the caret, in place of the last `replacing` characters."""
        if replacing or not text.isalnum():  # so that undo takes back a word at a time
            self._buffer.save_to_undo_stack()
        self._buffer.delete_before_cursor(replacing)
        self._buffer.insert_text(text)

    def press(self, key: Key) -> None:
        if key.name in ("text", "paste"):
            self.insert(key.text)
        elif key.name == "c-y":
            self.insert(self._killed)
        elif key.name == "c-_":
            self._buffer.undo()
        elif motion := _bound(MOVES, key):
            self._buffer.cursor_position += motion(self.document)
        elif motion := _bound(DELETIONS, key):
            self._delete(motion(self.document))
        elif motion := _bound(KILLS, key):
            self._killed = self._delete(motion(self.document))

    def panel(self, columns: int, most_rows: int) -> Panel:
        """The rows around the caret."""
        document = self.document
        here = document.cursor_position_row
        first = max(0, here - most_rows)
        rows: list[str] = []
        for number, line in enumerate(document.lines[first : here + most_rows], first):
            folded = _wrapped(plain_text(line), columns)
            if number == here:
                row, column = _caret(folded, len(document.current_line_before_cursor.replace("\t", "    ")))
                row += len(rows)
            rows += folded
        top = max(0, row - most_rows + 1)
        return Panel(rows[top : top + most_rows], (row - top, column))

    def _delete(self, distance: int) -> str:
        self._buffer.save_to_undo_stack()
        return self._buffer.delete(distance) if distance > 0 else self._buffer.delete_before_cursor(-distance)


def _bound(table: dict[tuple[str, ...], Motion], key: Key) -> Motion | None:
    return next((motion for names, motion in table.items() if key.name in names), None)


def _wrapped(line: str, columns: int) -> list[str]:
    """Rows that break after a space where they can, and that add up to `line`, so that the caret can be placed."""
    rows, rest = [], line.replace("\t", "    ")
    while len(row := fold(rest[: 2 * columns], columns)[0]) < len(rest):
        rows.append(row[: row.rfind(" ") + 1] or row)
        rest = rest[len(rows[-1]) :]
    return [*rows, rest]


def _caret(rows: list[str], offset: int) -> tuple[int, int]:
    number = 0
    while number < len(rows) - 1 and offset >= len(rows[number]):
        offset -= len(rows[number])
        number += 1
    return number, width(rows[number][:offset])
