"""Lays out rows of cells to fit the window."""

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from treadle.frontends.terminal.render.inline import inline


def markdown_table(lines: Sequence[str], columns: int) -> list[str]:
    """`lines` are the heading, the rule and the body."""
    heading, rule, *body = map(_cells, lines)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    for title, dashes in zip(heading, rule + [""] * len(heading), strict=False):
        table.add_column(_styled(title), justify="right" if dashes.endswith("-:") else "left", overflow="fold")
    for row in body:
        table.add_row(*map(_styled, row))
    console = Console(width=columns, force_terminal=True, color_system="standard")
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]


def _cells(line: str) -> list[str]:
    _, *cells, last = re.split(r"(?<!\\)\|", line.strip())  # a row need not end with a bar
    return [cell.strip().replace(r"\|", "|") for cell in ([*cells, last] if last else cells)]


def _styled(cell: str) -> Text:
    return Text.from_ansi(inline(cell))
