"""The tools that ask a language server, and the report of problems that an edit brings. The client loads behind it."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from msgspec.structs import replace

from treadle.kernel.errors import Cancelled, ToolError
from treadle.kernel.messages import Diff, ToolResult
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Proceed
from treadle.tools.files.changes import Planner, apply_changes, propose
from treadle.tools.files.files import Files

if TYPE_CHECKING:
    from treadle.tools.language.queries import Problems, Queries, ServerPool

MAX_CHECKED_FILES = 10
Symbol = Annotated[str, "A name as it is written on that line"]


def _propose_rename(call: Call) -> list[Diff]:
    return propose(call, call.thread.feature(LanguageServers).renaming(call, **call.arguments))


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
        return self._queries(call).locations(
            "textDocument/references", path, line, symbol, context={"includeDeclaration": True}
        )

    @tool(kind="edit", reach="sandbox", deferred=True, propose=_propose_rename)
    def rename(self, call: Call, path: str, line: int, symbol: Symbol, new_name: str) -> ToolResult:
        """Rename a function, class or variable in every file that uses it, with the language server (LSP)."""
        return apply_changes(self._files, call, self.renaming(call, path, line, symbol, new_name))

    def renaming(self, call: Call, path: str, line: int, symbol: str, new_name: str) -> Planner:
        return lambda changes: self._queries(call).rename(changes, path, line, symbol, new_name)

    def before_turn(self, turn: Turn) -> None:
        if self._pools:
            self._pools[0].expect_changes()

    @property
    def wraps_calls(self) -> bool:
        return bool(self.thread.settings.language_servers)

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        traits, pool = call.tool.traits, self._pool
        paths = [path for path in call.paths if pool.name_for(path)] if traits.kind == "edit" else []
        result = self._checked_edit(call, proceed, paths[:MAX_CHECKED_FILES]) if paths else proceed(call)
        # The files that were checked are open, so their servers have their text.
        if not traits.read_only and (traits.kind != "edit" or len(paths) > MAX_CHECKED_FILES):
            pool.expect_changes()
        return result

    def close(self) -> None:
        if self._pools:
            self._pools[0].close()

    @property
    def _pool(self) -> ServerPool:
        from treadle.tools.language.queries import ServerPool

        if not self._pools:
            self._pools.append(ServerPool(self._files))  # if two calls race, both use the first
        return self._pools[0]

    def _queries(self, call: Call) -> Queries:
        from treadle.tools.language.queries import Queries

        return Queries(call, self._pool)

    def _checked_edit(self, call: Call, proceed: Proceed, paths: list[str]) -> ToolResult:
        from treadle.tools.language.queries import new_problems

        queries = self._queries(call)
        before = self._problems(queries, paths)
        result = proceed(call)
        if before is None or result.status != "success":
            return result
        news = new_problems(before, self._problems(queries, paths) or {})
        heading = "Problems, which may be older than this edit" if None in before.values() else "New problems"
        return replace(result, output=f"{result.output}\n\n{heading}:\n{news}") if news else result

    def _problems(self, queries: Queries, paths: list[str]) -> Problems | None:
        """The problems, or None: neither a broken server nor a cancel may turn a good edit into a failure."""
        try:
            with suppress(Cancelled):
                return queries.problems(paths)
        except ToolError as error:
            self.thread.warn_once(str(error))
        return None
