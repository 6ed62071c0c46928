"""A list to choose from with the arrow keys, and the fuzzy search that fills it."""

import heapq
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from msgspec import Struct

from treadle.frontends.terminal.device.cells import padded, width
from treadle.frontends.terminal.device.keys import Key
from treadle.frontends.terminal.device.layout import fit
from treadle.frontends.terminal.device.style import bold, cyan, dim, one_line

T = TypeVar("T")
VISIBLE = 8
MOST_MATCHES = 200
STEPS = {"up": -1, "c-p": -1, "down": 1, "c-n": 1, "c-r": 1}


class Option(Struct, Generic[T], frozen=True):
    value: T
    label: str
    detail: str = ""


class Menu(Generic[T]):
    def __init__(self, options: Sequence[Option[T]] = ()) -> None:
        self.options = options
        self.index = 0

    @property
    def chosen(self) -> Option[T] | None:
        return self.options[self.index] if self.options else None

    def move(self, key: Key) -> bool:
        """Whether the key was one of the menu's."""
        if not (self.options and key.name in STEPS):
            return False
        self.index = (self.index + STEPS[key.name]) % len(self.options)
        return True

    def rows(self, columns: int, *, active: bool = True) -> list[str]:
        top = max(0, min(self.index - VISIBLE // 2, len(self.options) - VISIBLE))
        visible = self.options[top : top + VISIBLE]
        room = columns * 3 // 5 if any(option.detail for option in visible) else columns - 2
        labels = [fit(one_line(option.label), room) for option in visible]
        widest = max(map(width, labels), default=0)
        rows = []
        for number, (label, option) in enumerate(zip(labels, visible, strict=True), top):
            label = padded(label, widest + 2) if option.detail else label
            marked = cyan(f"› {bold(label)}") if active and number == self.index else f"  {label}"
            rows.append((marked if active else dim(marked)) + dim(one_line(option.detail)))
        return rows + ([dim(f"  {self.index + 1} of {len(self.options)}")] if len(self.options) > VISIBLE else [])


def fuzzy(query: str, candidates: Iterable[T], text: Callable[[T], str]) -> list[T]:
    """Those whose text has the query's letters in order. Tight matches lead, and most of all after the last slash."""
    if not (query := query.lower()):
        return list(candidates)
    # Each gap is possessive, so that a near miss costs one pass.
    match = re.compile("".join(f"[^{letter}]*+({letter})" for letter in map(re.escape, query[:80]))).match
    ranked = []
    for order, candidate in enumerate(candidates):
        if found := match(lowered := text(candidate).lower()):
            name = lowered.rstrip("/").rpartition("/")[2]
            spread = 0 if query in lowered else found.end() - found.start(1)
            ranked.append((name != query, not name.startswith(query), query not in name, spread, order, candidate))
    return [entry[-1] for entry in heapq.nsmallest(MOST_MATCHES, ranked)]
