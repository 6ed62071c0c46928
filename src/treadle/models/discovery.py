"""What a server says of its own models."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec

from treadle.base.config.settings import ModelSettings
from treadle.base.http import TransferFailed, Transport
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ProviderError
from treadle.models.accounts.account import Account
from treadle.models.catalogue import Listing, Rate
from treadle.models.endpoint import PRESETS
from treadle.models.http import route_to
from treadle.models.protocols.reader import Json, at, count, entries

DISCOVERY_SECONDS = 2
MAX_PAGE_BYTES = 8 << 20


class ModelServer:
    """A client for a server's own pages. It may be no model server at all, so an odd answer counts as none."""

    def __init__(self, account: Account, transport: Transport) -> None:
        self._account, self._endpoint, self._transport = account, account.endpoint, transport

    def models(self) -> list[str]:
        if self._endpoint.preset.api == "ollama":
            names = [at(entry, "name") for entry in entries(self._ask("/api/tags"), "models")]
        else:
            names = [at(entry, "id") for entry in self._listed]
        return [name for name in names if isinstance(name, str) and "embed" not in name.lower()]

    def facts(self, model: str) -> ModelSettings:
        if self._endpoint.preset.api == "ollama":
            return self._ollama(model)
        listed = next((entry for entry in self._listed if at(entry, "id") == model), None)
        if window := count(listed, "max_model_len"):  # vLLM
            return ModelSettings(window)
        if window := count(page := self._ask("/props"), "default_generation_settings", "n_ctx"):  # llama.cpp
            return ModelSettings(window, images=_flag(page, "modalities", "vision"))
        if window := count(listed, "meta", "n_ctx"):  # llama.cpp as a router, once the model is loaded
            return ModelSettings(window)
        for entry in entries(self._ask("/api/v1/models"), "models"):  # LM Studio
            if model in (at(entry, "key"), at(entry, "loaded_instances", 0, "id")):
                window = count(entry, "loaded_instances", 0, "config", "context_length")
                return ModelSettings(window or None, images=_flag(entry, "capabilities", "vision"))
        return ModelSettings()

    def listing(self, model: str) -> Listing | None:
        """What a hosted provider lists for a model. Most variants, such as `:nitro`, have no entry of their own."""
        by_name = {name: each for each in self._listed for name in (*_aliases(each), str(each.get("id")))}
        if not (entry := by_name.get(model) or by_name.get(model.partition(":")[0])):
            return None
        window = count(entry, "top_provider", "context_length") or count(entry, "context_length")
        names = (str(entry.get("name")), str(entry.get("id")), *_aliases(entry))
        return Listing(window or count(entry, "max_context_length") or None, _rates(entry.get("pricing")), names)

    @cached_property
    def _listed(self) -> list[Json]:
        return entries(self._ask("/v1/models"), "data")

    def _ollama(self, model: str) -> ModelSettings:
        """An Ollama model's facts. Its window is the Modelfile's, or else as much as is cheap or already loaded."""
        shown = self._ask("/api/show", {"model": model})
        family = at(shown, "model_info", "general.architecture")
        if not (most := count(shown, "model_info", f"{family}.context_length")):
            return ModelSettings()
        running, names = entries(self._ask("/api/ps"), "models"), (model, f"{model}:latest")
        loaded = [count(each, "context_length") for each in running if at(each, "name") in names]
        chosen = re.search(r"^num_ctx\s+([1-9]\d*)", str(at(shown, "parameters")), re.MULTILINE)
        window = min(most, int(chosen[1]) if chosen else max([PRESETS["ollama"].window, *loaded]))
        if not isinstance(abilities := at(shown, "capabilities"), list):
            return ModelSettings(window)
        return ModelSettings(window, images="vision" in abilities, reasoning="thinking" in abilities)

    def _ask(self, path: str, question: object = None) -> Any:
        url, body = self._endpoint.url_of(path, ""), msgspec.json.encode(question) if question else b""
        try:
            headers, route = self._account.headers(url, b"", cancel := CancelToken()), route_to(self._endpoint)
            with self._transport.open(
                url, cancel, body=body, headers=headers, timeout=DISCOVERY_SECONDS, options=route
            ) as response:
                return msgspec.json.decode(response.read(MAX_PAGE_BYTES))
        except (TransferFailed, ProviderError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None


def _flag(page: Any, *path: str) -> bool | None:
    return value if isinstance(value := at(page, *path), bool) else None


def _aliases(entry: Json) -> list[str]:
    return list(map(str, names)) if isinstance(names := entry.get("aliases"), list) else []


def _rates(pricing: Any) -> tuple[Rate, ...]:
    """OpenRouter's prices, which are text, in USD a token, and negative where they vary."""
    with suppress(LookupError, TypeError, ValueError):
        given, made = (float(pricing[kind]) * 1e6 for kind in ("prompt", "completion"))
        read, written = (float(pricing.get(f"input_cache_{kind}") or 0) * 1e6 or None for kind in ("read", "write"))
        if given >= 0 and made >= 0:
            return (Rate(given, made, read, written),)
    return ()
