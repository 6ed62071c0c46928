"""A file's bytes as plain text, and the way back that keeps every byte outside a change."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from treadle.kernel.errors import ToolError
from treadle.tools.files.diff import gaps, split_lines

MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}
UNDECODED = "[\ud800-\udfff]"
"""What a byte that is not valid in the file's encoding is held as. The model sees U+FFFD in its place."""
NOT_WESTERN = "[^\0-\x7f\udc80-\udcff]|[\udc80-\udcff]{4}"
"""Valid UTF-8 beyond ASCII, or whole words of undecodable bytes, as in Cyrillic or Chinese."""


class Replacement(NamedTuple):
    """Offsets are into `Document.text`."""

    start: int
    end: int
    text: str


class Document:
    """`text` has no byte order mark, and its lines end in LF whatever the file's do."""

    def __init__(self, data: bytes) -> None:
        self._mark = next(mark for mark in MARKS if data.startswith(mark))
        self._codec = MARKS[self._mark], "surrogateescape" if MARKS[self._mark] == "utf-8" else "surrogatepass"
        try:
            self.raw = data[len(self._mark) :].decode(*self._codec)
        except UnicodeDecodeError:
            self.raw = "\0"
        self.western = not (self._mark or self.raw.isascii() or re.search(NOT_WESTERN, self.raw))
        """It is not UTF-8, and is taken for Windows-1252. If that is wrong, its bytes are kept all the same."""
        if self.western:
            self._codec = "cp1252", "surrogateescape"
            self.raw = data.decode(*self._codec)
        self.binary = "\0" in self.raw[:8000]
        self._bare_returns = "\r" in self.raw and "\n" not in self.raw
        self.text = self.raw.replace("\r", "\n") if self._bare_returns else with_newlines(self.raw)

    def replaced(self, replacements: Sequence[Replacement]) -> bytes:
        """The file's bytes after `replacements`, which are in order and do not overlap."""
        if any(not new.isascii() and re.search("[^\0-\x7f\ud800-\udfff]", new) for _, _, new in replacements):
            self._require_known_encoding()
        pieces: list[str] = []
        done = 0
        for start, end, new in replacements:
            start, end = (offset + bisect_left(self._returns, offset) for offset in (start, end))
            pieces += self.raw[done:start], self._with_endings(new, start, end)
            done = end
        return self._encoded("".join(pieces) + self.raw[done:])

    def rewritten(self, content: str) -> bytes:
        """The bytes for whole new contents, in the file's encoding and, unless they bring their own, its endings."""
        if self.binary:
            return content.encode()
        if self._mark:
            content = content.removeprefix("\ufeff")
        if "\ufffd" in content:
            self._require_known_encoding()
        return self._encoded(content if "\r\n" in content else self._with_endings(content, 0, len(self.raw)))

    def _encoded(self, raw: str) -> bytes:
        try:
            return self._mark + raw.encode(*self._codec)
        except UnicodeEncodeError as error:
            raise ToolError(
                f"The file is not UTF-8, and Windows-1252 has no `{raw[error.start]}`. "
                "Write it as an escape, or convert the file with iconv first."
            ) from None

    def _require_known_encoding(self) -> None:
        if not self.western and re.search(UNDECODED, self.raw):
            raise ToolError(
                "The file is not valid UTF-8, so writing characters beyond ASCII would corrupt it. "
                "Use edit with ASCII new text, or convert the file with iconv first."
            )

    @cached_property
    def _returns(self) -> list[int]:
        """The offsets in `text` of the newlines that are CRLF in the file."""
        return [found.start() - count for count, found in enumerate(re.finditer("\r\n", self.raw))]

    @cached_property
    def _only_ending(self) -> str | None:
        if not self._returns:
            return "\r" if self._bare_returns else "\n"
        return "\r\n" if len(self._returns) == self.text.count("\n") else None

    def _with_endings(self, new: str, start: int, end: int) -> str:
        """In a file of mixed endings, a line that stays keeps its own, and a new one takes that of its place."""
        if self._only_ending or "\n" not in new:
            return new.replace("\n", self._only_ending or "\n")
        old, lines = split_lines(self.raw[start:end]), split_lines(new)
        following = self.raw.find("\n", end) + 1 or self.raw.rfind("\n") + 1
        nearby = self.raw[max(0, following - 2) : following]
        ended = [line if line.endswith("\n") else nearby for line in old] or [nearby]
        result: list[str] = []
        done = 0
        for a, b, c, d in gaps([with_newlines(line) for line in old], lines):
            result += old[done:a]
            for place, line in enumerate(lines[c:d], a):
                model = ended[max(0, min(place, b - 1))]
                result.append(line.replace("\n", "\r\n") if model.endswith("\r\n") else line)
            done = b
        return "".join(result + old[done:])


def with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n")


def readable(text: str) -> str:
    """`text` as it can be shown or sent."""
    return text if text.isascii() else re.sub(UNDECODED, "\ufffd", text)


def clipped(line: str, width: int) -> str:
    """It is never cut inside a word, since half a secret would not be known for one."""
    return line if len(line) <= width else re.sub(r"(?<![^\s'\"])[^\s'\"]*\Z", "", line[:width]) + "…"
