"""Finds the lines that a model means, though it copied them loosely, and fits its new lines to their place."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from heapq import nlargest
from io import BytesIO
from itertools import compress, count, islice, pairwise, repeat

from treadle.base.diff import gaps
from treadle.kernel.errors import ToolError
from treadle.tools.files.document import (
    UNDECODED,
    Lines,
    Replacement,
    blocks,
    clipped,
    invisibles,
    readable,
    with_newlines,
)

PLAIN = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u2032", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u2033", '"'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
    **dict.fromkeys("\u00a0\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000", " "),
}
SPACES = " \t\v\f\r\x1c\x1d\x1e\x1f\x85\u1680\u2000\u2001\u2028\u2029"
"""What `str.split` takes for a space in plain text, other than a newline."""
MAX_NAMED_LINES = 8
MAX_SHOWN_LINES = 30
MAX_SHOWN_CHARS = 300
MAX_REPLACEMENTS = 1_000_000
MAX_WIDENED_CHARS = 4_000_000
"""The longest line that is compared word by word, which takes dozens of times its size."""
MAX_COMPARED_LINES = 1000
"""How many of the lines that have one word of a missing line are looked at."""

Tolerance = Callable[[str], str]


def plain(text: str) -> str:
    """`text` with ASCII quotes, dashes and spaces. Every character keeps its offset."""
    if text.isascii():
        return text
    for typographic, usual in PLAIN.items():
        text = text.replace(typographic, usual)
    return readable(text)


def squeezed(text: str) -> bytes:
    """`plain` text with no spaces. Lines that match by any tolerance are the same when squeezed."""
    text = plain(text)
    for space in SPACES:
        text = text.replace(space, "")
    return text.encode()


def _but_for_spacing(line: str) -> str:
    return " ".join(plain(line).split())


TOLERANCES: tuple[Tolerance, ...] = (str, lambda line: plain(line).rstrip(), _but_for_spacing)
"""The tolerances, from the strictest. Two lines match if a tolerance makes the same of both."""


class LineIndex:
    """A text's lines. Only the few that may match are handled one by one, so a large text is cheap to search."""

    def __init__(self, text: str) -> None:
        self.text, self.lines = text, Lines(text)
        self._places: dict[bytes, list[int]] = {}
        """For each squeezed line that has been sought, the lines that squeeze to the same."""
        self._headings: dict[str, list[int]] = {}

    def line_at(self, offset: int) -> int:
        return self.text.count("\n", 0, offset)

    def may_hold(self, part: str) -> bool:
        """False if `part` is nowhere in the text, however loosely it is matched."""
        return squeezed(part).strip(b"\n") in self._squeezed

    def look_up(self, lines: Iterable[str]) -> list[list[int]]:
        """Where each of `lines` may be. Those not sought before take one pass over the text, however many they are."""
        keys = [squeezed(line) + b"\n" for line in lines]
        if new := {key for key in keys if key not in self._places}:
            self._places.update((key, []) for key in new)
            for at, key in compress(enumerate(self._keys()), map(new.__contains__, self._keys())):
                self._places[key].append(at)
        return [self._places[key] for key in keys]

    def find(self, wanted: Sequence[str], tolerance: Tolerance, start: int = 0) -> Iterator[int]:
        """Each line, from `start` on, at which `wanted` begins."""
        sought = list(map(tolerance, wanted))
        rarest, candidates = min(enumerate(self.look_up(wanted)), key=lambda places: len(places[1]))
        for at in range(bisect_left(candidates, start + rarest), len(candidates)):
            first = candidates[at] - rarest
            fits = first + len(sought) <= len(self.lines)
            if fits and all(tolerance(self.lines[number]) == line for number, line in enumerate(sought, first)):
                yield first

    def find_heading(self, heading: str, start: int) -> int | None:
        """The first line from `start` on that is `heading` or, if the text has none, begins with those words."""
        if heading not in self._headings:
            self._headings[heading] = list(self.find([heading], _but_for_spacing)) or self._beginning_with(heading)
        places = self._headings[heading]
        return places[at] if (at := bisect_left(places, start)) < len(places) else None

    def nearest(self, wanted: Sequence[str]) -> str:
        """A sentence that shows the lines most like `wanted`. Each line votes for a start, a rare one more strongly."""
        sought = {line: at for at, line in enumerate(map(_but_for_spacing, wanted)) if line}
        places = dict(zip(sought, self.look_up(sought), strict=True))
        votes: defaultdict[int, float] = defaultdict(float)
        for line, at in sought.items():
            for place in places[line]:
                votes[place - at] += len(line) / len(places[line])
        if sought and not places[longest := max(sought, key=len)]:
            for line in self._most_alike(longest[:MAX_SHOWN_CHARS]):
                votes[next(self.find([line], str)) - sought[longest]] += len(longest) / 2
        if not votes:
            return "Nothing in the file is like it. Read the file, and copy the text from it."
        first = max(0, max(votes, key=votes.__getitem__))
        near = "\n".join(line[:MAX_SHOWN_CHARS] for line in self.lines[first : first + len(wanted)])
        unseen = invisibles(near, "It") or invisibles("\n".join(wanted), "What you sent")
        return f"The nearest text is {self.excerpt(first, len(wanted))}{unseen}"

    def excerpt(self, first: int, length: int) -> str:
        lines = self.lines[first : first + min(length, MAX_SHOWN_LINES)]
        tabs = " (indented with tabs)" if any(line.startswith("\t") for line in lines) else ""
        return f"at line {first + 1}{tabs}:\n" + readable("\n".join(clipped(line, MAX_SHOWN_CHARS) for line in lines))

    def misindented(self, first: int, length: int) -> ToolError:
        """The error for new lines whose indentation cannot be told from that of the old."""
        advice = "Send the old and the new text again, indented exactly as the file is"
        return ToolError(f"The indentation differs from the file's. {advice} {self.excerpt(first, length)}")

    def spaces_among_tabs(self, start: int, end: int, old: Sequence[str], new: Sequence[str]) -> bool:
        """Whether a model that has not seen the tabs at these lines adds the text's first ones indented with spaces."""
        if not any(line.startswith("  ") for line in new) or any(line.startswith("\t") for line in (*old, *new)):
            return False
        only_tabs = "\n\t" in self.text and "\n  " not in self.text
        return only_tabs and any(line.startswith("\t") for line in self.lines[start : end + 1])

    @cached_property
    def _squeezed(self) -> bytes:
        ending = b"\n" if self.text and not self.text.endswith("\n") else b""
        return b"".join([*map(squeezed, blocks(self.text, 0, len(self.text))), ending])

    def _keys(self) -> Iterator[bytes]:
        return BytesIO(self._squeezed)

    def _beginning_with(self, heading: str) -> list[int]:
        words = _but_for_spacing(heading)
        begins = re.compile(re.escape(words) + r"(?!(?<=\w)\w)").match
        candidates = compress(count(), map(bytes.startswith, self._keys(), repeat(squeezed(heading))))
        return [at for at in candidates if begins(_but_for_spacing(self.lines[at]))]

    def _most_alike(self, line: str) -> list[str]:
        """The line most like `line`, if any. Shared words pick a few first, since comparing all would take minutes."""
        from difflib import get_close_matches  # noqa: PLC0415

        words = [word for word, _ in Counter(re.findall(r"\w{2,}", line)).most_common(12)]
        sharing = (other for word in words for other in islice(self._lines_with(word), MAX_COMPARED_LINES))
        candidates = dict.fromkeys([*sharing, *self.lines[:MAX_COMPARED_LINES]])
        best = nlargest(50, candidates, key=lambda other: sum(map(other.__contains__, words)))
        few = {_but_for_spacing(other[: 2 * MAX_SHOWN_CHARS])[:MAX_SHOWN_CHARS]: other for other in reversed(best)}
        return [few[close] for close in get_close_matches(line, few, n=1, cutoff=0.4)]

    def _lines_with(self, word: str) -> Iterator[str]:
        text, end = self.text, 0
        while (at := text.find(word, end)) >= 0:
            end = text.find("\n", at) + 1 or len(text)
            yield text[text.rfind("\n", 0, at) + 1 : end].removesuffix("\n")


