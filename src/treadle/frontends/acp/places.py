"""Sessions in one folder, with the same settings and MCP servers, share an agent and so its processes."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from treadle import Agent, ConfigError, McpServer
from treadle.frontends.acp.schema import ClientServer, Place


class SharedAgent:
    def __init__(self, agent: Agent, place: Place) -> None:
        self.agent = agent
        self.users = 0
        servers = {
            server.name: _as_setting(server)
            for server in place.mcp_servers or ()
            if server.name not in agent.settings.mcp_servers  # merged, one's keys would go to the other
        }
        roots = [str(absolute(folder)) for folder in place.additional_directories or ()]
        self.settings: dict[str, Any] = {"mcp_servers": servers, "writable_roots": roots}
        """What the client adds to each thread."""
        self._models: list[str] = []
        self._keys: dict[str, str] = {}
        self._finding = threading.Lock()

    @property
    def identity(self) -> object:
        return self.agent.cwd, self.agent.settings, self.settings

    @property
    def models(self) -> list[str]:
        """The usable models. Finding them is slow, so it is done again only after a login."""
        with self._finding:
            if (keys := self.agent.models.keys.stored()) != self._keys or not self._models:
                self._keys, self._models = keys, self.agent.models.usable(every=True)
            return self._models


class AgentPool:
    def __init__(self, make_agent: Callable[[Path], Agent]) -> None:
        self._make_agent = make_agent
        self._open: list[SharedAgent] = []
        self._lock = threading.Lock()

    def enter(self, place: Place) -> SharedAgent:
        """The agent for a place. Settings are read each time, so that a change needs no restart of the editor."""
        fresh = SharedAgent(self._make_agent(absolute(place.cwd)), place)
        with self._lock:
            if not (found := next((each for each in self._open if each.identity == fresh.identity), None)):
                self._open.append(found := fresh)
            found.users += 1
        if found is not fresh:
            fresh.agent.close()
        return found

    def leave(self, shared_agent: SharedAgent) -> None:
        with self._lock:
            shared_agent.users -= 1
            if shared_agent.users:
                return
            self._open = [each for each in self._open if each is not shared_agent]
        shared_agent.agent.close()

    def close(self) -> None:
        for shared_agent in self._open:
            shared_agent.agent.close()


def absolute(path: str) -> Path:
    if not path.startswith("/") or "\0" in path:
        raise ConfigError(f"{path!r:.200} is not an absolute path.")
    return Path(path).resolve()


def _as_setting(server: ClientServer) -> McpServer:
    env, headers = ({pair.name: pair.value for pair in pairs or ()} for pairs in (server.env, server.headers))
    transport: Literal["sse", "http"] | None = "sse" if server.type == "sse" else "http" if server.url else None
    return McpServer(server.command, server.args or (), env, url=server.url, headers=headers, transport=transport)
