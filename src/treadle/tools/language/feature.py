"""The tools that ask a language server, and the report of problems that an edit brings. The client loads behind it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Annotated

from treadle.kernel.messages import Diff, ToolResult
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Proceed
from treadle.tools.files.changes import apply_changes, propose
from treadle.tools.files.files import Files

if TYPE_CHECKING:
    from treadle.tools.language.queries import Queries, ServerPool

Symbol = Annotated[str, "A name as it is written on that line"]


def _propose_rename(call: Call) -> list[Diff]:
    return propose(call.thread.feature(LanguageServers)._queries(call).rename, call)


class LanguageServers(Feature):
    def __init__(self, thread: ThreadContext, files: Files) -> None:
        super().__init__(thread)
        self._files = files
        self._pools: list[ServerPool] = []

    @tool(kind="read", reach="paths", read_only=True, deferred=True)
    def diagnostics(self, call: Call, path: str) -> str:
        """List the errors and warnings that the language server (LSP) finds in a file."""
        return self._queries(call).diagnostics(path)

    @tool(kind="search", reach="paths", read_only=True, deferred=True)
    def definition(self, call: Call, path: str, line: int, symbol: Symbol) -> str:
        """Find where a function, class or variable is defined, with the language server (LSP)."""
        return self._queries(call).locations("textDocument/definition", path, line, symbol)

    @tool(kind="search", reach="paths", read_only=True, deferred=True)
    def references(self, call: Call, path: str, line: int, symbol: Symbol) -> str:
        """Find all uses and callers of a function, class or variable, with the language server (LSP)."""
        context = {"includeDeclaration": True}
        return self._queries(call).locations("textDocument/references", path, line, symbol, context=context)

    @tool(kind="edit", reach="sandbox", deferred=True, propose=_propose_rename)
    def rename(self, call: Call, path: str, line: int, symbol: Symbol, new_name: str) -> ToolResult:
        """Rename a function, class or variable in every file that uses it, with the language server (LSP)."""
        plan = partial(self._queries(call).rename, path=path, line=line, symbol=symbol, new_name=new_name)
        return apply_changes(self._files, call, plan)

    def before_turn(self, turn: Turn) -> None:
        if self._pools:
            self._pools[0].expect_changes()

    @property
    def wraps_calls(self) -> bool:
        return bool(self.thread.settings.language_servers)

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        return self._queries(call).checked(proceed)

    def release(self) -> None:
        self.close()
        self._pools.clear()

    def close(self) -> None:
        if self._pools:
            self._pools[0].close()

    def _queries(self, call: Call) -> Queries:
        from treadle.tools.language.queries import Queries, ServerPool

        if not self._pools:
            self._pools.append(ServerPool(self._files))  # if two calls race, both use the first
        return Queries(call, self._pools[0])
