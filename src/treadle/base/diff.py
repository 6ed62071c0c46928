"""Compares two lists of lines in about linear time. `difflib` alone takes minutes on a large, repetitive file."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import AnyStr

Lines = Sequence[str]
Gap = tuple[int, int, int, int]
"""`old[a:b]` became `new[c:d]`."""

LINE = r".*\n|.+"
CONTEXT = 3
MAX_EXACT_LINE_PAIRS = 2_500
"""The size up to which a gap is compared line against every line."""
MAX_DIFF_CHARS = 200_000
MAX_COMPARED_LINES = 300_000
"""How far a diff goes from the first change. A line takes hundreds of bytes to compare, however short it is."""
CUT = "\\ The rest of this diff is too long to show\n"


def split_lines(text: str) -> list[str]:
    """Lines with their endings. Unlike `splitlines`, a form feed or U+2028 ends none."""
    return re.findall(LINE, text)


def first_lines(text: str, start: int, end: int) -> list[str]:
    """The lines of a span, as far as they are worth comparing."""
    return [line[0] for line in islice(re.compile(LINE).finditer(text, start, end), MAX_COMPARED_LINES)]


def gaps(old: Lines, new: Lines) -> Iterator[Gap]:
    """Where the two differ, in order. Lines that occur once in each are lined up first, as in a patience diff."""
    start, old_end, _, new_end = whole = _trimmed(old, new, (0, len(old), 0, len(new)))
    fixed = [(start - 1, start - 1), *_anchors(old, new, whole), (old_end, new_end)]
    for (i, j), (next_i, next_j) in pairwise(fixed):
        if i + 1 < next_i or j + 1 < next_j:
            yield from _refined(old, new, _trimmed(old, new, (i + 1, next_i, j + 1, next_j)))


def unified(old_name: str, new_name: str, before: str, after: str) -> str:
    head, tail = _outside_context(before, after)
    old, new = (first_lines(text, head, len(text) - tail) for text in (before, after))
    whole = max(len(old), len(new)) < MAX_COMPARED_LINES
    skipped = before.count("\n", 0, head)
    hunks: list[list[Gap]] = []
    for gap in gaps(old, new):
        if hunks and gap[0] - hunks[-1][-1][1] <= 2 * CONTEXT:
            hunks[-1].append(gap)
        else:
            hunks.append([gap])
    if not whole and hunks[1:] and (hunks[-1][-1][1] == len(old) or hunks[-1][-1][3] == len(new)):
        hunks.pop()  # it may show only that the two were cut at different lines
    text = f"--- {old_name}\n+++ {new_name}\n"
    for line in (line for hunk in hunks for line in _hunk(old, new, hunk, skipped)):
        if len(text) + len(line) > MAX_DIFF_CHARS:
            return text + CUT
        text += line if line.endswith("\n") else line + "\n\\ No newline at end of file\n"
    return text if whole else text + CUT


def common_length(one: AnyStr, other: AnyStr, *, from_end: bool = False) -> int:
    """How far the two are the same. They are compared in blocks, so that neither is copied."""
    same, step = 0, 1 << 20
    while step:
        block = slice(-same - step, -same or None) if from_end else slice(same, same + step)
        if same + step <= min(len(one), len(other)) and one[block] == other[block]:
            same += step
        else:
            step //= 2
    return same


def _outside_context(before: str, after: str) -> tuple[int, int]:
    """How many characters at the start, and at the end, are whole lines too far from any change to be its context."""
    same = before.rfind("\n", 0, common_length(before, after)) + 1
    same_at_end = min(common_length(before, after, from_end=True), len(before) - same, len(after) - same)
    start, end = same, len(before) - same_at_end
    for _ in range(CONTEXT):
        start = before.rfind("\n", 0, max(0, start - 1)) + 1
    for _ in range(1 + CONTEXT):  # the first only finishes the changed line
        end = before.find("\n", end) + 1 or len(before)
    return start, len(before) - end


def _hunk(old: Lines, new: Lines, changes: list[Gap], skipped: int) -> Iterator[str]:
    lead, trail = min(CONTEXT, changes[0][0]), min(CONTEXT, len(old) - changes[-1][1])
    at, end = changes[0][0] - lead, changes[-1][1] + trail
    yield f"@@ -{_span(at, end, skipped)} +{_span(changes[0][2] - lead, changes[-1][3] + trail, skipped)} @@\n"
    for a, b, c, d in [*changes, (end, end, 0, 0)]:
        for mark, lines in ((" ", old[at:a]), ("-", old[a:b]), ("+", new[c:d])):
            yield from (mark + line[:MAX_DIFF_CHARS] for line in lines)
        at = b


def _span(start: int, end: int, skipped: int) -> str:
    return f"{skipped + start + (end > start)},{end - start}"


def _trimmed(old: Lines, new: Lines, gap: Gap) -> Gap:
    a, b, c, d = gap
    while a < b and c < d and old[a] == new[c]:
        a, c = a + 1, c + 1
    while a < b and c < d and old[b - 1] == new[d - 1]:
        b, d = b - 1, d - 1
    return a, b, c, d


def _anchors(old: Lines, new: Lines, gap: Gap) -> list[tuple[int, int]]:
    """The longest run, in order on both sides, of lines that each side has once."""
    a, b, c, d = gap
    in_old, in_new = Counter(old[a:b]), Counter(new[c:d])
    places = {new[j]: j for j in range(c, d) if in_new[new[j]] == 1 == in_old.get(new[j])}
    pairs = [(i, places[old[i]]) for i in range(a, b) if old[i] in places]
    # The longest increasing subsequence: `tails[n]` is the least `j` that ends a run of `n + 1` pairs.
    tails: list[int] = []
    lengths = []
    for _, j in pairs:
        lengths.append(length := bisect_left(tails, j))
        tails[length : length + 1] = [j]
    run: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(tails) - len(run) - 1:
            run.append(pair)
    return run[::-1]


def _refined(old: Lines, new: Lines, gap: Gap) -> Iterator[Gap]:
    """The gap in smaller ones: exactly if it is small, line against line if its sides are as long, else not at all."""
    a, b, c, d = gap
    if 1 < (b - a) * (d - c) <= MAX_EXACT_LINE_PAIRS:
        from difflib import SequenceMatcher  # noqa: PLC0415

        steps = SequenceMatcher(None, old[a:b], new[c:d], autojunk=False).get_opcodes()
        yield from ((a + i, a + j, c + k, c + m) for kind, i, j, k, m in steps if kind != "equal")
    elif b - a == d - c:
        yield from ((a + k, a + k + 1, c + k, c + k + 1) for k in range(b - a) if old[a + k] != new[c + k])
    else:
        yield gap
