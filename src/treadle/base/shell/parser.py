"""Parses a command line into the simple commands that it would run."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.shell.words import Unexpanded, Wrapped, joined, unwrap

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_LINE_CHARS = 200_000
MAX_FOLDER_CHARS = 1000
MAX_DEPTH = 12
"""How many wrappers, such as `sh -c` and `env`, are seen through."""
_NOT_WORDS = ("variable_assignment", "file_redirect", "herestring_redirect", "heredoc_redirect", "comment")
_LITERAL = frozenset((
    "program", "list", "pipeline", "command", "command_name", "word", "number", "string", "string_content",
    "raw_string", "concatenation", "redirected_statement", "file_redirect", "file_descriptor", "comment",
))  # fmt: skip
_RESERVED = ("{", "}", "!", "do", "done", "then", "else", "fi", "esac", "alias")
"""Names of commands which show that the grammar has lost its way, or that names no longer mean much."""
_MASKS = {blank: 0x10FF00 + blank for blank in b" \t\r\v\f"}
_HIDDEN_BACKTICKS = r"(?s)\\.|`((?:\\.|[^\\`])*)`"


class Command(Struct, frozen=True):
    """One simple command, with its quotes removed. A word that the shell will still expand is `Unexpanded`."""

    words: tuple[str, ...]
    folder: str = "."
    """Where it runs if each earlier `cd` succeeds, from where the line starts."""
    wrapper: bool = False
    """Whether it only starts other commands of the script, as `env` and `sh -c` do."""

    @property
    def program(self) -> str:
        return self.words[0].rpartition("/")[2]

    def path(self, word: str, cwd: Path) -> Path:
        """What one of its words names as a path, when the line starts in `cwd`."""
        return path_of(word, path_of(self.folder, cwd))


class Script(Struct, frozen=True):
    commands: tuple[Command, ...]
    writes: tuple[Command, ...] = ()
    """Each redirection into a file, as the operator and the file: `(">>", "log")`."""
    assigned: tuple[str, ...] = ()
    """The variables that it sets."""
    understood: bool = True
    """False if it may run something that `commands` lacks."""
    reads: tuple[Command, ...] = ()
    """Each redirection from a file."""
    literal: bool = False
    """Whether it is only chains and pipes of plain words. Anything richer can run text, such as arithmetic."""


@lru_cache(maxsize=16)
def parse(line: str) -> Script:
    """The line's commands, seen through chains, pipes, substitutions, here-documents, `sh -c`, `env` and the like."""
    reader = _Reader()
    reader.read(line, depth=0)
    commands, writes, reads = tuple(reader.commands), tuple(reader.writes), tuple(reader.reads)
    return Script(commands, writes, tuple(reader.assigned), reader.understood, reads, reader.literal)


def path_of(word: str, folder: Path) -> Path:
    """What a word names as a path, with `~`, `$HOME` and `$PWD` expanded."""
    if word in ("", "."):
        return folder
    word = re.sub(r"^\$(PWD\b|\{PWD\})", ".", word.replace("\0", ""))
    word = re.sub(r"^\$(HOME\b|\{HOME(:?[-?=][^}]*)?\})", "~", word)
    return Path(os.path.normpath(os.path.join(folder, os.path.expanduser(word))))


