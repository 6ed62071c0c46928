"""The parts of the Language Server Protocol that Treadle reads. A column counts UTF-16 units."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from msgspec import Struct

from treadle.kernel.errors import ToolError
from treadle.tools.files.document import Lines, Replacement, with_newlines

LANGUAGES = {
    "py": "python", "pyi": "python", "js": "javascript", "mjs": "javascript", "cjs": "javascript",
    "jsx": "javascriptreact", "ts": "typescript", "tsx": "typescriptreact", "rs": "rust", "rb": "ruby", "h": "c",
    "cc": "cpp", "cxx": "cpp", "hpp": "cpp", "cs": "csharp", "kt": "kotlin", "ex": "elixir", "exs": "elixir",
    "hs": "haskell", "sh": "shellscript", "md": "markdown", "yml": "yaml",
}  # fmt: skip
"""The languages whose name in the protocol is not their files' extension."""


class Position(Struct, frozen=True, order=True):
    line: int
    character: int

    def offset(self, text: str, lines: Lines) -> int:
        if self.line >= len(lines):
            return len(text)
        prefix = lines[self.line].encode("utf-16-le", "surrogatepass")[: 2 * self.character]
        return lines.offsets[self.line] + len(prefix.decode("utf-16-le", "surrogatepass"))


class Range(Struct, frozen=True):
    start: Position
    end: Position


class SourceLocation(Struct, frozen=True):
    uri: str
    range: Range


class Diagnostic(Struct, frozen=True):
    range: Range
    message: str
    severity: int | None = None

    @property
    def level(self) -> str:
        """Its severity as a word, which is empty for a mere hint."""
        return {1: "error", 2: "warning"}.get(self.severity or 1, "")


class Published(Struct, frozen=True):
    uri: str
    diagnostics: list[Diagnostic]
    version: int | None = None


class DiagnosticReport(Struct, frozen=True):
    items: list[Diagnostic] = []


class TextEdit(Struct, frozen=True, rename="camel"):
    range: Range
    new_text: str


class Identifier(Struct, frozen=True):
    uri: str


class DocumentChange(Struct, frozen=True, rename="camel"):
    """A change to one file. Without a `text_document`, it creates, moves or deletes a file."""

    text_document: Identifier | None = None
    edits: list[TextEdit] = []


class WorkspaceEdit(Struct, frozen=True, rename="camel"):
    changes: dict[str, list[TextEdit]] | None = None
    document_changes: list[DocumentChange] | None = None

    def by_path(self) -> dict[str, list[TextEdit]]:
        if not self.document_changes:
            return {path_of(uri): edits for uri, edits in (self.changes or {}).items()}
        found: dict[str, list[TextEdit]] = {}
        for change in self.document_changes:
            if not change.text_document:
                raise ToolError("This rename would move files. Move them yourself, and edit what refers to them.")
            found.setdefault(path_of(change.text_document.uri), []).extend(change.edits)
        return found


def as_replacements(text: str, edits: Sequence[TextEdit]) -> list[Replacement]:
    lines, ordered = Lines(text), sorted(edits, key=lambda edit: (edit.range.start, edit.range.end))
    spans = ((it.range.start.offset(text, lines), it.range.end.offset(text, lines), it.new_text) for it in ordered)
    return [Replacement(start, end, with_newlines(new)) for start, end, new in spans]


def uri_of(path: str) -> str:
    return Path(path).as_uri()


def path_of(uri: str) -> str:
    return os.fsdecode(unquote_to_bytes(urlsplit(uri).path))
