"""Highlights code one line at a time, as it streams."""

from functools import lru_cache
from typing import TYPE_CHECKING

from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, is_token_subtype

from treadle.frontends.terminal.style import blue, bold, cyan, dim, green, magenta, red, yellow

if TYPE_CHECKING:
    from pygments.lexer import Lexer

MAX_HIGHLIGHTED_CHARS = 4_000
SPANNING = (String, Comment.Multiline)
INKS = (
    (Comment, dim),
    (String, green),
    (Number, yellow),
    (Keyword, magenta),
    (Operator.Word, magenta),
    (Name.Function, blue),
    (Name.Class, blue),
    (Name.Tag, blue),
    (Name.Builtin, cyan),
    (Name.Decorator, cyan),
    (Generic.Inserted, green),
    (Generic.Deleted, red),
    (Generic.Subheading, cyan),
    (Generic.Heading, bold),
)


class Highlighter:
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
            painted.append(next((ink(new) for family, ink in INKS if is_token_subtype(kind, family)), new))
            self._open = source if any(is_token_subtype(kind, family) for family in SPANNING) else ""
        # A lexer may drop or alter text that it does not understand, and the code matters more than its colours.
        return "".join(painted) if position == len(source) else line


@lru_cache(64)
def _lexer(language: str) -> "Lexer":
    from pygments import lexers, util  # noqa: PLC0415

    try:
        return lexers.get_lexer_by_name(language)
    except util.ClassNotFound:
        return lexers.get_lexer_by_name("text")
