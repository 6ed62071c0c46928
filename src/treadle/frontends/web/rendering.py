"""Turns a thread's text into HTML. Whatever a model, a tool or a file wrote stays text, and loads nothing."""

import re
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pygments
from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup, escape
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name, get_lexer_for_filename
from pygments.util import ClassNotFound

from treadle.base.display import plain_text
from treadle.events import Diff
from treadle.frontends import phrases
from treadle.frontends.export import wording
from treadle.frontends.web import plots

STATIC = Path(__file__).with_name("static")
MAX_HIGHLIGHTED_CHARS = 50_000
LINE_KINDS = {"+": "added", "-": "removed", " ": "same"}


class DiffLine(NamedTuple):
    kind: str
    number: int
    """In the new file, or for a removed line in the old. 0 for a line that is in neither."""
    mark: str
    html: Markup


def highlighted(code: str, lexer: Lexer | None) -> Markup:
    """The code with colours, unless the lexer would drop or change any of it, as some do."""
    tokens = [*lexer.get_tokens(code)] if lexer and len(code) <= MAX_HIGHLIGHTED_CHARS else []
    if "".join(text for _, text in tokens) != code:
        return escape(code)
    return Markup(pygments.format(tokens, HtmlFormatter(nowrap=True)))


@lru_cache(256)
def _lexer(name: str, *, of_file: bool = False) -> Lexer | None:
    with suppress(ClassNotFound):
        return (get_lexer_for_filename if of_file else get_lexer_by_name)(name, stripnl=False)
    return None


def _fence(_: Any, tokens: Any, index: int, *__: Any) -> str:
    code = highlighted(tokens[index].content, _lexer(tokens[index].info.strip().partition(" ")[0]))
    return f'<pre tabindex="0"><code>{code}</code></pre>'


def _link_end(_: Any, tokens: Any, index: int, *__: Any) -> str:
    """A link is its words, and then its address as text."""
    opening = next(token for token in reversed(tokens[:index]) if token.type == "link_open")
    return "" if opening.markup == "autolink" else f' <span class="dim">({escape(opening.attrs["href"])})</span>'


_MARKDOWN = MarkdownIt("js-default").disable("image")
_MARKDOWN.add_render_rule("fence", _fence)
_MARKDOWN.add_render_rule("link_open", lambda *_: "")
_MARKDOWN.add_render_rule("link_close", _link_end)
_MARKDOWN.add_render_rule("th_open", lambda *_: "<th>")  # without the inline style, which the content policy forbids
_MARKDOWN.add_render_rule("td_open", lambda *_: "<td>")


@lru_cache(512)
def markdown(text: str) -> Markup:
    return Markup(plain_text(_MARKDOWN.render(text)))  # afterwards, since an entity can name a control character


def sentence(text: str) -> Markup:
    """One of Treadle's own messages, which puts names in backticks."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(plain_text(text))))


@lru_cache(256)
def diff_lines(diff: Diff) -> list[DiffLine]:
    head, *hunks = re.split(r"(?m)^(?=@@ -\d)", plain_text(diff.unified))
    notes = (
        line
        for line in head.splitlines()
        if not line.startswith(("diff ", "index ", "--- ", "+++ ", "new file mode 1006"))
    )
    lexer = _lexer(Path(diff.path).name, of_file=True) if len(diff.unified) <= MAX_HIGHLIGHTED_CHARS else None
    lines = [DiffLine("hunk", 0, "", escape(note)) for note in notes]
    return lines + [line for hunk in hunks for line in _hunk_lines(hunk, lexer)]


def _hunk_lines(hunk: str, lexer: Lexer | None) -> Iterator[DiffLine]:
    """Each side is highlighted whole, since a string or a comment can span lines."""
    heading, *lines = hunk.removesuffix("\n").split("\n")
    yield DiffLine("hunk", 0, "", escape(heading))
    sides = []
    for mark, first in zip("-+", re.findall(r"[-+](\d+)", heading + " -0 +0"), strict=False):
        code = "".join(f"{line[1:]}\n" for line in lines if line[:1] in (mark, " "))
        sides.append(enumerate(highlighted(code, lexer).split("\n"), int(first)))
    for line in lines:
        if kind := LINE_KINDS.get(line[:1]):
            *_, (number, html) = map(next, {"removed": sides[:1], "added": sides[1:], "same": sides}[kind])
            yield DiffLine(kind, number, line[0], Markup(html))
        else:
            yield DiffLine("hunk", 0, "", escape(line))


def document(template: str, **values: object) -> str:
    """A page that stands alone, with its styles in it."""
    return TEMPLATES.get_template(template).render(values, style=(STATIC / "thread.css").read_text())


def ago(moment: float) -> str:
    for unit, seconds in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if count := int(max(0, time.time() - moment) / seconds):
            return f"{phrases.counted(count, unit)} ago"
    return "just now"


TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: plain_text(value) if type(value) is str else value,
)
TEMPLATES.globals |= {"phrases": phrases, "wording": wording, "plots": plots}
TEMPLATES.filters |= {
    "markdown": markdown,
    "sentence": sentence,
    "diff_lines": diff_lines,
    "ago": ago,
    "counted": phrases.counted,
    "shortened": phrases.shortened,
    "base64": lambda data: b64encode(data).decode(),
    "home": partial(re.sub, f"^{re.escape(str(Path.home()))}(?=/|$)", "~"),
}
