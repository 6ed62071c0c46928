"""The life of one MCP server, as blocking calls. Its connection runs on a worker of its own, which loads the SDK."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from treadle.base.config.mcp import expanded, secrets_of
from treadle.base.config.settings import McpServer
from treadle.base.descriptors import StderrTail
from treadle.base.logs import mute_library_logs
from treadle.base.secrets import Redactor, secret_values
from treadle.integrations.mcp.tools import McpTool, ServerStatus, tool_name
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, ToolError, TreadleError
from treadle.kernel.messages import ToolResult
from treadle.kernel.provider import ToolSpec
from treadle.policy.trust import trusted_folder
from treadle.runtime.thread import AgentContext, ThreadContext
from treadle.runtime.tool import Call
from treadle.sandbox.process import Unconfined, scrubbed

if TYPE_CHECKING:
    from mcp.client import Transport

    from treadle.integrations.mcp.connection import Connection

MAX_STDERR_BYTES = 1 << 16
START_SECONDS = 120
"""Long enough for `npx` or `uvx` to download a server."""
GOODBYE_SECONDS = 1
"""How long a server that was ready may take to end by itself."""
IT_SAID = " It said: "
MAX_STDERR_CHARACTERS = 600


class Servers:
    """The servers of one agent. Threads with the same settings for a server share it."""

    def __init__(self, agent: AgentContext) -> None:
        mute_library_logs(own_process=agent.face != "library")
        self.agent = agent
        self.closing = CancelToken()
        self.launcher = Unconfined(agent.cwd)
        """Not the agent's own, which might close first, or be made anew by a server that starts as the agent closes."""
        self._servers: dict[tuple[str, bytes, Path], Server] = {}

    def get(self, name: str, config: McpServer, thread: ThreadContext, in_mcp_json: bool) -> Server:
        key = name, msgspec.json.encode(config), thread.workspace
        if key not in self._servers:
            project = thread.project.workspace if in_mcp_json or name in thread.project.settings.mcp_servers else None
            self._servers.setdefault(key, Server(name, config, thread.workspace, self, project))
        return self._servers[key]

    def close(self) -> None:
        """Waits only for servers that are ready. One that is starting has nothing to lose, and may be slow to stop."""
        ready = [server for server in self._servers.copy().values() if server.status.state == "ready"]
        self.closing.cancel()
        deadline = time.monotonic() + GOODBYE_SECONDS
        for server in ready:
            server.wait_for_end(server.live, CancelToken(), deadline - time.monotonic())
        self.launcher.close()


