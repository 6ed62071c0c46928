"""Renders Markdown as it streams. A line is rendered for good when its newline comes, and is then forgotten."""

import re
from typing import TYPE_CHECKING

from treadle.base.display import plain_text
from treadle.frontends.terminal.device.cells import width
from treadle.frontends.terminal.device.layout import fold, hanging, wrap
from treadle.frontends.terminal.device.style import bold, cyan, dim, italic, underline
from treadle.frontends.terminal.render.inline import inline

if TYPE_CHECKING:
    from treadle.frontends.terminal.render.code import Highlighter

LONGEST_PREVIEW = 2_000
FENCE = r"( *)(`{3,}(?!.*`)|~{3,}) *([\w+#-]*)"
ITEM = r"( *)(?:[-*+]|(\d{1,9}[.)])) +(.*)"
TABLE_RULE = r"(?=.*-)[ |:-]+"


class MarkdownStream:
    def __init__(self) -> None:
        self._unfinished = ""
        self._fence = ""
        self._indent = 0
        self._in_list = False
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
        stride = 16 * columns  # its start is cut off seldom and in whole rows, so that the text does not crawl
        line = line[max(0, len(line) - LONGEST_PREVIEW) // stride * stride :]
        lines = [line] if self._code or self._is_indented_code(line) else _prose(line, columns)
        return [row for each in lines for row in fold(each, columns)][-rows:] if line else []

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
            from treadle.frontends.terminal.render.code import Highlighter

            self._indent, self._fence, self._code = len(fence[1]), fence[2], Highlighter(fence[3])
            return [*table, dim(line.strip())]
        if self._is_indented_code(line):
            return [*table, line]
        if line.strip():
            self._in_list = bool(re.match(ITEM, line)) or (self._in_list and line[0] in " \t")
        return [*table, *_prose(line, columns)]

    def _is_indented_code(self, line: str) -> bool:
        return line.startswith(("    ", "\t")) and not self._in_list and bool(line.strip())

    def _end_table(self, columns: int) -> list[str]:
        lines, self._table = self._table, []
        if len(lines) < 2 or not re.fullmatch(TABLE_RULE, lines[1]):
            return [row for line in lines for row in _prose(line, columns)]
        from treadle.frontends.terminal.render.tables import markdown_table

        return markdown_table(lines, columns)


def _prose(line: str, columns: int) -> list[str]:
    """Unlike code, it is broken between words."""
    if heading := re.match(r"(#{1,6}) +(.*)", line):
        title = inline(heading[2]).replace("\x1b[22m", "")
        return wrap(bold(underline(title) if len(heading[1]) == 1 else title), columns)
    if re.fullmatch(r" {0,3}([-*_])( *\1){2,} *", line):
        return [dim("─" * min(columns, 40))]
    if quote := re.match(r" {0,3}((?:> ?)+)(.*)", line):
        bars = dim("│ " * quote[1].count(">"))
        return [bars + row for row in wrap(italic(inline(quote[2])), columns - width(bars))]
    if item := re.match(ITEM, line):
        lead, text = f"{item[1]}{cyan(item[2] or '-')} ", item[3]
    else:
        text = line.lstrip(" ")
        lead = line.removesuffix(text) if text else ""
    if width(lead) > columns // 2:  # too deep to hang from
        return wrap(lead + inline(text), columns)
    return hanging(lead, wrap(inline(text), columns - width(lead)))
