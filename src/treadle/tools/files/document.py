"""A file's bytes as plain text, and the way back that keeps every byte outside a change."""

import codecs
import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from io import BytesIO
from itertools import chain
from typing import NamedTuple, overload

from treadle.base.diff import first_lines, gaps, split_lines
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
FOREIGN_WORD = "[^\0-\x7f][^\0-?]*"
"""Text beyond ASCII, with the letters after it: in Shift JIS, GBK and Big5, those can be half of a character."""
BLOCK_CHARS = 1 << 20
UNKNOWN_ENCODING = (
    "The file is not valid UTF-8, and its encoding is unknown, so this would corrupt it. Nothing was changed. Give "
    "`encoding` to read or edit, or change only ASCII text that stands apart from the rest."
)


class Replacement(NamedTuple):
    """New text for a span. The offsets are into `Document.text`."""

    start: int
    end: int
    text: str


Finder = Callable[[str], Sequence[Replacement]]


class Lines(Sequence[str]):
    """A text's lines, without their newlines. Only their offsets are kept: a list would be many times the text."""

    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def offsets(self) -> Sequence[int]:
        """Where each line starts, and where one more would."""
        offsets = array("I", [0])
        offsets.extend(map(re.Match.end, re.finditer("\n", self._text)))
        if offsets[-1] < len(self._text):
            offsets.append(len(self._text) + 1)
        return offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, at: int) -> str: ...
    @overload
    def __getitem__(self, at: slice) -> list[str]: ...
    def __getitem__(self, at: int | slice) -> str | list[str]:
        if isinstance(at, slice):
            return [self[number] for number in range(len(self))[at]]
        return self._text[self.offsets[at] : self.offsets[at + 1] - 1]


class Document:
    """A file's contents. `text` has no byte order mark, and its lines end in LF whatever the file's do.

    It is in the encoding that its mark says, or else the one that is given, or else UTF-8. None is ever guessed.
    """

    def __init__(self, data: bytes, encoding: str | None = None) -> None:
        self._mark = next(mark for mark in MARKS if data.startswith(mark))
        self._encoding = MARKS[self._mark] if self._mark or not encoding else encoding
        if encoding and not self._mark:
            _require_fit(data, encoding)
        self._errors = "surrogateescape" if MARKS[self._mark] == "utf-8" else "surrogatepass"
        self._data, utf8 = data, self._encoding == "utf-8"
        # One emoji makes a text take four bytes a character, so where it is safe the bytes are changed instead.
        text = self._decoded(data.replace(b"\r\n", b"\n")) if utf8 else with_newlines(self._decoded(data))
        self.binary = "\0" in text[:8000]
        self._bare_returns = "\r" in text and "\n" not in text
        self.text = text.replace("\r", "\n") if self._bare_returns else text

    @cached_property
    def raw(self) -> str:
        """The text with the file's own endings."""
        return self._decoded(self._data) if b"\r" in self._data else self.text

    def replaced(self, replacements: Sequence[Replacement]) -> bytes:
        """The file's bytes after `replacements`, which are in order and do not overlap."""
        if self.undecoded:
            self._require_whole_words(replacements)
        return self._encoded(self._pieces(replacements))

    def rewritten(self, content: str) -> bytes:
        """The bytes for whole new contents, in the file's encoding and, unless they bring their own, its endings."""
        if self.binary:
            return content.encode() if self._mark else self._encoded([content])
        if self._mark:
            content = content.removeprefix("\ufeff")
        if not content.isascii() and self.undecoded:
            raise ToolError(UNKNOWN_ENCODING)
        return self._encoded([content if "\r\n" in content else self._with_endings(content, 0, len(self.raw))])

    def reads_as(self, text: str) -> bool:
        """Whether an editor may show the file as `text`. It may decode a file that is not UTF-8 in any way."""
        alike = self.undecoded and re.split(FOREIGN_WORD, text) == re.split(FOREIGN_WORD, self.text)
        return alike or text == self.text

    def _pieces(self, replacements: Sequence[Replacement]) -> Iterator[str]:
        done, returns = 0, self._returns
        for start, end, new in replacements:
            start, end = start + bisect_left(returns, start), end + bisect_left(returns, end)
            yield from blocks(self.raw, done, start)
            yield self._with_endings(new, start, end)
            done = end
        yield from blocks(self.raw, done, len(self.raw))

    def _decoded(self, data: bytes) -> str:
        try:
            return str(memoryview(data)[len(self._mark) :], self._encoding, self._errors)
        except UnicodeDecodeError:
            return "\0"

    def _encoded(self, pieces: Iterable[str]) -> bytes:
        (data := BytesIO()).write(self._mark)
        try:
            data.writelines(codecs.iterencode(pieces, self._encoding, self._errors))
        except UnicodeEncodeError as error:
            problem = f"The file's encoding, {self._encoding}, has no `{error.object[error.start]}`."
            raise ToolError(f"{problem} Write it as an escape, or convert the file with iconv first.") from None
        return data.getvalue()

    def _require_whole_words(self, replacements: Sequence[Replacement]) -> None:
        """Raise unless each foreign word is kept or removed whole, since where its characters begin is unknown."""
        edges = array("I", chain.from_iterable(map(re.Match.span, re.finditer(FOREIGN_WORD, self.text))))
        for start, end, new in replacements:
            cuts = any((after := bisect_left(edges, cut)) % 2 and cut < edges[after] for cut in (start, end))
            if cuts or not set(re.findall(FOREIGN_WORD, new)) <= set(re.findall(FOREIGN_WORD, self.text[start:end])):
                raise ToolError(UNKNOWN_ENCODING)

    @cached_property
    def undecoded(self) -> bool:
        """Whether some of its bytes are not valid in its encoding."""
        return not self.text.isascii() and bool(re.search(UNDECODED, self.text))

    @cached_property
    def _returns(self) -> Sequence[int]:
        """The offsets in `text` of the newlines that are CRLF in the file."""
        return array("I", (found.start() - count for count, found in enumerate(re.finditer("\r\n", self.raw))))

    @cached_property
    def _only_ending(self) -> str | None:
        if not self._returns:
            return "\r" if self._bare_returns else "\n"
        return "\r\n" if len(self._returns) == self.text.count("\n") else None

    def _with_endings(self, new: str, start: int, end: int) -> str:
        """`new` with the file's endings. If they are mixed, a kept line has its own, and a new one its place's."""
        if self._only_ending or "\n" not in new:
            return new.replace("\n", self._only_ending or "\n")
        old, lines = first_lines(self.raw, start, end), split_lines(new)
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


