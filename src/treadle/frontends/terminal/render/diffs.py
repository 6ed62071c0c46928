"""Coloured diffs: of a finished change, and of an edit that is still streaming."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.events import Diff
from treadle.frontends.terminal.layout import fold
from treadle.frontends.terminal.style import ADDED, REMOVED, bold, dim, green, one_line, red, safe_lines, shaded

SHADES = {"+": ADDED, "-": REMOVED}
PREVIEWED = {"old_text": "-", "new_text": "+", "content": "+", "patch": ""}
"""The arguments that hold an edit's text, and the sign that their lines get."""


def diff_lines(diffs: Sequence[Diff], columns: int, *, named: bool = True) -> list[str]:
    lines = []
    for diff in diffs:
        if named:
            lines.append(f"  {bold(one_line(diff.path))} {tally([diff])}")
        lines += _numbered(diff, columns)
    return lines


def tally(diffs: Sequence[Diff]) -> str:
    signs = [line[:1] for diff in diffs for line in _hunks(diff)]
    return f"{green('+' + str(signs.count('+')))} {red('-' + str(signs.count('-')))}"


def draft_rows(arguments: Mapping[str, Any], rows: int) -> list[str]:
    """The end of the edit that partial arguments describe."""
    lines: list[str] = []
    for name, sign in PREVIEWED.items():
        if isinstance(text := arguments.get(name), str):
            lines += (sign + line for line in safe_lines(text[-200 * rows :])[-rows:])
    return [_signed("    ", line) for line in lines[-rows:]]


def _hunks(diff: Diff) -> list[str]:
    lines = safe_lines(diff.unified)
    return lines[next((index for index, line in enumerate(lines) if line.startswith("@@")), 0) :]


def _numbered(diff: Diff, columns: int) -> list[str]:
    rows: list[str] = []
    old = new = 0
    for line in _hunks(diff):
        if hunk := re.match(r"@@ -(\d+)\S* \+(\d+)", line):
            old, new = int(hunk[1]), int(hunk[2])
            if rows:
                rows.append(dim("    ⋮"))
        elif line.startswith("\\") or not (old or new):  # a remark, such as that the file is binary
            rows.append(dim(f"      {line}"))
        else:
            number = f"{old if line.startswith('-') else new:5} "
            for part in fold(line[1:].expandtabs(4), max(columns - len(number) - 2, 2)):
                rows.append(_signed(number, line[:1] + part))
                number = " " * len(number)
            old += not line.startswith("+")
            new += not line.startswith("-")
    return rows


def _signed(margin: str, line: str) -> str:
    row = f"{dim(margin)}{line[:1]} {line[1:].expandtabs(4)}"
    return shaded(shade, row) if (shade := SHADES.get(line[:1])) else row
