"""A project's own hooks and servers run outside the sandbox, from files that can change while Treadle runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.config.layers import file_layer, layered
from treadle.config.settings import Settings
from treadle.kernel.errors import ConfigError
from treadle.policy.trust import is_trusted

if TYPE_CHECKING:
    from treadle.agent import Agent


class ProjectSettings:
    """Which of an agent's settings came from its project. Make it before the first call can change anything."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        file = agent.workspace / ".treadle/config.toml"
        trusted = file.is_file() and is_trusted(agent.folders, agent.workspace)
        self.settings = layered(Settings(), file_layer(file)) if trusted else Settings()

    def check_trust(self) -> None:
        """Call this each time before one of the project's commands starts."""
        if not is_trusted(self._agent.folders, self._agent.workspace):
            raise ConfigError("The project's settings or scripts have changed. Look them over, and run: treadle trust")

    def close(self) -> None:
        pass
