"""Renders Markdown as it streams. A line is rendered for good when its newline comes, and is then forgotten."""

import re
from typing import TYPE_CHECKING

from treadle import plain_text
from treadle.frontends.terminal.device.layout import fold
from treadle.frontends.terminal.device.style import bold, cyan, dim, italic, underline
from treadle.frontends.terminal.reading.inline import inline

if TYPE_CHECKING:
    from treadle.frontends.terminal.reading.code import Highlighter

LONGEST_PREVIEW = 2_000
FENCE = r"( *)(`{3,}(?!.*`)|~{3,}) *([\w+#-]*)"
TABLE_RULE = r"(?=.*\|)(?=.*-)[ |:-]+"


class MarkdownStream:
    def __init__(self) -> None:
        self._unfinished = ""
        self._fence = ""
        self._indent = 0
        self._code: Highlighter | None = None
        self._table: list[str] = []
        """Column widths depend on every row, so a table is held until it ends."""

    def feed(self, text: str, columns: int) -> list[str]:
        """The lines that `text` finishes."""
        *ended, rest = plain_text(text).split("\n")
        if ended:
            ended[0], self._unfinished = self._unfinished + ended[0], ""
        self._unfinished += rest
        return [rendered for line in ended for rendered in self._line(line, columns)]

    def finish(self, columns: int) -> list[str]:
        return [*self.feed("\n" if self._unfinished else "", columns), *self._end_table(columns)]

    def preview(self, columns: int, rows: int) -> list[str]:
        """The last rows of what is not finished."""
        line = self._unfinished
        if self._table:
            return [dim(row) for row in (*self._table[-rows:], line) if row][-rows:]
        if len(line) > LONGEST_PREVIEW:  # cut at a whole row, so that the text does not crawl
            line = line[(len(line) - LONGEST_PREVIEW) // columns * columns :]
        elif not self._code:
            line = _prose(line, columns)
        return fold(line, columns)[-rows:] if line else []

    def _line(self, line: str, columns: int) -> list[str]:
        if self._code:
            if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
                self._code = None
                return [dim(self._fence)]
            return [self._code.line(line.removeprefix(" " * self._indent))]
        if line.lstrip().startswith("|"):
            self._table.append(line)
            return []
        table = self._end_table(columns)
        if fence := re.match(FENCE, line):
            from treadle.frontends.terminal.reading.code import Highlighter

            self._indent, self._fence, self._code = len(fence[1]), fence[2], Highlighter(fence[3])
            return [*table, dim(line.strip())]
        return [*table, _prose(line, columns)]

    def _end_table(self, columns: int) -> list[str]:
        lines, self._table = self._table, []
        if len(lines) < 2 or not re.fullmatch(TABLE_RULE, lines[1]):
            return [inline(line) for line in lines]
        from treadle.frontends.terminal.reading.tables import markdown_table

        return markdown_table(lines, columns)


def _prose(line: str, columns: int) -> str:
    if heading := re.match(r"(#{1,6}) +(.*)", line):
        title = inline(heading[2]).replace("\x1b[22m", "")
        return bold(underline(title) if len(heading[1]) == 1 else title)
    if re.fullmatch(r" {0,3}([-*_])( *\1){2,} *", line):
        return dim("─" * min(columns, 40))
    if quote := re.match(r" {0,3}((?:> ?)+)(.*)", line):
        return dim("│ " * quote[1].count(">")) + italic(inline(quote[2]))
    if item := re.match(r"( *)(?:[-*+]|(\d{1,9}[.)])) +(.*)", line):
        return f"{item[1]}{cyan(item[2] or '-')} {inline(item[3])}"
    return inline(line)
