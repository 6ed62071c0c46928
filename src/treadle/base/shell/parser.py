"""Parses a command line into the simple commands that it would run."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.shell.script import Command, Script, Unexpanded, after_options, is_standard

if TYPE_CHECKING:
    from tree_sitter import Node

_SHELLS = ("sh", "bash", "zsh", "dash", "ksh")
# The options of each that take the next word as their value.
_PREFIXES = {
    "!": "", "{": "", "builtin": "", "busybox": "", "command": "", "coproc": "", "nohup": "", "setsid": "",
    "doas": "-u -C",
    "env": "-a -u -C -P --argv0 --unset --chdir",
    "exec": "-a",
    "ionice": "-c -n --class --classdata",
    "nice": "-n --adjustment",
    "stdbuf": "-i -o -e --input --output --error",
    "sudo": "-a -c -g -h -p -r -t -u -C -D -R -T -U --auth-type --chdir --chroot --close-from --command-timeout "
            "--group --host --other-user --prompt --role --type --user",
    "time": "-f -o --format --output",
    "timeout": "-k -s --kill-after --signal",
    "watch": "-n -q --interval --equexit",
    "xargs": "-a -d -n -s -E -I -J -L -P -R -S --arg-file --delimiter --max-args --max-chars --max-procs "
             "--process-slot-var",
}  # fmt: skip
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")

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


class Wrapped(Struct, frozen=True):
    """What a command starts."""

    commands: tuple[Sequence[str], ...] = ()
    scripts: tuple[str, ...] = ()
    """Whole command lines, as `sh -c` takes."""
    assigned: tuple[str, ...] = ()
    reads_stdin: bool = False
    """Whether it runs its standard input as a script."""
    transparent: bool = True
    """Whether the wrapper adds no power of its own, so whatever allows the rest allows it."""


def unwrap(words: Sequence[str]) -> Wrapped | None:
    program, arguments = os.path.basename(words[0]), words[1:]
    if program in _SHELLS:
        found = _shell(arguments)
    elif program == "eval":
        found = Wrapped(scripts=(joined(after_options(arguments, ()), " "),))
    elif program in ("source", "."):
        found = _script_file(arguments)
    elif program == "trap" and len(operands := [word for word in arguments if word != "--"]) > 1:
        found = Wrapped(scripts=(operands[0],))
    elif program == "find":
        rest = iter(arguments)
        commands = (tuple(takewhile(lambda word: word not in (";", "+"), rest)) for at in rest if at in _FIND_ACTIONS)
        found = Wrapped(tuple(commands), transparent=False)
    else:
        found = _prefix(program, arguments) if program in _PREFIXES else None
    return replace(found, transparent=False) if found and not is_standard(words[0]) else found


def _shell(arguments: Sequence[str]) -> Wrapped | None:
    arguments = [f"-{word[1:]}" if word.startswith("+") else word for word in arguments]  # `+x` turns `-x` off
    valued = [word for word in arguments if re.fullmatch(r"-\w*[oO]\w*|--rcfile|--init-file", word)]
    operands = after_options(arguments, valued)
    options = arguments[: len(arguments) - len(operands)]
    letters = "".join(word for word in options if word.startswith("-") and not word.startswith("--"))
    if "c" in letters:
        return Wrapped(scripts=tuple(operands[:1]), transparent=not any(word.endswith("file") for word in options))
    if "s" in letters or not (operands or "--version" in options):
        return Wrapped(reads_stdin=True)
    return _script_file(operands)


def _script_file(operands: Sequence[str]) -> Wrapped | None:
    """The script, if the line itself supplies it. One in a file is a program like any other."""
    file = operands[0] if operands else ""
    if file.startswith("<("):
        return Wrapped(scripts=(Unexpanded(),))
    return Wrapped(reads_stdin=True) if file in ("/dev/stdin", "/dev/fd/0") else None


def _prefix(program: str, arguments: Sequence[str]) -> Wrapped | None:
    if program == "command" and arguments and arguments[0] in ("-v", "-V"):
        return None
    rest = after_options(arguments, _PREFIXES[program].split())
    for at, option in enumerate(arguments[: len(arguments) - len(rest)]):
        if program == "env" and (split := re.match(r"-[iv]*S|--split-string=?", option)):
            return Wrapped(scripts=(joined([option[split.end() :], *arguments[at + 1 :]], " "),), transparent=False)
    if program == "timeout":
        rest = rest[1:]  # the duration
    assignments = tuple(takewhile(lambda word: "=" in word, rest))
    if not (command := rest[len(assignments) :]):
        return None
    if program == "watch":
        return Wrapped(scripts=(joined(command, " "),))
    if program == "xargs":
        command = (*command, Unexpanded("$@"))
    names = tuple(word.partition("=")[0] for word in assignments)
    return Wrapped((command,), assigned=names, transparent=program not in ("sudo", "doas"))


def joined(words: Sequence[str], separator: str = "") -> str:
    """The words as one, which is `Unexpanded` if any of them is."""
    text = separator.join(words)
    return Unexpanded(text) if Unexpanded in map(type, words) else text


@lru_cache(maxsize=16)
def parse(line: str) -> Script:
    """The line's commands, seen through chains, pipes, substitutions, here-documents, `sh -c`, `env` and the like."""
    _Reader(script := Script()).read(line, depth=0)
    return script


