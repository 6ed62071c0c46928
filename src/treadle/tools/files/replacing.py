"""Works out what `edit` replaces: an exact match if there is one, and otherwise the strictest loose one."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

from treadle.kernel.errors import ToolError
from treadle.tools.files.document import Replacement, readable, with_newlines
from treadle.tools.files.matching import (
    MAX_NAMED_LINES,
    TOLERANCES,
    IndentMismatch,
    LineIndex,
    Reindenter,
    brings_spaces_among_tabs,
    line_list,
    plain,
)

NO_CHANGE = "old_text and new_text are the same, so nothing would change. Put the changed text in new_text."
MAX_REPLACEMENTS = 1_000_000


def replacements(text: str, old: str, new: str, *, every: bool = False) -> list[Replacement]:
    old, new = with_newlines(old).removeprefix("\ufeff"), with_newlines(new).removeprefix("\ufeff")
    if old == new:
        raise ToolError(NO_CHANGE)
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
    old_lines, new_lines = old.split("\n"), new.split("\n")
    if starts and brings_spaces_among_tabs(text, old_lines, new_lines[1:]):
        first = index.line_at(starts[0])
        if any(line.startswith("\t") for line in index.lines[first : first + len(old_lines) + 1]):
            raise IndentMismatch().explained(index, first, len(old_lines) + 1)

    def fitted(start: int) -> str:
        return "\n".join(Reindenter(old_lines, text[start : start + len(old)].split("\n")).lines(new_lines))

    try:
        return [Replacement(start, start + len(old), new if exact else fitted(start)) for start in starts]
    except IndentMismatch as mismatch:
        raise mismatch.explained(index, index.line_at(starts[0]), len(old_lines)) from None


def _occurrences(text: str, part: str, apart: bool) -> Iterator[int]:
    """The offset of each match. Those that overlap count as two, unless they must lie `apart`."""
    at = text.find(part)
    while at >= 0:
        yield at
        at = text.find(part, at + (len(part) if apart else 1))


def _whole_lines(index: LineIndex, old: str, new: str, every: bool) -> list[Replacement]:
    old_lines, new_lines = _without_margins(old.split("\n"), new.split("\n") if new else [])
    for tolerance in TOLERANCES[1:] if old_lines else ():
        found = index.find(old_lines, tolerance)
        if not (firsts := list(found if every else islice(found, MAX_NAMED_LINES + 1))):
            continue
        if len(firsts) > 1 and (not every or any(b - a < len(old_lines) for a, b in pairwise(firsts))):
            raise _ambiguous(firsts)
        result = []
        for first in firsts:
            end = first + len(old_lines)
            try:
                lines = Reindenter(old_lines, index.lines[first:end]).lines(new_lines)
            except IndentMismatch as mismatch:
                raise mismatch.explained(index, first, len(old_lines)) from None
            stop = index.offsets[end] - 1 if lines else min(index.offsets[end], len(index.text))
            result.append(Replacement(index.offsets[first], stop, "\n".join(lines)))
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
    before, after = readable(text[text.rfind("\n", 0, start) + 1 : start]), readable(text[end:].partition("\n")[0])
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
    return ToolError(
        f"old_text matches more than once, at lines {line_list(lines)}. "
        "Add nearby lines to old_text and new_text so that it matches once, or set replace_all."
    )
