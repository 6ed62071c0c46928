"""Turns a model's name into a `Model`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.kernel.errors import ConfigError
from treadle.kernel.provider import Model

if TYPE_CHECKING:
    from treadle.agent import Agent


class Models:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def resolve(self, name: str | None) -> Model:
        """UNBUILT beyond the user's own providers. It is called several times a step, so it must cache."""
        prefix, _, model = (name or "").partition("/")
        if not name or prefix not in self._agent.custom_providers:
            raise ConfigError(f"Unknown model {name}.")
        section = self._agent.settings.providers.get(prefix)
        known = section.models.get(model) if section else None
        return Model(name, self._agent.custom_providers[prefix], (known and known.context_window) or 128_000)

    def close(self) -> None:
        pass
