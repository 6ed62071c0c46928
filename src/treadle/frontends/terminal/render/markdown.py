"""Renders Markdown as it streams. markdown-it finds the blocks, and only the one that is unfinished is parsed again."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, is_token_subtype

from treadle.base.display import plain_text
from treadle.frontends.terminal import layout
from treadle.frontends.terminal.layout import blue, bold, cyan, dim, green, magenta, red, width, wrap, yellow

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token
    from pygments.lexer import Lexer

MAX_PREVIEW_CHARS, MAX_MARKED_UP_CHARS = 2_000, 20_000
MAX_HELD_LINES, MAX_PARSED_LINES = 8, 200
LEAVES = ("paragraph_open", "heading_open", "table_open", "fence", "code_block", "hr")
CODES = {"strong_open": 1, "strong_close": 22, "em_open": 3, "em_close": 23, "s_open": 9, "s_close": 29}
MARKUP = r"[*_`\[\\~&]"
TASKS = {"[ ] ": "☐ ", "[x] ": "☑ ", "[X] ": "☑ "}
MAX_HIGHLIGHTED_CHARS = 4_000
SPANNING = (String, Comment.Multiline)
INKS = {
    dim: [Comment],
    green: [String, Generic.Inserted],
    yellow: [Number],
    magenta: [Keyword, Operator.Word],
    blue: [Name.Function, Name.Class, Name.Tag],
    cyan: [Name.Builtin, Name.Decorator, Generic.Subheading],
    red: [Generic.Deleted],
    bold: [Generic.Heading],
}


class MarkdownStream:
    """Turns Markdown into rows. A paragraph or table is held until it ends, since a later line can change its look."""

    def __init__(self) -> None:
        self._unfinished = ""
        self._lines: list[str] = []
        """The source of the last top-level block or list item, which the next line may continue."""
        self._shown = 0
        """The number of those lines that are rendered for good."""
        self._highlight: Callable[[str], str] = str
        self._in_table = False

    def feed(self, text: str, columns: int) -> list[str]:
        """The rows that `text` finishes."""
        *ended, rest = plain_text(text).split("\n")
        if ended:
            ended[0], self._unfinished = self._unfinished + ended[0], ""
        self._unfinished += rest
        rows: list[str] = []
        for line in ended:
            self._lines.append(line)
            if not (self._in_table and "|" in line):  # a long table is not parsed again for each row
                rows += self._advance(columns)
        return rows

    def finish(self, columns: int) -> list[str]:
        return [*self.feed("\n" if self._unfinished else "", columns), *self._advance(columns, final=True)]

    def preview(self, columns: int, rows: int) -> list[str]:
        """The last rows of what is not finished."""
        stride = 16 * columns  # its start is cut off seldom and in whole rows, so that the text does not crawl
        line = self._unfinished[max(0, len(self._unfinished) - MAX_PREVIEW_CHARS) // stride * stride :]
        lines = [*self._lines, line] if line else self._lines
        if self._in_table:
            return [dim(row) for row in lines[self._shown :][-rows:]]
        if not self._lines and (not line or line[0].isalpha()):  # the first words need not wait for the parser to load
            shown = wrap(inline(line), columns) if line else []
        else:
            shown = list(self._render(lines, _blocks(lines), len(lines), columns, final=False))
        return [row for each in shown for row in layout.fold(each, columns)][-rows:]

    def _advance(self, columns: int, *, final: bool = False) -> list[str]:
        lines, tokens = self._lines, _blocks(self._lines)
        kind, first, last = next(((t.type, *_span(t)) for t in reversed(tokens) if t.type in LEAVES), ("", 0, 0))
        held = kind in ("paragraph_open", "table_open") and last == len(lines) and not final
        self._in_table = held and kind == "table_open"
        end = max(first, self._shown) if held else len(lines)
        if not self._in_table and len(lines) - end > MAX_HELD_LINES:
            end = len(lines) - 1  # the last line may yet turn out to head a table
        rows = list(self._render(lines, tokens, end, columns, final=True))
        unshown = len(lines) - end
        if kind != "table_open":  # a block's first and last lines are enough to parse what follows them
            del lines[first + 1 : max(first, min(end, last) - 1)]
        starts = (_span(t)[0] for t in tokens if t.map and t.level == (1 if t.type == "list_item_open" else 0))
        del lines[: len(lines) - unshown if len(lines) > MAX_PARSED_LINES else max(starts, default=len(lines))]
        self._shown = len(lines) - unshown
        return rows

    def _render(self, lines: list[str], tokens: list[Token], end: int, columns: int, *, final: bool) -> Iterator[str]:
        """The rows of the lines that are not yet shown, up to `end`."""
        at = self._shown
        for index, token in enumerate(tokens):
            first, last = _span(token)
            if token.type not in LEAVES or not (numbers := range(max(first, at), min(last, end))):
                continue
            yield from (_markers(line.rstrip()) for line in lines[at : numbers.start])
            source, skipped, at = lines[numbers.start : numbers.stop], numbers.start - first, numbers.stop
            if token.type == "fence":
                code = token.content.split("\n")[:-1]
                if final and not skipped:
                    self._highlight = Highlighter(re.split(r"[^\w+#-]", token.info.strip())[0]).line
                for row in range(skipped, at - first):
                    if not row:
                        markers = source[0].partition(token.markup)[0].lstrip(" >")
                        yield _markers(markers) + dim(token.markup + token.info.rstrip())
                    elif row > len(code):
                        yield dim(token.markup)
                    else:
                        yield self._highlight(code[row - 1]) if final else code[row - 1]
            elif token.type == "code_block":
                yield from source
            elif token.type == "hr":
                yield dim("─" * min(columns, 40))
            elif token.type == "table_open":
                yield from _table(source, columns) if final else map(dim, source)
            else:
                yield from _prose(token.tag, source, tokens[index + 1].content.split("\n")[skipped:], columns)
        yield from (_markers(line.rstrip()) for line in lines[at:end])


def _prose(tag: str, source: Sequence[str], texts: Sequence[str], columns: int) -> Iterator[str]:
    """The rows of a paragraph or heading, broken between words. `texts` are its lines without their markers."""
    texts = [text.strip() for text in texts[: len(source)]]
    leads = [line[: max(0, line.rfind(text))] for line, text in zip(source, texts, strict=False)] or [""]
    styled = inline("\n".join(texts)).split("\n")
    for number, text in enumerate(layout.self_contained(styled) if styled[1:] else styled):
        lead = leads[min(number, len(leads) - 1)]
        if tag != "p":
            lead, text = re.sub(r"#+\s*", "", lead), text.replace("\x1b[22m", "")
            text = bold(layout.underline(text) if tag == "h1" else text)
        elif lead.strip(" >") and text[:4] in TASKS:
            text = TASKS[text[:4]] + text[4:]
        text, bars = layout.italic(text) if ">" in lead else text, _markers(lead[: lead.rfind(">") + 1])
        lead = _markers(lead[lead.rfind(">") + 1 :].removeprefix(" " if bars else ""))
        if width(bars + lead) > columns // 2:  # too deep to hang from
            yield from wrap(bars + lead + text, columns)
        else:
            yield from (bars + row for row in layout.hanging(lead, wrap(text, columns - width(bars + lead))))


def _markers(lead: str) -> str:
    """The styled markers of the quotes and list items that a line starts with."""
    bulleted = re.sub(r"(\d+[.)])|[-*+]", lambda marker: cyan(marker[1] or "-"), lead.expandtabs(4))
    return re.sub("> ?", dim("│ "), bulleted)


def _table(lines: Sequence[str], columns: int) -> list[str]:
    """The rows of a table. The cells are split here, since the parser drops those that have no heading."""
    from rich import box, console, table, text  # noqa: PLC0415

    bare = (re.sub(r"^\||(?<!\\)\|$", "", line.lstrip(" >").strip()) for line in lines)
    heading, rule, *body = ([c.strip().replace(r"\|", "|") for c in re.split(r"(?<!\\)\|", line)] for line in bare)
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    for title, dashes in zip(heading, rule + [""] * len(heading), strict=False):
        right = dashes.endswith("-:")
        grid.add_column(text.Text.from_ansi(inline(title)), justify="right" if right else "left", overflow="fold")
    for row in body:
        grid.add_row(*(text.Text.from_ansi(inline(cell)) for cell in row))
    printer = console.Console(width=columns, force_terminal=True, color_system="standard")
    with printer.capture() as captured:
        printer.print(grid)
    return [line.rstrip() for line in captured.get().splitlines()]


def inline(text: str) -> str:
    """The text with its emphasis, code and links styled."""
    if len(text) > MAX_MARKED_UP_CHARS or not re.search(MARKUP, text):
        return text
    out: list[str] = []
    address, label = "", 0
    for token in _parser().parseInline(text)[0].children or ():
        content = plain_text(token.content)
        if token.markup == "__":  # far more often a name such as __init__ than emphasis
            out.append("__")
        elif token.type in CODES:
            out.append(f"\x1b[{CODES[token.type]}m")
        elif token.type == "code_inline":
            out.append(cyan(content))
        elif token.type == "link_open":
            out.append("\x1b[4m")
            address, label = plain_text(str(token.attrs["href"])), len(out)
        elif token.type == "link_close":  # the address is always in sight, so that a label cannot disguise it
            out.append("\x1b[24m" + ("" if "".join(out[label:]) == address else dim(f" ({address})")))
        elif token.type == "image":
            out.append(content + dim(f" ({plain_text(str(token.attrs['src']))})"))
        else:
            out.append(content)
    return "".join(out)


def _span(token: Token) -> tuple[int, int]:
    return (token.map[0], token.map[1]) if token.map else (0, 0)


def _blocks(lines: Sequence[str]) -> list[Token]:
    parser = _parser()
    return parser.block.parse("".join(f"{line}\n" for line in lines), parser, {}, []) or []


@cache
def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt  # noqa: PLC0415

    blocks = ["blockquote", "code", "fence", "heading", "hr", "lheading", "list", "table"]
    spans = ["backticks", "emphasis", "entity", "escape", "image", "link", "strikethrough"]
    return MarkdownIt("zero", {"maxNesting": 100}).enable(blocks + spans)


class Highlighter:
    """Highlights code one line at a time."""

    def __init__(self, language: str) -> None:
        self._open = ""
        """The earlier lines of a string or comment that has not ended. Only those are read again."""
        self._lexer = _lexer(language)

    def line(self, line: str) -> str:
        context, self._open = self._open, ""
        source = f"{context}{line}\n"
        if len(source) > MAX_HIGHLIGHTED_CHARS:
            return line
        painted, position = [], 0
        for _, kind, text in self._lexer.get_tokens_unprocessed(source):
            new = text[max(0, len(context) - position) :].removesuffix("\n")
            position += len(text)
            inks = (ink for ink, families in INKS.items() if any(is_token_subtype(kind, family) for family in families))
            painted.append(next(inks, str)(new))
            self._open = source if any(is_token_subtype(kind, family) for family in SPANNING) else ""
        # A lexer may drop or alter text that it does not understand, and the code matters more than its colours.
        return "".join(painted) if position == len(source) else line


@lru_cache(64)
def _lexer(language: str) -> Lexer:
    from pygments import lexers, util  # noqa: PLC0415

    try:
        return lexers.get_lexer_by_name(language)
    except util.ClassNotFound:
        return lexers.get_lexer_by_name("text")
