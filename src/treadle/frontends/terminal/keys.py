"""Turns the terminal's bytes into named keys."""

import codecs
import re

from msgspec import Struct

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


class Key(Struct, frozen=True):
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
        return [key for token in re.finditer(TOKEN, text) if (key := self._take(token))]

    def _take(self, token: re.Match[str]) -> Key | None:
        if self._paste is None:
            if token[0] != PASTE_START:
                return _named(token)
            self._paste = []
        elif token[0] == PASTE_END:
            pasted, self._paste = re.sub(CONTROL_SEQUENCE, "", "".join(self._paste)), None
            return Key("paste", pasted.replace("\r\n", "\n").replace("\r", "\n"))
        else:
            self._paste.append(token[0])
        return None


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