def _require_fit(data: bytes, encoding: str) -> None:
    """Raise unless the encoding gives the very same bytes back, which is what keeps those outside a change."""
    try:
        fits = data.decode(encoding).encode(encoding) == data or not data
    except LookupError:
        raise ToolError(f"There is no text encoding `{encoding}`. Give one such as cp1250 or utf-16-le.") from None
    except ValueError:
        fits = False
    if not fits:
        raise ToolError(f"The file's bytes are not valid {encoding}, or would not be kept by it. Try another encoding.")


def invisibles(text: str, subject: str) -> str:
    """A sentence that spells out the characters of `text` which cannot be seen, if it has any."""
    import unicodedata  # noqa: PLC0415

    kinds = ("Cc", "Cf", "Mn", "Zl", "Zp", "Zs")
    found = [sign for sign in dict.fromkeys(text) if sign not in " \t\n" and unicodedata.category(sign) in kinds]
    named = []
    for sign in found[:5]:
        *lines, start = text.partition(sign)[0].split("\n")
        place = f"line {len(lines) + 1}, column {len(start) + 1}" if "\n" in text else f"column {len(start) + 1}"
        named.append(f"U+{ord(sign):04X} {unicodedata.name(sign, 'CONTROL')} at {place}")
    return f"\n{subject} has characters that cannot be seen: {', '.join(named)}." if found else ""


def blocks(text: str, start: int, end: int) -> Iterator[str]:
    """A span of a text in parts, for work that would otherwise copy it whole."""
    return (text[at : min(at + BLOCK_CHARS, end)] for at in range(start, end, BLOCK_CHARS))


def with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n")


def readable(text: str) -> str:
    """`text` as it can be shown or sent."""
    return text if text.isascii() else re.sub(UNDECODED, "\ufffd", text)


def clipped(line: str, width: int) -> str:
    """The line, cut to `width`, but never inside a word, since half a secret would not be known for one."""
    return line if len(line) <= width else re.sub(r"(?<![^\s'\"])[^\s'\"]*\Z", "", line[:width]) + "…"