class _Reader:
    """Walks the syntax tree of a line, and of each script inside it, and gathers what `Script` holds."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.writes: list[Command] = []
        self.assigned: list[str] = []
        self.reads: list[Command] = []
        self.understood = self.literal = True
        self._folder = self._previous = "."
        self._pushed: list[str] = []
        self._budget = MAX_LINE_CHARS

    def read(self, line: str, depth: int) -> None:
        self._budget -= len(line)
        if depth > MAX_DEPTH or self._budget < 0:
            self.understood = False
            return
        root = _tree(source := _source_of(line))
        self.understood &= not root.has_error and "\0" not in line
        redirects: dict[int, list[Node]] = {}
        pending: list[Node | str] = [root]
        while pending:
            if isinstance(node := pending.pop(), str):
                self._folder = node
                continue
            if node.type in ("subshell", "command_substitution"):
                pending.append(self._folder)  # a `cd` inside ends with it
            pending += reversed(self._visit(node, source, redirects, depth))

    def _visit(self, node: Node, source: bytes, redirects: dict[int, list[Node]], depth: int) -> Sequence[Node]:
        """Note what a node does, and return the children that remain to be read."""
        children = node.named_children
        self.literal &= node.type in _LITERAL
        match node.type:
            case "redirected_statement":
                redirects.setdefault(_last_command(node).id, []).extend(children[1:])
            case "command":
                self._command([*children, *redirects.pop(node.id, ())], source, depth)
            case "declaration_command" | "unset_command":
                self._add([_word_of(child) for child in node.children], None, depth)
            case "variable_assignment" | "for_statement" if children:
                self.assigned.append(_text(children[0]))
            case "file_redirect":
                self._redirect(node)
            case "command_substitution" if node.children[0].type != "$(":
                self._backticks(_text(node), depth)
                return ()
            case "heredoc_redirect" if not _is_quoted(node):
                for body in (child for child in children if child.type == "heredoc_body"):
                    self._unparsed(body, depth)
            case "expansion" | "regex" | "extglob_pattern":
                self._unparsed(node, depth)
        return children

    def _command(self, parts: Iterable[Node], source: bytes, depth: int) -> None:
        words, stdin = [], None
        for part in parts:
            if part.type not in _NOT_WORDS:
                words.append(part)
            elif part.type == "file_redirect":
                words += part.children_by_field_name("destination")[1:]  # the grammar takes `a > f b` for two files
            elif part.type == "herestring_redirect":
                stdin = _word_of(part.children[-1])
            elif part.type == "heredoc_redirect":
                words += part.children_by_field_name("argument")
                stdin = "".join(_text(child) for child in part.children if child.type == "heredoc_body")
        self._add(_words_of(words, source), stdin, depth)

    def _add(self, words: Sequence[str], stdin: str | None, depth: int) -> None:
        if not words or depth > MAX_DEPTH:
            self.understood &= not words
            return
        inner = unwrap(words) or Wrapped(transparent=False)
        if inner.reads_stdin:
            inner = replace(inner, scripts=(Unexpanded() if stdin is None else stdin,))
        self.commands.append(Command(tuple(words), self._folder, inner.transparent))
        self.assigned += inner.assigned
        self.understood &= not any(isinstance(word, Unexpanded) for word in (words[0], *inner.scripts))
        self.understood &= words[0] not in _RESERVED
        if words[0] in ("cd", "pushd", "popd"):
            self._change_folder(words)
        for command in inner.commands:
            self._add(command, stdin, depth + 1)
        for script in inner.scripts:
            self._read_apart(script, depth)

    def _change_folder(self, words: Sequence[str]) -> None:
        here = self._folder
        target = next((word for word in words[1:] if word == "-" or not word.startswith("-")), "~")
        if words[0] == "popd":
            self._folder = self._pushed.pop() if self._pushed else here
        elif target in ("-", "$OLDPWD"):
            self._folder = self._previous
        else:
            self._folder = target if target.startswith(("~", "$")) else os.path.join(here, target)
        if words[0] == "pushd":
            self._pushed.append(here)
        self._previous = here
        if len(self._folder) > MAX_FOLDER_CHARS:
            self._folder, self.understood = ".", False

    def _redirect(self, node: Node) -> None:
        operator = next((child.type for child in node.children if not child.is_named), "")
        if target := node.child_by_field_name("destination"):
            file = _word_of(target)
            if not (file == "/dev/null" or (operator.endswith("&") and file.isdigit())):
                (self.writes if ">" in operator else self.reads).append(Command((operator, file), self._folder))

    def _unparsed(self, node: Node, depth: int) -> None:
        """Read the substitutions that the grammar misses in a here-document, a pattern or `${...}`."""
        text = node.text or b""
        seen = [child for child in node.named_children if child.type in ("command_substitution", "expansion", "string")]
        edges = [0, *(edge - node.start_byte for child in seen for edge in child.byte_range), len(text)]
        rest = b" ".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        self._backticks(_text_of(rest), depth)
        if b"$(" in (live := re.sub(rb"(?s)\\.", b"", rest)):
            self.understood = False
            self._read_apart('"' + _text_of(live[live.index(b"$(") :]).replace('"', "") + '"', depth)

    def _backticks(self, text: str, depth: int) -> None:
        for found in re.finditer(_HIDDEN_BACKTICKS, text):
            if found[1]:
                self._read_apart(re.sub(r"\\([\\`$])", r"\1", found[1]), depth)

    def _read_apart(self, script: str, depth: int) -> None:
        """Read a script that runs in a shell of its own, so that a `cd` in it does not last."""
        folder = self._folder
        self.read(script, depth + 1)
        self._folder = folder


def _tree(source: bytes) -> Node:
    import tree_sitter_bash  # noqa: PLC0415
    from tree_sitter import Language, Parser  # noqa: PLC0415

    return Parser(Language(tree_sitter_bash.language())).parse(source).root_node


def _words_of(nodes: Sequence[Node], source: bytes) -> list[str]:
    """The words of the nodes, joined again where the grammar, unlike the shell, splits at a line continuation."""
    words: list[str] = []
    for before, node in zip((None, *nodes), nodes, strict=False):
        word = _word_of(node)
        if before and not source[before.end_byte : node.start_byte].replace(b"\\\n", b""):
            word = joined((words.pop(), word))
        words.append(word)
    return words[1:] if words[:1] == [""] else words


def _last_command(node: Node) -> Node:
    """The command that a redirection belongs to. The grammar hangs it on the whole of `a && b > f`."""
    node = node.named_children[0]
    while node.type in ("list", "pipeline", "negated_command") and node.named_children:
        node = node.named_children[-1]
    return node


def _is_quoted(heredoc: Node) -> bool:
    start = "".join(_text(child) for child in heredoc.children if child.type == "heredoc_start")
    return any(mark in start for mark in "'\"\\")


def _text(node: Node) -> str:
    return _text_of(node.text)


def _source_of(line: str) -> bytes:
    """The line as the grammar must be given it, to split it where the shell does."""
    # It reads a line that starts with a backslash as more of the one before. `''` in front changes no word.
    line = line.replace("\n\\", "\n''\\")
    # It takes an escaped blank, and any rarer one, for a gap between words. They travel as private characters.
    masked = re.sub(r"\\[\\ \t]|[\r\v\f]", lambda found: found[0].translate(_MASKS), line)
    return masked.encode(errors="replace")


def _text_of(source: bytes | None) -> str:
    text = (source or b"").decode(errors="replace")
    return text if text.isascii() else text.translate({mask: blank for blank, mask in _MASKS.items()})


def _word_of(node: Node) -> str:
    text = _text_of(node.text)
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
            parts = [_word_of(child) for child in node.children]
            braces = any(child.text == b"{" for child in node.children) and ("," in text or ".." in text)
            return Unexpanded("".join(parts)) if braces else joined(parts)
        case _ if node.named_child_count and node.type != "number":
            return Unexpanded(text)
    bare = re.sub(r"(?s)\\\n|\\(.)", r"\1", text) if "\\" in text else text
    return Unexpanded(bare) if text != "[" and re.search(r"(?<!\\)[*?[$`]", text) else bare


def _unescaped(text: str) -> str:
    if re.search(r"\\[^abfnrtv\\'\"x0-7]|\\x(?![0-9a-fA-F]{2})|\\[4-7][0-7]{2}|\\$", text):
        return Unexpanded(text)  # an escape that Python reads differently
    return codecs.escape_decode(text.encode())[0].decode(errors="replace")
