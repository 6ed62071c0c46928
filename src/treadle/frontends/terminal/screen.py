"""The terminal as a device: its modes, its keys, and the drawing of panels and text fields on it."""

import codecs
import os
import re
import signal
import sys
import termios
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from treadle.frontends.terminal.layout import BAND, Theme, cyan, dim, shaded, width

ESCAPE_WAIT = 0.025
"""Seconds after which a lone escape byte is the Esc key, and not the start of a sequence."""
PASTE_START, PASTE_END = "\x1b[200~", "\x1b[201~"
CONTROL_SEQUENCE = r"\x1b\[\[?[0-?]*[$@-~]"
WITH_ALT = r"\x1b\x1b(?:[\[O][A-DFH]|\[\d~)"
"""Alt with an arrow or an editing key, as some terminals report it: with an escape byte in front."""
TOKEN = (
    r"(?P<text>[^\x00-\x1f\x7f]+)|\x1b\]11;(?P<background>[^\a\x1b]*)(?:\a|\x1b\\)|\x1b\[(?P<focus>[IO])"
    rf"|{CONTROL_SEQUENCE}|{WITH_ALT}|\x1bO[@-~]|\x1b[^\x1b]?|[\x00-\x1f\x7f]"
)
UNFINISHED = r"\x1b\x1b?(?:\][^\a\x1b]{0,40}\x1b?|\[\[?[0-?]{0,20}|O)?\Z"
SURELY_UNFINISHED = r"\x1b(?:\[\d|\]11)"
"""An ending that no key has. The rest is waited for: over a slow link, half a paste's marker would let Enters in."""
AFTER_ESCAPE = {
    "up": ("[A", "OA"),
    "down": ("[B", "OB"),
    "right": ("[C", "OC"),
    "left": ("[D", "OD"),
    "c-right": ("[1;5C", "[5C", "Oc"),
    "c-left": ("[1;5D", "[5D", "Od"),
    "m-right": ("[1;3C", "[1;9C", "\x1b[C"),
    "m-left": ("[1;3D", "[1;9D", "\x1b[D"),
    "home": ("[H", "OH", "[1~", "[7~"),
    "end": ("[F", "OF", "[4~", "[8~"),
    "pageup": ("[5~",),
    "pagedown": ("[6~",),
    "delete": ("[3~",),
    "c-delete": ("[3;5~", "[3^"),
    "m-backspace": ("\x7f", "\b"),
    "s-tab": ("[Z", "\t"),
    "enter": ("OM",),
    "newline": ("\r", "[13;2u", "[27;2;13~"),  # Alt-Enter, and the two ways to report Shift-Enter
}
"""What xterm, rxvt, tmux and the Linux console send for the keys that Treadle uses."""
NAMES = {"\r": "enter", "\n": "newline", "\t": "tab", "\x7f": "backspace", "\b": "backspace", "\x1b": "escape"}
NAMES |= {f"\x1b{rest}": name for name, forms in AFTER_ESCAPE.items() for rest in forms}

MODES_ON = "\x1b[?2004h\x1b[?1004h\x1b[22;2t"  # bracketed paste, reports of focus, and saving the window's title
MODES_OFF = "\x1b[?2004l\x1b[?1004l\x1b[23;2t\x1b[0m\x1b[?7h\x1b[?25h\x1b[?2026l"
ASK_BACKGROUND = "\x1b]11;?\x1b\\"
BEGIN, END = "\x1b[?2026h\x1b[?25l", "\x1b[?2026l"  # the terminal shows a frame only when it is whole
ENTER_PAGE, LEAVE_PAGE = "\x1b[?1049h", "\x1b[?1049l"
SHOW_CURSOR, WRAP, NO_WRAP = "\x1b[?25h", "\x1b[?7h", "\x1b[?7l"
# Erasing downwards from the top left corner would make tmux copy the screen into its scrollback.
ERASE_DOWN = "\r\x1b[K\x1b[C\x1b[J\r"
INVITATION = "Describe a task · / commands · @ files · ! shell"


class Key(NamedTuple):
    """A key such as `enter`, `c-a` or `m-b`. A `text`, a `paste`, and reports of `focus` or `background` hold text."""

    name: str
    text: str = ""


