"""The Markdown within one line: emphasis, code and links."""

import re
from functools import cache
from typing import TYPE_CHECKING

from treadle.base.display import plain_text
from treadle.frontends.terminal.device.style import cyan, dim

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

LONGEST_MARKED_UP = 20_000
CODES = {"strong_open": 1, "strong_close": 22, "em_open": 3, "em_close": 23, "s_open": 9, "s_close": 29}


def inline(text: str) -> str:
    if len(text) > LONGEST_MARKED_UP or not re.search(r"[*_`\[\\~]", text):
        return text
    out: list[str] = []
    address, label = "", 0
    for token in parser().parseInline(text)[0].children or ():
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


@cache
def parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    return MarkdownIt("zero").enable(["backticks", "emphasis", "strikethrough", "link", "image", "escape"])