def line_list(lines: Iterable[int]) -> str:
    """A list of lines, which are counted from 0, as people count them."""
    numbers = [str(line + 1) for line in islice(lines, MAX_NAMED_LINES + 1)]
    return ", ".join(dict.fromkeys(numbers[:MAX_NAMED_LINES])) + (" and more" if len(numbers) > MAX_NAMED_LINES else "")


class Reindenter:
    """Fits new lines to their place, where what the model sent as `old` is `real` in the file, from line `first` on."""

    def __init__(self, index: LineIndex, first: int, old: Sequence[str], real: Sequence[str]) -> None:
        self._index, self._first, self._old, self._real = index, first, old, real
        self._pairs = {(indent(sent), indent(line)) for sent, line in zip(old, real, strict=True) if line.strip()}
        """Each indentation as it was sent, with what it is in the file."""
        self._shifted = any(sent != found for sent, found in self._pairs)

    def lines(self, new: Sequence[str]) -> list[str]:
        """`new`, in which a line that the model left alone is the file's own."""
        result: list[str] = []
        done = 0
        for a, b, c, d in gaps(self._old, new):
            result += *self._real[done:a], *self.changed(a, b, new[c:d])
            done = b
        return [*result, *self._real[done:]]

    def changed(self, start: int, end: int, new: Sequence[str]) -> list[str]:
        """What takes the place of `real[start:end]`. It is as sent, but for indentation and undecodable bytes."""
        lines = [self._indent(indent(line)) + line.lstrip(" \t") if line.strip() else line for line in new]
        text, lost = "\n".join(lines), re.findall(UNDECODED, "".join(self._real[start:end]))
        if not lost or text.count("\ufffd") != len(lost):
            return lines
        return re.sub("\ufffd", lambda _: lost.pop(0), text).split("\n")

    def _indent(self, sent: str) -> str:
        """The file's indentation for a line that was sent with `sent`."""
        if not self._shifted:
            return sent
        known = dict(self._pairs)
        paired = len(known) == len(set(known.values())) == len(self._pairs)  # the model's levels with the file's
        if not paired or (found := known[sent] if sent in known else _extrapolated(sent, known)) is None:
            raise self._index.misindented(self._first, len(self._old))
        return found