class Keyboard:
    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._held = ""
        self._paste: list[str] | None = None

    @property
    def undecided(self) -> bool:
        """Whether the input ends in what may be half a sequence. If no more comes, call `flush`."""
        return bool(self._held) and self._paste is None and not re.match(SURELY_UNFINISHED, self._held)

    def feed(self, data: bytes) -> list[Key]:
        text = self._held + self._decode(data)
        end = unfinished.start() if (unfinished := re.search(UNFINISHED, text)) else len(text)
        self._held = text[end:]
        return self._parse(text[:end])

    def flush(self) -> list[Key]:
        if not self.undecided:
            return []
        held, self._held = self._held, ""
        return self._parse(held)

    def _parse(self, text: str) -> list[Key]:
        keys: list[Key | None] = []
        for token in re.finditer(TOKEN, text):
            if self._paste is None and token[0] == PASTE_START:
                self._paste = []
            elif self._paste is None:
                keys.append(_named(token))
            elif token[0] == PASTE_END:
                pasted, self._paste = re.sub(CONTROL_SEQUENCE, "", "".join(self._paste)), None
                keys.append(Key("paste", pasted.replace("\r\n", "\n").replace("\r", "\n")))
            else:
                self._paste.append(token[0])
        return [*filter(None, keys)]


def _named(token: re.Match[str]) -> Key | None:
    """The key, or None for a sequence that means nothing here and must not be typed."""
    sent = token[0]
    if kind := token.lastgroup:
        return Key(kind, token[kind])
    if sent in NAMES:
        return Key(NAMES[sent])
    if len(sent) == 1:
        return Key(f"c-{chr(ord(sent) + 64).lower()}")
    return Key(f"m-{sent[1]}") if len(sent) == 2 else None


class Tty:
    """Takes the terminal over, and gives it back as it was."""

    def __init__(self) -> None:
        self.input = sys.stdin.fileno()
        self._as_found = termios.tcgetattr(self.input)

    @property
    def size(self) -> os.terminal_size:
        columns = lines = 0
        with suppress(OSError):
            columns, lines = os.get_terminal_size(self.input)
        return os.terminal_size((max(columns or 80, 10), max(lines or 24, 3)))

    def write(self, text: str) -> None:
        """Write to the terminal. If the window is gone, the loop learns of that, and ends the app."""
        data = memoryview(text.encode(errors="replace"))
        with suppress(OSError):
            while data:
                data = data[os.write(sys.stdout.fileno(), data) :]

    def take(self) -> None:
        inputs, outputs, control, local, *speeds, characters = self._as_found
        inputs &= ~(termios.IXON | termios.ICRNL | termios.INLCR | termios.IGNCR)
        local &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
        characters = [*characters]
        characters[termios.VMIN], characters[termios.VTIME] = 1, 0
        # At once and without a flush, so that keys typed during the launch stay in the queue.
        with suppress(termios.error):
            termios.tcsetattr(self.input, termios.TCSANOW, [inputs, outputs, control, local, *speeds, characters])
        self.write(MODES_ON)

    def release(self) -> None:
        self.write(MODES_OFF)
        with suppress(termios.error):
            termios.tcsetattr(self.input, termios.TCSANOW, self._as_found)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Let another program use the terminal. A Ctrl-C there is not meant for us."""
        self.release()
        handler = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            self.take()

    def notify(self, text: str) -> None:
        """Ring, and raise a desktop notification where the terminal can. `text` must be Treadle's own."""
        self.write(f"\x1b]9;{text}\x1b\\\a")


class Panel(NamedTuple):
    """Rows that each fit the window, and the row and column of the caret, if there is one."""

    rows: Sequence[str] = ()
    caret: tuple[int, int] | None = None


def stack(*parts: Panel | Sequence[str]) -> Panel:
    rows: list[str] = []
    caret = None
    for part in parts:
        if isinstance(part, Panel) and part.caret:
            caret = (len(rows) + part.caret[0], part.caret[1])
        rows += part.rows if isinstance(part, Panel) else part
    return Panel(rows, caret)


