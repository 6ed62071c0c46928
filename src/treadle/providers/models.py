"""Turns a model's name into a `Model`."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING

from treadle.config.settings import ModelSettings, ProviderSettings
from treadle.kernel.errors import ConfigError
from treadle.kernel.provider import Model
from treadle.providers.keys import Keys

if TYPE_CHECKING:
    from treadle.agent import Agent
    from treadle.providers.transport import Transport


class Models:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.keys = Keys(agent.folders)
        self._resolved: dict[str | None, Model] = {}

    @cached_property
    def transport(self) -> Transport:
        from treadle.providers.transport import Transport

        return Transport()

    def resolve(self, name: str | None) -> Model:
        if name not in self._resolved:
            self._resolved[name] = self._build(name or "")
        return self._resolved[name]

    def _build(self, name: str) -> Model:
        prefix, _, model = name.partition("/")
        section = self._agent.settings.providers.get(prefix, ProviderSettings())
        facts = section.models.get(model, ModelSettings())
        if not (provider := self._agent.custom_providers.get(prefix)):
            from treadle.providers.endpoint import Endpoint
            from treadle.providers.http import HttpProvider

            if not model:
                raise ConfigError(f"Unknown model {name}.")
            endpoint = Endpoint.named(prefix, section)
            key = next(filter(None, map(os.environ.get, endpoint.preset.keys)), "")
            provider = HttpProvider(endpoint, model, facts, self.transport, lambda: key)
        window = facts.context_window or 128_000
        return Model(name, provider, window, facts.max_output, facts.images is not False, bool(facts.patches))

    def close(self) -> None:
        if "transport" in vars(self):
            self.transport.close()