def _extrapolated(sent: str, known: dict[str, str]) -> str | None:
    """The indentation of a level that the old lines lack, if every known level is `sent width * scale + shift` wide."""
    from fractions import Fraction  # noqa: PLC0415

    model_uses, file_uses = set(sent + "".join(known)), set("".join(known.values())) or {" "}
    alike = model_uses == file_uses
    (low, low_real), (high, high_real) = min(known.items()), max(known.items())
    if len(model_uses) > 1 or len(file_uses) > 1 or not (alike or high):
        return None
    if low != high:
        scale = Fraction(len(high_real) - len(low_real), len(high) - len(low))
    else:
        scale = Fraction(1) if alike else Fraction(len(high_real), len(high))
    shift = len(high_real) - len(high) * scale
    width = len(sent) * scale + shift
    regular = all(len(real) == len(level) * scale + shift for level, real in known.items())
    # Both shifted and scaled is more likely a first line that was copied without its indentation.
    if not regular or (alike and shift and scale != 1) or scale <= 0 or width < 0 or width % 1:
        return None
    return file_uses.pop() * int(width)


def indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def replacements(text: str, old: str, new: str, *, every: bool = False) -> list[Replacement]:
    """What puts `new` in the place of `old`, by the strictest way of matching that finds it."""
    old, new = with_newlines(old).removeprefix("\ufeff"), with_newlines(new).removeprefix("\ufeff")
    if old == new:
        raise ToolError("old_text and new_text are the same, so nothing would change. Put the change in new_text.")
    if not old:
        if text:
            raise ToolError("old_text is empty. To add text, put a line beside it in both old_text and new_text.")
        return [Replacement(0, 0, new)]
    index = LineIndex(text)
    if old in text or index.may_hold(old):
        for match in (_within_lines, _whole_lines, _parts_of_lines):
            if found := match(index, old, new, every):
                return found
    raise _not_found(index, old)


def require_match(text: str, old: str) -> list[Replacement]:
    """Replaces nothing, and raises if `old` is nowhere in `text`, whatever the new text may be."""
    old = with_newlines(old).removeprefix("\ufeff")
    if old not in text and not (index := LineIndex(text)).may_hold(old):
        raise _not_found(index, old)
    return []


