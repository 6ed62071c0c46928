"""A thread's view of its MCP servers. Nothing here loads the SDK or starts a process before the first request."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from treadle.base.config.settings import McpServer
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError
from treadle.kernel.events import TurnFinished
from treadle.kernel.messages import Content
from treadle.kernel.tool import Tool
from treadle.kernel.turn import Turn
from treadle.runtime.redaction import Redaction
from treadle.runtime.thread import Feature, ThreadContext

if TYPE_CHECKING:
    from treadle.integrations.mcp.server import Server
    from treadle.integrations.mcp.tools import McpPrompt, ServerStatus

MOST_NAMED = 20


class Mcp(Feature):
    """The tools are always deferred, so a slow, changing or badly described server cannot disturb a request."""

    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._warned: set[str] = set()
        self._wanted = False
        """Whether anything has asked for the servers. Until then, even their modules stay unloaded."""
        self._of_project: dict[str, McpServer] = {}
        self._read_project()

    @property
    def configured(self) -> dict[str, McpServer]:
        """The servers of `.mcp.json`, and those of the settings, which win."""
        root = self.scope.root
        return root.feature(Mcp).configured if self.scope.parent else self._of_project | root.settings.mcp_servers

    def status(self, cancel: CancelToken | None = None, *, wait: float = 0) -> list[ServerStatus]:
        """How each server is doing, after up to `wait` seconds for those that are starting. It starts them."""
        self._read_project()
        self._declare_secrets()
        servers, deadline = self._servers(), time.monotonic() + wait
        for server in servers:
            server.start()
        return [server.wait(cancel or CancelToken(), deadline - time.monotonic()) for server in servers]

    def prompts(self) -> list[McpPrompt]:
        """The prompts of the servers that are ready."""
        return [prompt for status in self.status() for prompt in status.prompts]

    def prompt(
        self, server: str, name: str, arguments: Mapping[str, str] | None = None, cancel: CancelToken | None = None
    ) -> tuple[Content, ...]:
        """Have a server fill in one of its prompts. The text and images are for `Thread.send`."""
        from treadle.integrations.mcp.server import Caller

        caller = Caller(self.scope, cancel or CancelToken())
        found = self._named(server)
        return found.connection(caller.cancel).prompt(name, dict(arguments or {}), caller)

    def login(
        self, server: str, cancel: CancelToken | None = None, show: Callable[[str], object] | None = None
    ) -> ServerStatus:
        """Sign in to a server in the user's browser, and connect to it again. `show` is given the address."""
        return self._named(server).login(cancel or CancelToken(), show or (lambda _: None))

    def logout(self, server: str) -> None:
        """Forget a server's tokens."""
        self._named(server).logout()

    def instructions(self) -> str:
        names = [name for name, server in self.configured.items() if server.enabled][:MOST_NAMED]
        return f"find_tools also searches these MCP servers: {', '.join(names)}." if names and self._in_use() else ""

    def warm_up(self) -> None:
        if self.configured and self._in_use():
            self.status()

    def tools(self) -> Iterable[Tool]:
        return [tool for server in self._servers() for tool in server.tools.values()]

    def tool(self, name: str) -> Tool | None:
        servers = self._servers() if name.startswith("mcp__") else []
        known = (server.tools[name] for server in servers if name in server.tools)
        return next(known, None) or next(filter(None, (server.expected(name) for server in servers)), None)

    def before_turn(self, turn: Turn) -> None:
        self._declare_secrets()

    def before_step(self, turn: Turn) -> None:
        self._warn_of_servers()

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        self._warn_of_servers()
        return result

    def _warn_of_servers(self) -> None:
        for server in self._servers() if self._wanted and not self.scope.parent else ():
            for warning in server.warnings():
                self._warn_once(warning)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self.scope.warn(warning)

    def _declare_secrets(self) -> None:
        for server in self.configured.values():
            from treadle.base.config.mcp import secrets_of

            self.scope.feature(Redaction).add(secrets_of(server, self.scope.root.workspace))

    def _in_use(self) -> bool:
        return not self.scope.root.settings.restricted and bool(self.scope.toolbox.find("find_tools"))

    def _servers(self) -> list[Server]:
        if not (configured := self.configured) or self.scope.root.settings.restricted:
            return []
        from treadle.integrations.mcp.server import Servers

        root, self._wanted = self.scope.root, True
        shared, own = root.agent.service(Servers), root.settings.mcp_servers
        return [shared.get(name, config, root.workspace, name not in own) for name, config in configured.items()]

    def _named(self, name: str) -> Server:
        if not (server := next((server for server in self._servers() if server.name == name), None)):
            raise ConfigError(f"There is no MCP server `{name}`. `treadle mcp list` shows them.")
        return server

    def _read_project(self) -> None:
        """Until it has given servers, since the user may write or trust the file while the thread is open."""
        scope, workspace = self.scope, self.scope.agent.workspace
        if scope.parent or self._of_project or not (file := workspace / ".mcp.json").is_file():
            return
        from treadle.base.config.mcp import read_mcp_json
        from treadle.policy.trust import is_trusted

        try:
            self._of_project = read_mcp_json(file) if is_trusted(scope.folders, workspace) else {}
        except ConfigError as error:
            self._warn_once(f"{error} Its servers are not used.")