class Server:
    def __init__(self, name: str, config: McpServer, workspace: Path, shared: Servers, project: Path | None) -> None:
        self.name, self.config, self._agent = name, config, shared.agent
        self.status = ServerStatus(name, "starting" if config.enabled else "disabled")
        self.tools: dict[str, McpTool] = {}
        """They outlast a crash, so that the next call can start the server again."""
        self._workspace, self._shared, self._project = workspace, shared, project
        """`project` is the workspace whose own settings name the server, if one's do."""
        self.live: Connection | None = None
        self._started = self._kept_waiting = False
        self._changed = threading.Condition()

    def start(self, *, again: bool = False) -> None:
        """Start it in the background: once, or `again` if it has stopped."""
        with self._changed:
            stopped = again and self.status.state in ("failed", "needs_login")
            if self.config.enabled and (stopped or not self._started):
                self._started, self.status = True, ServerStatus(self.name, "starting")
                threading.Thread(target=self._work, name=f"mcp {self.name}", daemon=True).start()

    def wait(self, cancel: CancelToken, seconds: float) -> ServerStatus:
        """Its status, once it is past starting or the time is up. Below 0, it was up already; 0 only looks."""
        with cancel.holding(self._changed):
            settled = self._changed.wait_for(lambda: self.status.state != "starting" or cancel.cancelled, seconds)
            self._kept_waiting |= seconds != 0 and not settled
        cancel.check()
        return self.status

    def wait_for_end(self, ending: Connection | None, cancel: CancelToken, seconds: float) -> ServerStatus:
        """Its status, once that tells why the connection ended."""
        with cancel.holding(self._changed):
            self._changed.wait_for(lambda: not ending or self.live is not ending or cancel.cancelled, seconds)
        cancel.check()
        return self.status

    def connection(self, cancel: CancelToken) -> Connection:
        """The live connection. A server that has stopped gets another start."""
        self.start(again=True)
        status = self.wait(cancel, min(START_SECONDS, self.config.timeout))
        if status.state != "ready" or not self.live:
            raise ToolError(status.summary)
        return self.live

    def expected(self, name: str) -> McpTool | None:
        """A stand-in for a tool that it may turn out to have, so that a call need not wait for `find_tools`."""
        if self.status.state in ("ready", "disabled") or not name.startswith(tool_name(self.name, "")):
            return None
        spec = ToolSpec(name, f"A tool of the MCP server {self.name}.", {"type": "object"})
        return McpTool(self, spec, self._run_expected, read_only=False)

    def warnings(self) -> tuple[str, ...]:
        status = self.status
        troubled = status.state in ("failed", "needs_login") or (status.state == "starting" and self._kept_waiting)
        return (status.summary,) if troubled else status.warnings

    def login(self, cancel: CancelToken, show: Callable[[str], object]) -> ServerStatus:
        from treadle.integrations.mcp.transports import login

        login(self._remote(), self._agent, cancel, show)
        self.start(again=True)
        return self.wait(cancel, START_SECONDS)

    def logout(self) -> None:
        from treadle.integrations.mcp.transports import credentials, run_sign_in

        run_sign_in(credentials(self._remote(), self._agent.folders).delete_tokens(), self._agent, CancelToken())

    def publish(self, status: ServerStatus, tools: dict[str, McpTool] | None = None) -> None:
        with self._changed:
            self.tools, self.status = self.tools if tools is None else tools, status
            self._changed.notify_all()

    def _run_expected(self, connection: Connection, call: Call) -> ToolResult:
        if not (tool := self.tools.get(call.tool.name)):
            raise ToolError(f"The MCP server `{self.name}` has no such tool. Search with find_tools.")
        call.arguments = tool.validate(call.arguments)
        return tool.run(call)

    def _remote(self) -> McpServer:
        if not (config := expanded(self.config, self._workspace, self._agent.settings.env)).url:
            raise ConfigError(f"`{self.name}` is a local program. Only a server with a `url` has a sign-in.")
        return config

    def _work(self) -> None:
        try:
            self._shared.closing.check()
            trusted = self._project and trusted_folder(self._agent.folders, self._project, self._workspace)
            config = expanded(self.config, trusted or self._workspace, self._agent.settings.env)
            status = self._run_local(config) if config.command else self._run_remote(config)
        except BaseException as error:  # whatever happened, those who wait must hear of it
            problem = str(error) if isinstance(error, TreadleError | OSError) else repr(error)
            status = ServerStatus(self.name, "failed", problem)
        with self._changed:
            self.live = None
            self.publish(replace(status, problem=self._told(status.problem)))

    def _run_local(self, config: McpServer) -> ServerStatus:
        """Its process gets no secret of Treadle's environment, but those that `env` or `pass_env` names."""
        argv, env = [config.command or "", *config.args], scrubbed(self._agent.settings, confined=False) | config.env
        try:
            process = self._shared.launcher.spawn(argv, cwd=config.cwd or "", env=env, stdin=True, stderr=True)
        except OSError as error:
            hint = " Put its arguments in `args`." if " " in argv[0] else ""
            raise TreadleError(f"`{argv[0]}` cannot be run in {config.cwd}: {error.strerror}.{hint}") from None
        with process:
            assert process.stdin is not None and process.stderr is not None
            stderr = StderrTail(process.stderr, MAX_STDERR_BYTES)
            from treadle.integrations.mcp.transports import over_stdio  # the program starts up while the SDK loads

            status = self._serve(over_stdio(process.stdin, process.stdout))
            process.close_input()  # which tells a server to tidy up and exit; signals are for one that does not
            process.wait(timeout=GOODBYE_SECONDS)
        return replace(status, problem=status.problem + IT_SAID + said) if (said := stderr.text()) else status

    def _run_remote(self, config: McpServer) -> ServerStatus:
        from treadle.integrations.mcp.transports import Remote

        remote = Remote(config, self._agent)
        status = self._serve(remote.over_sse() if remote.prefers_sse else remote.over_http())
        if self.status.state != "starting" or not (refusal := remote.refusal):
            return status
        if refusal.status_code in (400, 404, 405):  # as a server refuses that has only the older transport
            older = self._serve(remote.over_sse())
            if self.status.state != "starting" or older.state == "needs_login":
                return older
        return replace(status, problem=f"{status.problem}{IT_SAID}HTTP {refusal.status_code} {refusal.reason_phrase}")

    def _serve(self, transport: Transport) -> ServerStatus:
        from treadle.integrations.mcp.connection import Connection

        self.live = Connection(self)
        return self.live.serve(transport, self._shared.closing)

    def _told(self, problem: str) -> str:
        """Servers echo their settings when they fail. The cut comes last, since half a secret is not recognised."""
        redactor = Redactor((*secret_values(os.environ), *secrets_of(self.config, self._workspace)))
        cause, joint, last_words = redactor.redact(problem).partition(IT_SAID)
        return cause + joint + last_words[-MAX_STDERR_CHARACTERS:]
