"""The parts of the Language Server Protocol that Treadle reads. A column counts UTF-16 units."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from msgspec import Struct

from treadle.kernel.errors import ToolError
from treadle.tools.files.document import Replacement, with_newlines
from treadle.tools.files.matching import LineIndex

LANGUAGES = {
    "py": "python", "pyi": "python", "js": "javascript", "mjs": "javascript", "cjs": "javascript",
    "jsx": "javascriptreact", "ts": "typescript", "tsx": "typescriptreact", "rs": "rust", "rb": "ruby", "h": "c",
    "cc": "cpp", "cxx": "cpp", "hpp": "cpp", "cs": "csharp", "kt": "kotlin", "ex": "elixir", "exs": "elixir",
    "hs": "haskell", "sh": "shellscript", "md": "markdown", "yml": "yaml",
}  # fmt: skip
"""The languages whose name in the protocol is not their files' extension."""


class _CamelCase(Struct, frozen=True, rename="camel"):
    """A struct whose fields have the protocol's spelling in JSON."""


class Position(_CamelCase, frozen=True, order=True):
    line: int
    character: int

    @classmethod
    def after(cls, line: int, prefix: str) -> "Position":
        return cls(line, len(prefix.encode("utf-16-le")) // 2)

    def offset(self, text: str, index: LineIndex) -> int:
        if self.line >= len(index.lines):
            return len(text)
        prefix = index.lines[self.line].encode("utf-16-le", "surrogatepass")[: 2 * self.character]
        return index.offsets[self.line] + len(prefix.decode("utf-16-le", "surrogatepass"))


class Range(_CamelCase, frozen=True):
    start: Position
    end: Position


class SourceLocation(_CamelCase, frozen=True):
    uri: str
    range: Range


class Diagnostic(_CamelCase, frozen=True):
    range: Range
    message: str
    severity: int | None = None

    @property
    def level(self) -> str:
        """Its severity as a word, which is empty for a mere hint."""
        return {1: "error", 2: "warning"}.get(self.severity or 1, "")


class PublishedDiagnostics(_CamelCase, frozen=True):
    uri: str
    diagnostics: list[Diagnostic]
    version: int | None = None


class DiagnosticReport(_CamelCase, frozen=True):
    items: list[Diagnostic] = []


class TextEdit(_CamelCase, frozen=True):
    range: Range
    new_text: str


class Identifier(_CamelCase, frozen=True):
    uri: str


class DocumentChange(_CamelCase, frozen=True):
    """A change to one file. Without a `text_document`, it creates, moves or deletes a file."""

    text_document: Identifier | None = None
    edits: list[TextEdit] = []


class WorkspaceEdit(_CamelCase, frozen=True):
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
    index = LineIndex(text)
    return [
        Replacement(
            edit.range.start.offset(text, index), edit.range.end.offset(text, index), with_newlines(edit.new_text)
        )
        for edit in sorted(edits, key=lambda edit: (edit.range.start, edit.range.end))
    ]


def uri_of(path: str) -> str:
    return Path(path).as_uri()


def path_of(uri: str) -> str:
    return os.fsdecode(unquote_to_bytes(urlsplit(uri).path))


def extension_of(path: str) -> str:
    return os.path.basename(path).rpartition(".")[2].lower()
