"""A thread's view of its MCP servers. Nothing here loads the SDK or starts a process before the first request."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from treadle.base.config.foreign.setup import UNKNOWN
from treadle.base.config.mcp import read_mcp_json, secrets_of
from treadle.base.config.settings import McpServer
from treadle.integrations.mcp.tools import Caller, McpPrompt, ServerStatus
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError
from treadle.kernel.events import TurnFinished
from treadle.kernel.messages import Content
from treadle.kernel.turn import Turn
from treadle.policy.trust import is_trusted
from treadle.runtime.feature import Feature
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Tool
from treadle.runtime.toolbox import Toolbox

if TYPE_CHECKING:
    from treadle.integrations.mcp.server import Server, Servers

MAX_NAMED_SERVERS = 20


class Mcp(Feature):
    """A thread's MCP servers. Their tools are never listed, so a slow or changing server cannot disturb a request."""

    def __init__(self, thread: ThreadContext, toolbox: Toolbox, parent: Mcp | None) -> None:
        super().__init__(thread)
        self._toolbox, self._parent = toolbox, parent
        self._wanted = False
        """Whether anything has asked for the servers. Until then, even their modules stay unloaded."""
        self._of_project: dict[str, McpServer] = {}
        self.unused: dict[str, bool] = {}
        """The keys of `.mcp.json` that have no effect, and whether the user must hear of each."""
        self._in_copy: Servers | None = None
        self._lock = threading.Lock()
        self._read_project()
        self._warn_of_refusals()

    @property
    def configured(self) -> dict[str, McpServer]:
        """The servers of `.mcp.json`, and those of the settings, which win, less any that a list forbids."""
        if self._parent:
            return self._parent.configured
        return {name: server for name, server in self.written().items() if not self.refusal(name, server)}

    def enabled(self) -> list[str]:
        """The names of those that are not switched off."""
        return [name for name, server in self.configured.items() if server.enabled]

    def status(self, cancel: CancelToken | None = None, *, wait: float = 0) -> list[ServerStatus]:
        """How each server is doing, after up to `wait` seconds for those that are starting. It starts them."""
        self._read_project()
        self._warn_of_refusals()
        self._declare_secrets()
        servers, deadline = self._servers(), time.monotonic() + wait
        for server in servers:
            server.start()
        return [server.wait(cancel or CancelToken(), wait and deadline - time.monotonic()) for server in servers]

    def prompts(self) -> list[McpPrompt]:
        """The prompts of the servers that are ready."""
        return [prompt for status in self.status() for prompt in status.prompts]

    def prompt(
        self, server: str, name: str, arguments: Mapping[str, str] | None = None, cancel: CancelToken | None = None
    ) -> tuple[Content, ...]:
        """Have a server fill in one of its prompts. The text and images are for `Thread.send`."""
        caller = Caller(self.thread, cancel or CancelToken())
        return self._named(server).connection(caller.cancel).prompt(name, dict(arguments or {}), caller)

    def login(
        self, server: str, cancel: CancelToken | None = None, show: Callable[[str], object] | None = None
    ) -> ServerStatus:
        """Sign in to a server in the user's browser, and connect to it again. `show` is given the address."""
        return self._named(server).login(cancel or CancelToken(), show or (lambda _: None))

    def logout(self, server: str) -> None:
        """Forget a server's tokens."""
        self._named(server).logout()

    def instructions(self) -> str:
        names = self.enabled()[:MAX_NAMED_SERVERS]
        return f"find_tools also searches these MCP servers: {', '.join(names)}." if names and self._in_use() else ""

    def warm_up(self) -> None:
        if self.configured and self._in_use() and not self._parent:
            self.status()

    def late_tools(self, name: str = "") -> Iterator[Tool]:
        servers = self._servers() if not name or name.startswith("mcp__") else []
        # Stand-ins are taken first, or a server that became ready in between would give neither.
        stand_ins = [tool for server in servers if (tool := server.expected(name))]
        for server in servers:
            yield from server.tools.values()
        yield from stand_ins

    def before_turn(self, turn: Turn) -> None:
        self._declare_secrets()

    def before_step(self, turn: Turn) -> None:
        if self._wanted and (self._in_copy or not self._parent):
            for warning in (warning for server in self._servers() for warning in server.warnings()):
                self.thread.warn_once(warning)

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        self.before_step(turn)
        return result

    def close(self) -> None:
        if self._in_copy:
            self._in_copy.close()

    def written(self) -> dict[str, McpServer]:
        """All the servers, with those that a list forbids."""
        return self._parent.written() if self._parent else self._of_project | self.thread.settings.mcp_servers

    def refusal(self, name: str, server: McpServer) -> str:
        """Why a server may not be used, if it may not."""
        agent, project = self.thread.agent, self.thread.project
        if not agent.managed.permits("mcp_servers", name):
            return agent.managed.refusal("mcp_servers", name)
        return project.setup.server_lists.refusal(name, server, project.workspace, agent.settings.env)

    def _warn_of_refusals(self) -> None:
        for name, server in self.written().items():
            if not self._parent and (refusal := self.refusal(name, server)):
                self.thread.warn_once(refusal)

    def _declare_secrets(self) -> None:
        for server in self.written().values():
            self.thread.secrets.add(secrets_of(server, self.thread.root.workspace))

    def _in_use(self) -> bool:
        return not self.thread.root.settings.restricted and self._toolbox.can_search

    def _servers(self) -> list[Server]:
        if not (configured := self.configured) or self.thread.root.settings.restricted:
            return []
        self._wanted, own = True, self.thread.root.settings.mcp_servers
        pool = self._pool()
        return [pool.get(name, config, self.thread, name not in own) for name, config in configured.items()]

    def _pool(self) -> Servers:
        """The agent's servers. A sub-agent in a copy has its own, since those would work on its parent's files."""
        from treadle.integrations.mcp.server import Servers

        if not self._parent:
            return self.thread.agent.service(Servers, self.thread.agent)
        if self._parent.thread.workspace == self.thread.workspace:
            return self._parent._pool()
        with self._lock:
            self._in_copy = self._in_copy or Servers(self.thread.agent)
            return self._in_copy

    def _named(self, name: str) -> Server:
        if not (server := next((server for server in self._servers() if server.name == name), None)):
            raise ConfigError(f"There is no MCP server `{name}`. `treadle mcp list` shows them.")
        return server

    def _read_project(self) -> None:
        """Read `.mcp.json`, until it has given servers: the user may write or trust it while the thread is open."""
        thread, workspace = self.thread, self.thread.project.workspace
        if thread.parent or self._of_project or not (file := workspace / ".mcp.json").is_file():
            return
        try:
            if is_trusted(thread.folders, workspace):
                self._of_project, self.unused = read_mcp_json(file)
        except ConfigError as error:
            self.thread.warn_once(f"{error} Its servers are not used.")
        if lost := ", ".join(filter(self.unused.get, self.unused)):
            thread.warn_once(f"Not used from {file}: {lost}, because {UNKNOWN}.")
