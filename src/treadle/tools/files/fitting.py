"""Fits new lines to the place where the old ones matched only loosely."""

import re
from collections.abc import Sequence
from fractions import Fraction

from treadle.base.diff import gaps
from treadle.kernel.errors import ToolError
from treadle.tools.files.document import UNDECODED
from treadle.tools.files.matching import LineIndex


class Misfit(Exception):
    """The indentation of the new lines cannot be told from that of the old."""

    def explained(self, index: LineIndex, first: int, count: int) -> ToolError:
        return ToolError(
            "The indentation differs from the file's. Send the old and the new text again, "
            f"indented exactly as the file is {index.excerpt(first, count)}"
        )


class Fitting:
    """What the model sent as `old` is `real` in the file, line for line."""

    def __init__(self, old: Sequence[str], real: Sequence[str]) -> None:
        self._old, self._real = old, real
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
        if not len(known) == len(set(known.values())) == len(self._pairs):
            raise Misfit  # the model's levels and the file's do not pair off
        return known[sent] if sent in known else _extrapolated(sent, known)


def _extrapolated(sent: str, known: dict[str, str]) -> str:
    """The indentation of a level that the old lines lack, if every known level is `sent width * scale + shift` wide."""
    model_uses, file_uses = set(sent + "".join(known)), set("".join(known.values())) or {" "}
    alike = model_uses == file_uses
    (low, low_real), (high, high_real) = min(known.items()), max(known.items())
    if len(model_uses) > 1 or len(file_uses) > 1 or not (alike or high):
        raise Misfit
    if low != high:
        scale = Fraction(len(high_real) - len(low_real), len(high) - len(low))
    else:
        scale = Fraction(1) if alike else Fraction(len(high_real), len(high))
    shift = len(high_real) - len(high) * scale
    width = len(sent) * scale + shift
    regular = all(len(real) == len(level) * scale + shift for level, real in known.items())
    # Both shifted and scaled is more likely a first line that was copied without its indentation.
    if not regular or (alike and shift and scale != 1) or scale <= 0 or width < 0 or width % 1:
        raise Misfit
    return file_uses.pop() * int(width)


def indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def brings_spaces_among_tabs(text: str, old: Sequence[str], new: Sequence[str]) -> bool:
    """Whether a model that showed no sign of having seen the tabs adds the first lines indented with spaces."""
    if not any(line.startswith("  ") for line in new) or any(line.startswith("\t") for line in (*old, *new)):
        return False
    return "\n\t" in text and "\n  " not in text
