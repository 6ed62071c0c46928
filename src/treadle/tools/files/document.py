"""A file's bytes as plain text, and the way back that keeps every byte outside a change."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from treadle.base.diff import gaps, split_lines
from treadle.kernel.errors import ToolError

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
ACCENT = "(?<![\udc80-\udcff])[A-Za-z][\udcc0-\udcff]"
"""An undecodable byte where Windows-1252 would have an accented letter in a Latin word."""
NOT_WESTERN = "[^\0-\x7f\udc80-\udcff]|[\udc80-\udcff]{4}"
"""Valid UTF-8 beyond ASCII, or whole words of undecodable bytes, as in Cyrillic or Chinese."""
FOREIGN_WORD = "[^\0-\x7f][^\0-?]*"
"""Text beyond ASCII, with the letters after it: in Shift JIS, GBK and Big5, those can be half of a character."""
UNKNOWN_ENCODING = (
    "The file is not valid UTF-8, and its encoding is unknown, so this would corrupt it. Nothing was changed. Use "
    "edit to change only ASCII text that stands apart from the rest, or convert the file with iconv first."
)


class Replacement(NamedTuple):
    """New text for a span. The offsets are into `Document.text`."""

    start: int
    end: int
    text: str


class Document:
    """A file's contents. `text` has no byte order mark, and its lines end in LF whatever the file's do."""

    def __init__(self, data: bytes) -> None:
        self._mark = next(mark for mark in MARKS if data.startswith(mark))
        self._codec = MARKS[self._mark], "surrogateescape" if MARKS[self._mark] == "utf-8" else "surrogatepass"
        try:
            self.raw = data[len(self._mark) :].decode(*self._codec)
        except UnicodeDecodeError:
            self.raw = "\0"
        known = self._mark or self.raw.isascii()
        self._western = not (known or re.search(NOT_WESTERN, self.raw)) and bool(re.search(ACCENT, self.raw))
        """Whether it is not UTF-8, and is taken for Windows-1252. If that is wrong, its bytes are still kept."""
        if self._western:
            self._codec = "cp1252", "surrogateescape"
            self.raw = data.decode(*self._codec)
        self.binary = "\0" in self.raw[:8000]
        self._bare_returns = "\r" in self.raw and "\n" not in self.raw
        self.text = self.raw.replace("\r", "\n") if self._bare_returns else with_newlines(self.raw)

    def replaced(self, replacements: Sequence[Replacement]) -> bytes:
        """The file's bytes after `replacements`, which are in order and do not overlap."""
        if self._unknown_encoding:
            self._require_whole_words(replacements)
        pieces: list[str] = []
        done, returns = 0, self._returns
        for start, end, new in replacements:
            start, end = start + bisect_left(returns, start), end + bisect_left(returns, end)
            pieces += self.raw[done:start], self._with_endings(new, start, end)
            done = end
        return self._encoded("".join(pieces) + self.raw[done:])

    def rewritten(self, content: str) -> bytes:
        """The bytes for whole new contents, in the file's encoding and, unless they bring their own, its endings."""
        if self.binary:
            return content.encode()
        if self._mark:
            content = content.removeprefix("\ufeff")
        if not content.isascii() and self._unknown_encoding:
            raise ToolError(UNKNOWN_ENCODING)
        return self._encoded(content if "\r\n" in content else self._with_endings(content, 0, len(self.raw)))

    def reads_as(self, text: str) -> bool:
        """Whether an editor may show the file as `text`. It may decode a file that is not UTF-8 in any way."""
        if text == self.text:
            return True
        guessed = self._western or self._unknown_encoding
        return guessed and re.split(FOREIGN_WORD, text) == re.split(FOREIGN_WORD, self.text)

    def _encoded(self, raw: str) -> bytes:
        try:
            return self._mark + raw.encode(*self._codec)
        except UnicodeEncodeError as error:
            advice = "Write it as an escape, or convert the file with iconv first."
            raise ToolError(f"The file is not UTF-8, and Windows-1252 has no `{raw[error.start]}`. {advice}") from None

    def _require_whole_words(self, replacements: Sequence[Replacement]) -> None:
        """Raise unless each foreign word is kept or removed whole, since where its characters begin is unknown."""
        words = [found.span() for found in re.finditer(FOREIGN_WORD, self.text)]
        for start, end, new in replacements:
            cuts = any(edge < words[after - 1][1] for edge in (start, end) if (after := bisect_left(words, (edge,))))
            if cuts or not set(re.findall(FOREIGN_WORD, new)) <= set(re.findall(FOREIGN_WORD, self.text[start:end])):
                raise ToolError(UNKNOWN_ENCODING)

    @cached_property
    def _unknown_encoding(self) -> bool:
        return not (self._western or self.raw.isascii()) and bool(re.search(UNDECODED, self.raw))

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
        """`new` with the file's endings. If they are mixed, a kept line has its own, and a new one its place's."""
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
    """The line, cut to `width`, but never inside a word, since half a secret would not be known for one."""
    return line if len(line) <= width else re.sub(r"(?<![^\s'\"])[^\s'\"]*\Z", "", line[:width]) + "…"
