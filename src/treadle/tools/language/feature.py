"""Starts language servers when their files are first worked on, and reports the problems that an edit brings."""

from __future__ import annotations

import threading
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from treadle.base.access import SandboxUnavailable
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ToolError
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import ToolResult
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.runtime.confinement import Sandbox
from treadle.runtime.thread import Feature, ThreadContext

if TYPE_CHECKING:
    from treadle.tools.language.queries import Problems, Queries
    from treadle.tools.language.server import LspClient

MOST_STARTS = 3
MOST_CHECKED = 10
"""Of the files that one call changes."""


class LanguageServers(Feature):
    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self.lock = threading.RLock()
        """Calls that run together take turns, since each one changes what a server knows."""
        self._running: dict[str, LspClient] = {}
        self._starts: Counter[str] = Counter()
        self._failures: set[str] = set()

    def name_for(self, path: str) -> str | None:
        for name, settings in self.scope.settings.language_servers.items():
            if f".{path}".lower().endswith(tuple(f".{end.lstrip('*.').lower()}" for end in settings.extensions)):
                return name
        return None

    def server_for(self, path: str, cancel: CancelToken) -> LspClient:
        if not (name := self.name_for(path)):
            raise ToolError(f"No language server is configured for {path}. Use grep, or the project's own checks.")
        if name not in self._running or not self._running[name].alive:
            self._start(name, cancel)
        return self._running[name]

    def before_turn(self, turn: Turn) -> None:
        self._expect_changes()

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        traits = call.tool.traits
        paths = [path for path in call.paths if self.name_for(path)] if traits.kind == "edit" else []
        result = self._checked_edit(call, proceed, paths[:MOST_CHECKED]) if paths else proceed(call)
        # The files that were checked are open, so their servers have their text.
        if not traits.read_only and (traits.kind != "edit" or len(paths) > MOST_CHECKED):
            self._expect_changes()
        return result

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()

    def _expect_changes(self) -> None:
        for server in self._running.copy().values():
            server.watch.stale = True

    def _checked_edit(self, call: Call, proceed: Proceed, paths: list[str]) -> ToolResult:
        from treadle.tools.language.queries import Queries, new_problems

        queries = Queries(call, self)
        before = self._problems(queries, paths)
        result = proceed(call)
        if before is None or result.status != "success":
            return result
        news = new_problems(before, self._problems(queries, paths) or {})
        heading = "Problems, which may be older than this edit" if None in before.values() else "New problems"
        return replace(result, output=f"{result.output}\n\n{heading}:\n{news}") if news else result

    def _start(self, name: str, cancel: CancelToken) -> None:
        from treadle.tools.language.server import FileWatcher, LspClient

        if dead := self._running.pop(name, None):
            dead.close()
        if self._starts[name] >= MOST_STARTS:
            raise ToolError(f"The language server `{name}` keeps failing. Use grep, or the project's own checks.")
        self._starts[name] += 1
        settings, workspace = self.scope.settings.language_servers[name], self.scope.workspace
        watch = FileWatcher(workspace, lambda path: self.name_for(path) == name)
        try:
            command = [settings.command, *settings.args]
            process = self.scope.feature(Sandbox).spawn(command, cwd=workspace, stdin=True, stderr=True)
        except (OSError, SandboxUnavailable) as error:
            raise ToolError(f"The language server `{name}` cannot start: {error}") from None
        server = self._running[name] = LspClient(name, process, watch)
        try:
            server.initialize(str(workspace), cancel)
        except BaseException:
            self._starts[name] -= cancel.cancelled
            self._running.pop(name, None)
            server.close()
            raise

    def _problems(self, queries: Queries, paths: list[str]) -> Problems | None:
        """Neither a broken server nor a cancel may turn an edit that was made into a failure."""
        try:
            with suppress(Cancelled):
                return queries.problems(paths)
        except ToolError as error:
            if (message := str(error)) not in self._failures:
                self._failures.add(message)
                self.scope.warn(message)
        return None
