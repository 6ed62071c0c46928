"""The `*** Begin Patch` format: parses a patch, and finds what each of its hunks replaces."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, takewhile
from typing import Literal

from msgspec import Struct

from treadle.kernel.errors import ToolError
from treadle.tools.files.document import Replacement
from treadle.tools.files.matching import MAX_NAMED_LINES, TOLERANCES, LineIndex, Reindenter, Tolerance, line_list

HEADER = r"\*\*\* (?i:(Add File|Update File|Delete File|Move to)):[ \t]*(\S.*)"
BEGIN, END, END_OF_FILE = "*** Begin Patch", "*** End Patch", "*** End of File"
EXAMPLE = f"{BEGIN}\n*** Update File: path\n@@\n unchanged line\n-old line\n+new line\n{END}"
WRAPPING = r"\s*(```\w*|(apply_patch\s*)?<<\s*['\"]?\w+['\"]?|EOF|PATCH)?\s*"
"""What models put around a patch: a code fence, or a shell's here-document."""

Line = tuple[int, str]
"""A line of the patch, after its number."""


class Hunk(Struct):
    anchors: list[str] = []
    """Lines that come before it in the file, outermost first."""
    lines: list[str] = []
    """Its lines, each of which starts with a space, `-` or `+`."""
    at_end: bool = False

    @property
    def old(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]

    @property
    def changes(self) -> bool:
        return any(line[0] != " " for line in self.lines)


class FilePatch(Struct):
    """What a patch does to one file."""

    action: Literal["add", "update", "delete"]
    path: str
    content: str = ""
    move_to: str | None = None
    hunks: list[Hunk] = []


def named_paths(patch: str) -> list[str]:
    """Every path that `parse` could find, for a patch that may be broken or incomplete."""
    found = (re.fullmatch(HEADER, line.rstrip()) for line in _lines(patch) if line.startswith("***"))
    return list(dict.fromkeys(header[2] for header in found if header))


def parse(patch: str) -> list[FilePatch]:
    groups: list[list[Line]] = []
    for number, line in _body(patch):
        if (header := re.fullmatch(HEADER, line.rstrip())) and header[1].lower() != "move to":
            groups.append([])
        if groups:
            groups[-1].append((number, line))
        elif line.strip():
            raise _unexpected(number, line, "`*** Add File: `, `*** Update File: ` or `*** Delete File: ` and a path")
    if not groups:
        raise ToolError(f"The patch names no file. For example:\n{EXAMPLE}")
    return [_section(group) for group in groups]


def check_beginning(patch: str) -> None:
    """Raise if a patch that is still streaming is broken already. Only the sections that have ended are judged."""
    starts = [found.start() for found in re.finditer(r"\n\*\*\* (Add|Update|Delete) File: \S", patch)]
    if len(starts) > 1:
        parse(f"{patch[: starts[-1]]}\n{END}")


def rooted(patch: str, folder: str) -> str:
    """The patch, with its paths taken from `folder`."""
    headers = ((line, re.fullmatch(HEADER, line.rstrip())) for line in _lines(patch))
    return "\n".join(f"*** {it[1]}: {os.path.join(folder, it[2])}" if it else line for line, it in headers)


def _lines(patch: str) -> Iterator[str]:
    """The lines, with no padding before a header. Within a hunk, a line after one space is context all the same."""
    in_hunk = False
    for line in patch.replace("\r\n", "\n").split("\n"):
        header = re.fullmatch(HEADER, line.strip()) if "***" in line else None
        if header and not (in_hunk and line.startswith(" *")):
            in_hunk = False
            yield line.strip()
        else:
            in_hunk |= line.startswith(("@@", "-", " ")) and line.strip() != BEGIN
            yield line


def _body(patch: str) -> list[Line]:
    """The lines between the patch's first marker and its last."""
    lines = list(enumerate(_lines(patch), 1))
    for _ in ("end", "start"):
        while lines and re.fullmatch(WRAPPING, lines[-1][1].strip()):
            lines.pop()
        lines.reverse()
    if not lines or lines[0][1].strip() != BEGIN:
        raise ToolError(f"The patch must start with `{BEGIN}`. For example:\n{EXAMPLE}")
    if lines[-1][1].strip() != END:
        raise ToolError(f"The patch must end with the line `{END}`. If it was cut off, send it in smaller parts.")
    return lines[1:-1]


def _section(group: list[Line]) -> FilePatch:
    (_, header), *body = group
    action, path = (part.strip() for part in header.removeprefix("***").split(":", 1))
    while body and not body[-1][1]:
        body.pop()
    match action.lower():
        case "add file":
            for number, line in body:
                if line and not line.startswith("+"):
                    raise _unexpected(number, line, "`+` at the start of each line of a new file")
            return FilePatch("add", path, "".join(line[1:] + "\n" for _, line in body))
        case "delete file":
            if body:
                raise _unexpected(*body[0], "no lines after `*** Delete File`")
            return FilePatch("delete", path)
    move = re.fullmatch(HEADER, body[0][1].rstrip()) if body else None
    hunks = _hunks(body[1:] if move else body)
    if not (move or any(hunk.changes for hunk in hunks)):
        raise ToolError(f"The patch changes nothing in {path}. Start old lines with `-` and new lines with `+`.")
    return FilePatch("update", path, move_to=move[2] if move else None, hunks=hunks)


