"""What one word of a command line means, once the shell has removed its quotes."""

from __future__ import annotations

import codecs
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

_MASKS = {blank: 0x10FF00 + blank for blank in b" \t\r\v\f"}


class Unexpanded(str):
    """A word with a variable, a substitution or a pattern, kept as written. Only the shell knows its value."""

    __slots__ = ()


def source_of(line: str) -> bytes:
    """The line as the grammar must be given it, to split it where the shell does."""
    # It reads a line that starts with a backslash as more of the one before. `''` in front changes no word.
    line = line.replace("\n\\", "\n''\\")
    # It takes an escaped blank, and any rarer one, for a gap between words. They travel as private characters.
    masked = re.sub(r"\\[\\ \t]|[\r\v\f]", lambda found: found[0].translate(_MASKS), line)
    return masked.encode(errors="replace")


def text_of(source: bytes | None) -> str:
    text = (source or b"").decode(errors="replace")
    return text if text.isascii() else text.translate({mask: blank for blank, mask in _MASKS.items()})


def word_of(node: Node) -> str:
    text = text_of(node.text)
    match node.type:
        case "raw_string":
            return text[1:-1]
        case "ansi_c_string":
            return _unescaped(text[2:-1])
        case "string":
            quoted = re.sub(r'\\([\\"$`])|\\\n', r"\1", text[text.find('"') + 1 : -1])
            plain = all(child.type == "string_content" for child in node.named_children)
            return quoted if plain else Unexpanded(quoted)
        case "concatenation" | "command_name" | "variable_assignment" | "translated_string":
            parts = [word_of(child) for child in node.children]
            braces = any(child.text == b"{" for child in node.children) and ("," in text or ".." in text)
            return (Unexpanded if braces or Unexpanded in map(type, parts) else str)("".join(parts))
        case _ if node.named_child_count and node.type != "number":
            return Unexpanded(text)
    bare = re.sub(r"(?s)\\\n|\\(.)", r"\1", text) if "\\" in text else text
    return Unexpanded(bare) if text != "[" and re.search(r"(?<!\\)[*?[$`]", text) else bare


def _unescaped(text: str) -> str:
    if re.search(r"\\[^abfnrtv\\'\"x0-7]|\\x(?![0-9a-fA-F]{2})|\\[4-7][0-7]{2}|\\$", text):
        return Unexpanded(text)  # an escape that Python reads differently
    return codecs.escape_decode(text.encode())[0].decode(errors="replace")