def _within_lines(index: LineIndex, old: str, new: str, every: bool) -> list[Replacement]:
    text = index.text
    exact = old in text
    found = _occurrences(text, old, every) if exact else _occurrences(plain(text), plain(old), every)
    starts = list(islice(found, MAX_REPLACEMENTS + 1 if every else MAX_NAMED_LINES + 1))
    if len(starts) > 1 and not every:
        raise _ambiguous(map(index.line_at, starts))
    if len(starts) > MAX_REPLACEMENTS:
        raise ToolError(f"old_text occurs more than {MAX_REPLACEMENTS:,} times. Use sed in the shell.")
    if not starts:
        return []
    old_lines, new_lines, first = old.split("\n"), new.split("\n"), index.line_at(starts[0])
    if index.spaces_among_tabs(first, first + len(old_lines), old_lines, new_lines[1:]):
        raise index.misindented(first, len(old_lines) + 1)

    def fitted(start: int) -> str:
        real = text[start : start + len(old)].split("\n")
        return "\n".join(Reindenter(index, first, old_lines, real).lines(new_lines))

    return [Replacement(start, start + len(old), new if exact else fitted(start)) for start in starts]


def _occurrences(text: str, part: str, apart: bool) -> Iterator[int]:
    """The offset of each match. Those that overlap count as two, unless they must lie `apart`."""
    at = text.find(part)
    while at >= 0:
        yield at
        at = text.find(part, at + (len(part) if apart else 1))


def _whole_lines(index: LineIndex, old: str, new: str, every: bool) -> list[Replacement]:
    old_lines, new_lines = _without_margins(old.split("\n"), new.split("\n") if new else [])
    if not old_lines:
        return []
    for tolerance in TOLERANCES[1:]:
        found = index.find(old_lines, tolerance)
        if not (firsts := list(found if every else islice(found, MAX_NAMED_LINES + 1))):
            continue
        if len(firsts) > 1 and (not every or any(b - a < len(old_lines) for a, b in pairwise(firsts))):
            raise _ambiguous(firsts)
        result = []
        for first in firsts:
            end, offsets = first + len(old_lines), index.lines.offsets
            lines = Reindenter(index, first, old_lines, index.lines[first:end]).lines(new_lines)
            stop = offsets[end] - 1 if lines else min(offsets[end], len(index.text))
            result.append(Replacement(offsets[first], stop, "\n".join(lines)))
        return result
    return []


def _parts_of_lines(index: LineIndex, old: str, new: str, every: bool) -> list[Replacement]:
    """The match for loosely spaced text that starts or ends inside a line, found by widening it to whole lines."""
    if every or old != old.strip():
        return []
    text = index.text
    lines = (r"[ \t]+".join(map(re.escape, line.split())) for line in plain(old).split("\n"))
    found = list(islice(re.finditer(r"[ \t]*+\n[ \t]*+".join(lines), plain(text)), MAX_NAMED_LINES + 1))
    if len(found) > 1:
        raise _ambiguous(index.line_at(each.start()) for each in found)
    if not found:
        return []
    start, end = found[0].span()
    left, right = text.rfind("\n", 0, start) + 1, index.lines.offsets[index.line_at(end) + 1] - 1
    if right - left > MAX_WIDENED_CHARS:
        raise ToolError("old_text differs in its spaces from a very long line. Copy it exactly, as grep shows it.")
    before, after = readable(text[left:start]), readable(text[end:right])
    return _whole_lines(index, before + old + after, before + new + after, every=False)


def _not_found(index: LineIndex, old_text: str) -> ToolError:
    old, _ = _without_margins(old_text.split("\n"), [])
    if old and all(re.match(r"\s*\d+\|", line) for line in old):
        return ToolError("old_text was not found. Leave out the line numbers: they are not part of the file.")
    return ToolError(f"old_text was not found. {index.nearest(old)}")


def _without_margins(old: list[str], new: list[str]) -> tuple[list[str], list[str]]:
    """Both without the blank lines around the old text, which need not be in the file."""
    for _ in ("end", "start"):
        while old and not old[-1].strip():
            old.pop()
            if new and not new[-1].strip():
                new.pop()
        old.reverse()
        new.reverse()
    return old, new


def _ambiguous(lines: Iterable[int]) -> ToolError:
    advice = "Add nearby lines to old_text and new_text so that it matches once, or set replace_all."
    return ToolError(f"old_text matches more than once, at lines {line_list(lines)}. {advice}")
