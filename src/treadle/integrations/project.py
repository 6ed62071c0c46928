"""A project's own hooks and servers run outside the sandbox, from files that can change while Treadle runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from treadle.base.config.layers import layered
from treadle.base.config.settings import Settings
from treadle.kernel.errors import ConfigError
from treadle.policy.trust import is_trusted, needs_trust

if TYPE_CHECKING:
    from treadle.api.agent import Agent


def project_settings(agent: Agent) -> Settings:
    return layered(Settings(), agent.project_layer)


def trusted_folder(agent: Agent, workspace: Path) -> Path:
    """Where one of the project's commands may start now: in a copy only while its scripts are the trusted ones."""
    if not is_trusted(agent.folders, agent.workspace):
        raise ConfigError("The project's settings or scripts have changed. Look them over, and run: treadle trust")
    return (
        workspace
        if workspace == agent.workspace or _scripts(workspace) == _scripts(agent.workspace)
        else agent.workspace
    )


def _scripts(workspace: Path) -> dict[Path, bytes]:
    return {file.relative_to(workspace): file.read_bytes() for file in needs_trust(workspace)}