def _hunks(body: list[Line]) -> list[Hunk]:
    hunks = [Hunk()]
    blanks = 0  # A bare empty line is blank context inside a hunk, and mere spacing around one.
    for number, line in body:
        hunk = hunks[-1]
        if not line:
            blanks += bool(hunk.lines)
            continue
        if line.startswith("@@"):
            if hunk.lines:
                hunks.append(hunk := Hunk())
            if anchor := re.sub(r"^-\d+(,\d+)? \+\d+(,\d+)?( @@|$)", "", line[2:].strip()).removesuffix("@@").strip():
                hunk.anchors.append(anchor)
        elif line.rstrip() == END_OF_FILE:
            hunk.at_end = True
        elif line[0] in " -+" and not hunk.at_end:
            hunk.lines += *[" "] * blanks, line
        elif not line.startswith("\\ No newline"):
            raise _unexpected(number, line, "`@@`, or a line that starts with a space, `-` or `+`")
        blanks = 0
    return [hunk for hunk in hunks if hunk.lines]


def _unexpected(number: int, line: str, expected: str) -> ToolError:
    return ToolError(f"Line {number} of the patch is `{line[:100]}`. Expected {expected}.")


def hunk_replacements(text: str, hunks: Sequence[Hunk]) -> list[Replacement]:
    index = LineIndex(text)
    index.look_up(line for hunk in hunks for line in (*hunk.anchors, *hunk.old))  # in one pass, not one a hunk
    found: list[Replacement] = []
    cursor, ambiguity, second_end = 0, "", 0
    for number, sent in enumerate(hunks, 1):
        hunk = _without_stray_blank(index, sent, cursor)
        first, *others = places = _places(index, hunk, cursor, number)
        # A hunk that fits twice is still certain if the next one leaves it only the first place.
        if ambiguity and second_end <= first:
            break
        found += _replacements(index, hunk, first)
        last_context = list(takewhile(lambda line: line[0] == " ", reversed(hunk.lines))) if hunk.changes else []
        cursor = first + len(hunk.old) - len(last_context)  # the next hunk may share that context
        ambiguity = f"Hunk {number} matches more than once, at lines {line_list(places)}." if others else ""
        second_end = others[0] + cursor - first if others else 0
    if ambiguity:
        raise ToolError(f"{ambiguity} Add context lines, or name the enclosing function or class after `@@`.")
    return _within(text, found)


def _without_stray_blank(index: LineIndex, hunk: Hunk, cursor: int) -> Hunk:
    """The hunk without a last blank line of context, with which models often mean only the final newline."""
    stray = hunk.lines[-1] == " " and len(hunk.old) > 1
    if stray and next(_matches(index, hunk, TOLERANCES[-1], cursor), None) is None:
        return Hunk(hunk.anchors, hunk.lines[:-1], hunk.at_end)
    return hunk


def _places(index: LineIndex, hunk: Hunk, cursor: int, number: int) -> list[int]:
    for tolerance in TOLERANCES:
        if places := list(islice(_matches(index, hunk, tolerance, cursor), MAX_NAMED_LINES + 1)):
            return places
    if next(_matches(index, hunk, TOLERANCES[-1], 0), None) is not None and cursor:
        raise ToolError(f"Hunk {number} lies before the one that precedes it. Put the hunks in the file's order.")
    for anchor in hunk.anchors:
        if index.find_heading(anchor, 0) is None:
            raise ToolError(f"The line after `@@` in hunk {number} was not found. {index.nearest([anchor])}")
    where = " at the end of the file" if hunk.at_end else " after its `@@` line" if hunk.anchors else ""
    raise ToolError(f"The lines of hunk {number} were not found{where}. {index.nearest(hunk.old)}")


def _matches(index: LineIndex, hunk: Hunk, tolerance: Tolerance, cursor: int) -> Iterator[int]:
    """The first match after each occurrence of the anchors. Without anchors, that is every match."""
    old = hunk.old
    last = len(index.lines) - len(old)
    # Several hunks in one function each name it, so at first an anchor may lie behind the cursor.
    behind = cursor and hunk.anchors and _anchored(index, hunk, cursor) is None
    start = _anchored(index, hunk, 0 if behind else cursor)
    if hunk.at_end or not (old or hunk.anchors):
        if start is not None and last >= cursor and (not old or last in index.find(old, tolerance, last)):
            yield last
        return
    while start is not None:
        found = next(index.find(old, tolerance, max(start, cursor)), None) if old else max(start + 1, cursor)
        if found is None:
            return
        yield found
        start = _anchored(index, hunk, found + bool(old))


def _anchored(index: LineIndex, hunk: Hunk, start: int) -> int | None:
    for anchor in hunk.anchors:
        if (found := index.find_heading(anchor, start)) is None:
            return None
        start = found
    return start


def _replacements(index: LineIndex, hunk: Hunk, first: int) -> Iterator[Replacement]:
    """One replacement for each run of changed lines, in a hunk that begins at line `first`."""
    old, end, offsets = hunk.old, first, index.lines.offsets
    reindenter = Reindenter(index, first, old, index.lines[first : first + len(old)])
    for kept, group in groupby(hunk.lines, lambda line: line[0] == " "):
        lines = list(group)
        added = [line[1:] for line in lines if line[0] == "+"]
        start, end = end, end + len(lines) - len(added)
        if not kept:
            new = reindenter.changed(start - first, end - first, added)
            if index.spaces_among_tabs(start, end, old, new):
                raise index.misindented(first, len(old) + 1)
            yield Replacement(offsets[start], offsets[end], "".join(line + "\n" for line in new))


def _within(text: str, result: list[Replacement]) -> list[Replacement]:
    """The replacements, for a file that keeps lacking a last newline: a change there takes the one before it."""
    if not result or result[-1].end <= len(text):
        return result
    start, _, new = result.pop()
    while result and result[-1].end == start:
        start, _, earlier = result.pop()
        new = earlier + new
    if start > len(text) or (start and not new):
        start, new = start - 1, "\n" + new
    return [*result, Replacement(start, len(text), new[:-1])]
