"""A thread's language servers, each started when one of its files is first worked on."""

import threading
from collections import Counter

from treadle.base.access import SandboxUnavailable
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ToolError
from treadle.tools.files.files import Files
from treadle.tools.language.server import FileWatcher, LspClient

MAX_STARTS = 3


class ServerPool:
    def __init__(self, files: Files) -> None:
        self.files, self.thread = files, files.thread
        self.lock = threading.RLock()
        """Calls that run together take turns, since each one changes what a server knows."""
        self._running: dict[str, LspClient] = {}
        self._starts: Counter[str] = Counter()

    def name_for(self, path: str) -> str | None:
        for name, settings in self.thread.settings.language_servers.items():
            if f".{path}".lower().endswith(tuple(f".{end.lstrip('*.').lower()}" for end in settings.extensions)):
                return name
        return None

    def server_for(self, path: str, cancel: CancelToken) -> LspClient:
        if not (name := self.name_for(path)):
            raise ToolError(f"No language server is configured for {path}. Use grep, or the project's own checks.")
        if name not in self._running or not self._running[name].alive:
            self._start(name, cancel)
        return self._running[name]

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()

    def expect_changes(self) -> None:
        for server in self._running.copy().values():
            server.watch.stale = True

    def _start(self, name: str, cancel: CancelToken) -> None:
        if dead := self._running.pop(name, None):
            dead.close()
        if self._starts[name] >= MAX_STARTS:
            raise ToolError(f"The language server `{name}` keeps failing. Use grep, or the project's own checks.")
        self._starts[name] += 1
        settings, workspace = self.thread.settings.language_servers[name], self.thread.workspace
        watch = FileWatcher(workspace, lambda path: self.name_for(path) == name)
        try:
            command = [settings.command, *settings.args]
            process = self.files.sandbox.open().spawn(command, cwd=workspace, stdin=True, stderr=True)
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
