"""The tools that ask a language server. Their work is loaded only when one of them runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from treadle.kernel.messages import Diff, ToolResult
from treadle.kernel.tool import Call
from treadle.runtime.function import tool
from treadle.tools.files.feature import Files
from treadle.tools.language.feature import LanguageServers

if TYPE_CHECKING:
    from treadle.tools.files.changes import Plan
    from treadle.tools.language.queries import Queries

Symbol = Annotated[str, "A name as it is written on that line"]


@tool(kind="read", read_only=True, deferred=True)
def diagnostics(call: Call, path: str) -> str:
    """List the errors and warnings that the language server (LSP) finds in a file."""
    return _queries(call).diagnostics(path)


@tool(kind="search", read_only=True, deferred=True)
def definition(call: Call, path: str, line: int, symbol: Symbol) -> str:
    """Find where a function, class or variable is defined, with the language server (LSP)."""
    return _queries(call).locations("textDocument/definition", path, line, symbol)


@tool(kind="search", read_only=True, deferred=True)
def references(call: Call, path: str, line: int, symbol: Symbol) -> str:
    """Find all uses and callers of a function, class or variable, with the language server (LSP)."""
    return _queries(call).locations("textDocument/references", path, line, symbol, context={"includeDeclaration": True})


def _propose_rename(call: Call) -> list[Diff]:
    from treadle.tools.files.changes import propose

    return propose(call, _renaming(call, **call.arguments))


@tool(kind="edit", deferred=True, propose=_propose_rename)
def rename(call: Call, path: str, line: int, symbol: Symbol, new_name: str) -> ToolResult:
    """Rename a function, class or variable in every file that uses it, with the language server (LSP)."""
    from treadle.tools.files.changes import apply_changes

    return apply_changes(call, _renaming(call, path, line, symbol, new_name))


def _renaming(call: Call, path: str, line: int, symbol: str, new_name: str) -> Plan:
    return lambda changes: _queries(call).rename(changes, path, line, symbol, new_name)


def _queries(call: Call) -> Queries:
    from treadle.tools.language.queries import Queries

    return Queries(call, Files.of(call).scope.feature(LanguageServers))
