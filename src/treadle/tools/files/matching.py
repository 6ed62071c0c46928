"""Finds the lines that a model means, though it copied their whitespace or punctuation loosely."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import get_close_matches
from functools import cached_property
from heapq import nlargest
from itertools import accumulate, islice

from treadle.tools.files.document import clipped, readable

PLAIN = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u2032", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u2033", '"'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
    **dict.fromkeys("\u00a0\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000", " "),
}
TYPOGRAPHIC = re.compile(f"[{''.join(PLAIN)}]")
MOST_NAMED = 8
MOST_SHOWN = 30
WIDEST_SHOWN = 300

Tolerance = Callable[[str], str]


def plain(text: str) -> str:
    """`text` with ASCII quotes, dashes and spaces. Every character keeps its offset."""
    return text if text.isascii() else TYPOGRAPHIC.sub(lambda found: PLAIN[found[0]], readable(text))


def _but_for_the_end(line: str) -> str:
    return plain(line).rstrip()


def _but_for_spacing(line: str) -> str:
    return " ".join(plain(line).split())


TOLERANCES: tuple[Tolerance, ...] = (str, _but_for_the_end, _but_for_spacing)
"""From the strictest. Two lines match if a tolerance makes the same of both."""


class LineIndex:
    """Built once for a text, it makes each search cost about as much as the lines that are sought."""

    def __init__(self, text: str) -> None:
        self.lines = text.removesuffix("\n").split("\n") if text else []
        self._indexes: dict[Tolerance, tuple[list[str], dict[str, list[int]]]] = {}

    @cached_property
    def offsets(self) -> list[int]:
        """Where each line starts, and where one more would."""
        return [0, *accumulate(len(line) + 1 for line in self.lines)]

    def find(self, wanted: Sequence[str], tolerance: Tolerance, start: int = 0) -> Iterator[int]:
        """Each line, from `start` on, at which `wanted` begins."""
        keys, places = self._index(tolerance)
        sought = list(map(tolerance, wanted))
        rarest = min(range(len(sought)), key=lambda at: len(places.get(sought[at], ())))
        candidates = places.get(sought[rarest], [])
        for at in range(bisect_left(candidates, start + rarest), len(candidates)):
            first = candidates[at] - rarest
            if first + len(sought) <= len(keys) and all(keys[first + k] == key for k, key in enumerate(sought)):
                yield first

    def find_heading(self, heading: str, start: int) -> int | None:
        """The first line from `start` on that is `heading` or, if the text has none, begins with those words."""
        places = self._index(_but_for_spacing)[1]
        keys = [key := _but_for_spacing(heading)]
        if key not in places:
            longer = self._sorted[bisect_left(self._sorted, key) : bisect_left(self._sorted, key + "\U0010ffff")]
            keys = [line for line in longer if not re.fullmatch(r"\w\w", line[len(key) - 1 : len(key) + 1])]
        later = ((places[key], bisect_left(places[key], start)) for key in keys)
        return min((lines[at] for lines, at in later if at < len(lines)), default=None)

    def nearest(self, wanted: Sequence[str]) -> str:
        """A sentence that shows the lines most like `wanted`."""
        places = self._index(_but_for_spacing)[1]
        sought = {key: at for at, key in enumerate(map(_but_for_spacing, wanted)) if key}
        votes: defaultdict[int, float] = defaultdict(float)
        for key, at in sought.items():
            for line in places.get(key, ()):
                votes[line - at] += len(key) / len(places[key])
        if sought and (longest := max(sought, key=len)) not in places:
            for key in _most_alike(longest, places):
                votes[places[key][0] - sought[longest]] += len(longest) / 2
        if not votes:
            return "Nothing in the file is like it. Read the file, and copy the text from it."
        first = max(0, max(votes, key=votes.__getitem__))
        return f"The nearest text is {self.excerpt(first, len(wanted))}"

    def excerpt(self, first: int, count: int) -> str:
        lines = self.lines[first : first + min(count, MOST_SHOWN)]
        tabs = " (indented with tabs)" if any(line.startswith("\t") for line in lines) else ""
        return f"at line {first + 1}{tabs}:\n" + readable("\n".join(clipped(line, WIDEST_SHOWN) for line in lines))

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._index(_but_for_spacing)[1])

    def _index(self, tolerance: Tolerance) -> tuple[list[str], dict[str, list[int]]]:
        if tolerance not in self._indexes:
            keys = list(map(tolerance, self.lines))
            places: dict[str, list[int]] = {}
            for at, key in enumerate(keys):
                places.setdefault(key, []).append(at)
            self._indexes[tolerance] = keys, places
        return self._indexes[tolerance]


def line_list(lines: Iterable[int]) -> str:
    """Names lines, counted from 0, as people count them."""
    numbers = [str(line + 1) for line in islice(lines, MOST_NAMED + 1)]
    return ", ".join(dict.fromkeys(numbers[:MOST_NAMED])) + (" and more" if len(numbers) > MOST_NAMED else "")


def _most_alike(line: str, others: Iterable[str]) -> list[str]:
    """Shared words pick a few lines, since comparing every line by character would take minutes."""
    line = line[:WIDEST_SHOWN]
    words = [word for word, _ in Counter(re.findall(r"\w{2,}", line)).most_common(12)]
    scores: Counter[str] = Counter()
    for word in words:
        scores.update([other for other in others if word in other])
    few = {other[:WIDEST_SHOWN]: other for other in nlargest(50, others, key=scores.__getitem__)}
    return [few[close] for close in get_close_matches(line, few, n=1, cutoff=0.4)]
