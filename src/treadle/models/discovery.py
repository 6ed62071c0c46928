"""Asks a server on this machine which models it has, and what window each really runs with."""

import re
from typing import Any

import msgspec

from treadle.base.config.settings import ModelSettings
from treadle.base.http import TransferFailed, Transport
from treadle.kernel.cancel import CancelToken
from treadle.models.endpoint import Endpoint
from treadle.models.http import route_to
from treadle.models.presets import PRESETS

TIMEOUT = 2
MAX_PAGE_BYTES = 8 << 20


class LocalServer:
    """A client for a server's own pages. It may be no model server at all, so an odd answer counts as none."""

    def __init__(self, endpoint: Endpoint, transport: Transport, key: str) -> None:
        self._endpoint, self._transport = endpoint, transport
        self._headers = ({"Authorization": f"Bearer {key}"} if key else {}) | endpoint.headers

    def models(self) -> list[str]:
        if self._endpoint.preset.api == "ollama":
            names = [_at(entry, "name") for entry in self._entries("/api/tags", "models")]
        else:
            names = [_at(entry, "id") for entry in self._entries("/v1/models", "data")]
        return [name for name in names if isinstance(name, str) and "embed" not in name.lower()]

    def facts(self, model: str) -> ModelSettings:
        if self._endpoint.preset.api == "ollama":
            return self._ollama(model)
        listed = next((entry for entry in self._entries("/v1/models", "data") if _at(entry, "id") == model), None)
        if window := _count(listed, "max_model_len"):  # vLLM
            return ModelSettings(window)
        if window := _count(page := self._ask("/props"), "default_generation_settings", "n_ctx"):  # llama.cpp
            return ModelSettings(window, images=_flag(page, "modalities", "vision"))
        if window := _count(listed, "meta", "n_ctx"):  # llama.cpp as a router, once the model is loaded
            return ModelSettings(window)
        for entry in self._entries("/api/v1/models", "models"):  # LM Studio
            if model in (_at(entry, "key"), _at(entry, "loaded_instances", 0, "id")):
                window = _count(entry, "loaded_instances", 0, "config", "context_length")
                return ModelSettings(window, images=_flag(entry, "capabilities", "vision"))
        return ModelSettings()

    def _ollama(self, model: str) -> ModelSettings:
        """An Ollama model's facts. Its window is the Modelfile's, or else as much as is cheap or already loaded."""
        shown = self._ask("/api/show", {"model": model})
        family = _at(shown, "model_info", "general.architecture")
        if not (most := _count(shown, "model_info", f"{family}.context_length")):
            return ModelSettings()
        running, names = self._entries("/api/ps", "models"), (model, f"{model}:latest")
        loaded = [_count(each, "context_length") or 0 for each in running if _at(each, "name") in names]
        chosen = re.search(r"^num_ctx\s+([1-9]\d*)", str(_at(shown, "parameters")), re.MULTILINE)
        window = min(most, int(chosen[1]) if chosen else max([PRESETS["ollama"].window, *loaded]))
        if not isinstance(abilities := _at(shown, "capabilities"), list):
            return ModelSettings(window)
        return ModelSettings(window, images="vision" in abilities, reasoning="thinking" in abilities)

    def _entries(self, path: str, key: str) -> list[Any]:
        return entries if isinstance(entries := _at(self._ask(path), key), list) else []

    def _ask(self, path: str, question: object = None) -> Any:
        url, body = self._endpoint.under("") + path, [msgspec.json.encode(question)] if question else []
        try:
            with self._transport.open(
                url, CancelToken(), body=body, headers=self._headers, timeout=TIMEOUT, options=route_to(self._endpoint)
            ) as response:
                return msgspec.json.decode(response.read(MAX_PAGE_BYTES))
        except (TransferFailed, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None


def _at(page: Any, *path: str | int) -> Any:
    try:
        for step in path:
            page = page[step]
    except (LookupError, TypeError):
        return None
    return page


def _count(page: Any, *path: str | int) -> int | None:
    return value if isinstance(value := _at(page, *path), int) and value > 0 else None


def _flag(page: Any, *path: str | int) -> bool | None:
    return value if isinstance(value := _at(page, *path), bool) else None