class _Reader:
    """Walks the syntax tree of a line, and of each script inside it, and gathers what `Script` holds."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._folder = self._previous = "."
        self._pushed: list[str] = []
        self._budget = MAX_LINE_CHARS

    def read(self, line: str, depth: int) -> None:
        self._budget -= len(line)
        if depth > MAX_DEPTH or self._budget < 0:
            self._script.understood = False
            return
        root = _tree(source := _source_of(line))
        self._script.understood &= not root.has_error and "\0" not in line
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
        self._script.literal &= node.type in _LITERAL
        self._script.loops |= node.type in ("do_group", "function_definition")
        match node.type:
            case "redirected_statement":
                redirects.setdefault(_last_command(node).id, []).extend(children[1:])
            case "command":
                self._command([*children, *redirects.pop(node.id, ())], source, depth)
            case "declaration_command" | "unset_command":
                self._add([_word_of(child) for child in node.children], None, depth)
            case "variable_assignment" | "for_statement" if children:
                self._script.assigned.append(_text(children[0].text))
            case "file_redirect":
                self._redirect(node)
            case "command_substitution" if node.children[0].type != "$(":
                self._backticks(_text(node.text), depth)
                return ()
            case "heredoc_redirect" if not re.search(r"['\"\\]", _heredoc_part(node, "heredoc_start")):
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
                stdin = _heredoc_part(part, "heredoc_body")
        self._add(_words_of(words, source), stdin, depth)

    def _add(self, words: Sequence[str], stdin: str | None, depth: int) -> None:
        if not words or depth > MAX_DEPTH:
            self._script.understood &= not words
            return
        inner = unwrap(words) or Wrapped(transparent=False)
        if inner.reads_stdin:
            inner = replace(inner, scripts=(Unexpanded() if stdin is None else stdin,))
        self._script.commands.append(Command(tuple(words), self._folder, inner.transparent))
        self._script.assigned += inner.assigned
        self._script.understood &= not any(isinstance(word, Unexpanded) for word in (words[0], *inner.scripts))
        self._script.understood &= words[0] not in _RESERVED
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
            self._folder, self._script.understood = ".", False

    def _redirect(self, node: Node) -> None:
        operator = next((child.type for child in node.children if not child.is_named), "")
        file = _word_of(target) if (target := node.child_by_field_name("destination")) else "/dev/null"
        if not (file == "/dev/null" or (operator.endswith("&") and file.isdigit())):
            redirections = self._script.writes if ">" in operator else self._script.reads
            redirections.append(Command((operator, file), self._folder))

    def _unparsed(self, node: Node, depth: int) -> None:
        """Read the substitutions that the grammar misses in a here-document, a pattern or `${...}`."""
        text = node.text or b""
        seen = [child for child in node.named_children if child.type in ("command_substitution", "expansion", "string")]
        edges = [0, *(edge - node.start_byte for child in seen for edge in child.byte_range), len(text)]
        rest = b" ".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        self._backticks(_text(rest), depth)
        if b"$(" in (live := re.sub(rb"(?s)\\.", b"", rest)):
            self._script.understood = False
            self._read_apart('"' + _text(live[live.index(b"$(") :]).replace('"', "") + '"', depth)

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


def _heredoc_part(heredoc: Node, kind: str) -> str:
    return "".join(_text(child.text) for child in heredoc.children if child.type == kind)


def _source_of(line: str) -> bytes:
    """The line as the grammar must be given it, to split it where the shell does."""
    # It reads a line that starts with a backslash as more of the one before. `''` in front changes no word.
    line = line.replace("\n\\", "\n''\\")
    # It takes an escaped blank, and any rarer one, for a gap between words. They travel as private characters.
    masked = re.sub(r"\\[\\ \t]|[\r\v\f]", lambda found: found[0].translate(_MASKS), line)
    return masked.encode(errors="replace")


def _text(source: bytes | None) -> str:
    text = (source or b"").decode(errors="replace")
    return text if text.isascii() else text.translate({mask: blank for blank, mask in _MASKS.items()})


def _word_of(node: Node) -> str:
    text = _text(node.text)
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