class Screen:
    """Draws. Finished lines go above the live area and are never touched again; the live area changes row by row."""

    def __init__(self, tty: Tty) -> None:
        self.theme = Theme()
        self.columns, self.height = tty.size
        self._tty = tty
        self._finished: list[str] = []
        self._shown = Panel()
        self._cursor = (0, 0)
        self._stale = True
        self._page: Panel | None = None
        self._title = ""

    def entitle(self, title: str) -> None:
        """Set the window's title, which must be safe to show."""
        if title != self._title or self._stale:
            self._title = title
            self._tty.write(f"\x1b]2;{title}\x1b\\")

    def paint_page(self, page: Panel) -> None:
        """Fill the window, on the terminal's other screen. The scrollback stays as it is until the next `paint`."""
        if self._page is None:
            self.clear_live()
        if page != self._page or self._stale:
            rows = "".join(f"\x1b[{number};1H\x1b[K{row}" for number, row in enumerate(page.rows[: self.height], 1))
            caret = f"\x1b[{page.caret[0] + 1};{page.caret[1] + 1}H{SHOW_CURSOR}" if page.caret else ""
            enter, self._page, self._stale = ENTER_PAGE if self._page is None else "", page, False
            self._tty.write(self.theme.apply(BEGIN + enter + NO_WRAP + rows + WRAP + caret + END))

    def write(self, lines: Iterable[str]) -> None:
        """Add lines to the scrollback, with the next frame. The terminal wraps them, so they copy whole."""
        self._finished += lines

    def paint(self, live: Panel) -> None:
        live = self._within_bounds(live)
        if live == self._shown and not (self._finished or self._stale or self._page):
            return
        leave, self._page = LEAVE_PAGE if self._page else "", None
        out = [BEGIN, leave, _up(self._cursor[0]), "\r"]
        shown = self._shown.rows
        if self._finished or self._stale:
            out += [ERASE_DOWN, *(f"{line}\r\n" for line in self._finished)]
            shown = ()
        rows = live.rows or [""]
        # With wrapping off, a terminal that disagrees about a character's width cannot add a row.
        changed = ("" if shown[index : index + 1] == [row] else f"\x1b[K{row}" for index, row in enumerate(rows))
        out += [NO_WRAP, "\r\n".join(changed), WRAP]
        if len(rows) < len(shown):
            out += ["\r\n", ERASE_DOWN, _up(1)]
        row, column = self._cursor = live.caret or (len(rows) - 1, 0)
        out += [_up(len(rows) - 1 - row), f"\x1b[{column + 1}G", SHOW_CURSOR if live.caret else "", END]
        self._finished, self._shown, self._stale = [], live, False
        self._tty.write(self.theme.apply("".join(out)))

    def clear_live(self) -> None:
        """Leave only finished lines, with the cursor below them."""
        self.paint(Panel())

    def invalidate(self) -> None:
        self._stale = True

    def clear(self) -> None:
        """Scroll everything out of sight, and not out of the scrollback."""
        self.clear_live()
        self._tty.write("\n" * (self.height - 1) + "\x1b[H")
        self.invalidate()

    def _within_bounds(self, live: Panel) -> Panel:
        """The panel less the top rows that do not fit, which would scroll off and could not be repainted."""
        first = max(0, len(live.rows) - self.height + 1)
        first = min(first, live.caret[0]) if live.caret else first
        rows = live.rows[first : first + self.height - 1]
        return Panel(rows, live.caret and (live.caret[0] - first, live.caret[1]))

    def measure(self) -> None:
        """Follow a resize, which may have moved the top of the live area."""
        if (size := self._tty.size) == (self.columns, self.height):
            return
        self.columns, self.height = size
        self._stale = True
        if "XTERM_VERSION" not in os.environ and os.environ.get("TERM") != "linux":  # these cut rows; others rewrap
            row, column = self._cursor
            above = sum(max(1, -(-width(line) // self.columns)) for line in self._shown.rows[:row])
            self._cursor = (above + column // self.columns, 0)


def _up(rows: int) -> str:
    return f"\x1b[{rows}A" if rows else ""


def field(typed: Panel, placeholder: str = "") -> Panel:
    """An editor's rows, on the band that marks what the user writes."""
    rows = typed.rows if typed.rows != [""] else [dim(placeholder)]
    marked = [shaded(BAND, f"{' ' if number else cyan('›')} {row}") for number, row in enumerate(rows)]
    return Panel(marked, typed.caret and (typed.caret[0], typed.caret[1] + 2))


def message_box(typed: Panel, placeholder: str) -> Panel:
    margin = [shaded(BAND, "")]
    return stack([""], margin, field(typed, placeholder), margin)
