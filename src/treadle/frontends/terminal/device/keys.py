"""Turns the terminal's bytes into named keys."""

import codecs
import re

from msgspec import Struct
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.input.vt100_parser import Vt100Parser
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys

ESCAPE_WAIT = 0.025
"""Seconds after which a lone escape byte is the Esc key, and not the start of a sequence."""
NAMES = {"c-m": "enter", "c-i": "tab", "c-h": "backspace", "c-j": "newline", "m-enter": "newline"}
SHIFT_ENTER = ("\x1b[13;2u", "\x1b[27;2;13~")
SEQUENCE = r"\x1b\]11;(?P<background>[^\a\x1b]*)(?:\a|\x1b\\)|\x1b\[(?P<focus>[IO])|\x1b\[[\d;?]*[@-~]"
UNFINISHED = r"\x1b(?:\][^\a\x1b]{0,40}\x1b?|\[[\d;?]{0,20})?\Z"


class Key(Struct, frozen=True):
    """A key such as `enter`, `c-a` or `m-b`. A `text`, a `paste`, and reports of `focus` or `background` hold text."""

    name: str
    text: str = ""


class Keyboard:
    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._presses: list[KeyPress] = []
        self._parser = Vt100Parser(self._presses.append)
        self._reports: list[Key] = []
        self._held = ""

    @property
    def undecided(self) -> bool:
        """Whether the input ends in what may be half a sequence. If no more comes, call `flush`."""
        return bool(self._held)

    def feed(self, data: bytes) -> list[Key]:
        text = self._held + self._decode(data)
        end = unfinished.start() if (unfinished := re.search(UNFINISHED, text)) else len(text)
        self._held = text[end:]
        return self._parse(text[:end])

    def flush(self) -> list[Key]:
        held, self._held = self._held, ""
        return self._parse(held)

    def _parse(self, text: str) -> list[Key]:
        self._parser.feed_and_flush(re.sub(SEQUENCE, self._sift, text))
        keys, self._reports = self._reports, []
        for key in map(_named, self._presses):
            last = keys[-1].name if keys else ""
            if last == "escape" != key.name and key.name != "paste":
                name = f"m-{key.text or key.name}"
                keys[-1] = Key(NAMES.get(name, name))
            elif last == key.name == "text":  # one edit for a burst, such as a paste that is not bracketed
                keys[-1] = Key("text", keys[-1].text + key.text)
            else:
                keys.append(key)
        self._presses.clear()
        return keys

    def _sift(self, found: re.Match[str]) -> str:
        """Take out what the parser does not know, and would otherwise type."""
        if report := found.lastgroup:
            self._reports.append(Key(report, found[report]))
        elif found[0] in SHIFT_ENTER:
            return "\n"
        elif found[0] in ANSI_SEQUENCES or found[0] == "\x1b[201~":
            return found[0]
        return ""


def _named(press: KeyPress) -> Key:
    if press.key == Keys.BracketedPaste:
        return Key("paste", press.data.replace("\r\n", "\n").replace("\r", "\n"))
    if isinstance(press.key, Keys):
        return Key(NAMES.get(press.key.value, press.key.value))
    return Key("text", press.key)
