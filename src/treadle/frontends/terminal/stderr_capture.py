"""Stands in for stderr. What a library prints there would otherwise land in the live area, and be painted over."""

import io
from collections.abc import Callable
from functools import partial

from treadle.frontends.terminal.loop import Loop


class StrayOutput(io.StringIO):
    def __init__(self, loop: Loop, show: Callable[[str], object]) -> None:
        super().__init__()
        self._loop, self._show = loop, show
        self._unfinished = ""

    def write(self, text: str) -> int:
        lines, _, self._unfinished = (self._unfinished + text).rpartition("\n")
        if lines:
            self._loop.post(partial(self._show, lines))
        return len(text)
