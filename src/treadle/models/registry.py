"""The registry: turns a model's name into a `Model`, and knows which models can be used."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from copy import copy
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.config.folders import Folders
from treadle.base.config.managed import ManagedSettings
from treadle.base.config.settings import ModelSettings, ProviderSettings, Settings
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError
from treadle.kernel.provider import Chunk, Model, Provider, ReplyEnd, Request
from treadle.models import catalogue, local
from treadle.models.accounts import clouds
from treadle.models.accounts.account import Account
from treadle.models.accounts.keys import Keys, is_key
from treadle.models.catalogue import FREE, CatalogueEntry, Rate, combined, rate_for
from treadle.models.endpoint import ALIASES, PRESETS, UNKNOWN_WINDOW, Endpoint
from treadle.models.local.source import sources_of

if TYPE_CHECKING:
    from treadle.base.http import Transport
    from treadle.models.accounts.chatgpt import ChatGpt
    from treadle.models.discovery import ModelServer


class Cooldown:
    """When each model may next be asked. Agents share one through `cooldown=`. Any worker may use it."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def hold(self, model: str, seconds: float) -> None:
        self._until[model] = max(self._until.get(model, 0), time.monotonic() + seconds)

    def left(self, model: str) -> float:
        return max(0, self._until.get(model, 0) - time.monotonic())


class NoModel(ConfigError):
    """The error when no model is set, and there is not exactly one. A front end that can ask offers `choices`."""

    def __init__(self, choices: list[str]) -> None:
        self.choices = choices
        if choices:
            flags = "".join(f"\n  --model {choice}" for choice in choices)
            super().__init__(
                f"No model is set, and several can be used. Pass one, or set `model` in config.toml:{flags}"
            )
        else:
            variables = ", ".join(each.keys[0] for each in PRESETS.values() if not (each.local or each.account))
            super().__init__(
                f"No model is set, and none was found. Run `treadle login`, set a key ({variables}), or start Ollama, "
                "LM Studio, llama.cpp or vLLM. Then pass --model PROVIDER/MODEL if there is more than one. "
                "With the `local` extra, --model local fetches a small model and runs it on this machine."
            )


class ModelCard(Struct, frozen=True):
    id: str
    window: int
    images: bool
    reasoning: bool | None
    input_price: float | None
    output_price: float | None
    """USD for a million tokens."""


class _ResolvedModel:
    """A model with its facts and prices. If it has prices, this stands in for its provider, to add them up."""

    def __init__(
        self, base: Model, facts: ModelSettings, entry: CatalogueEntry | None = None, *, takes_limit: bool = True
    ) -> None:
        self.facts, self._provider, self.takes_limit = facts, base.provider, takes_limit
        self.rates = catalogue.overridden(entry.rates if entry else (), facts)
        self.model = replace(
            base,
            provider=self if self.rates else base.provider,
            window=facts.context_window or (entry and entry.window) or base.window,
            max_output=facts.max_output,
            images=facts.images is not False,
            patches=bool(facts.patches),
            price_step=min((rate.above for rate in self.rates if rate.above), default=None),
        )
        if facts.cache_seconds:
            self.model = replace(self.model, cache_seconds=facts.cache_seconds, long_cache_seconds=None)

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        """The provider's reply, with the cost added to its usage, unless it reports its own, or counts nothing."""
        with closing(self._provider.stream(request, cancel)) as chunks:
            for chunk in chunks:
                if isinstance(chunk, ReplyEnd) and (usage := chunk.usage).cost is None and usage.total_tokens:
                    rate = rate_for(self.rates, usage.input_tokens, chunk.service_tier or request.service_tier)
                    cost = rate and rate.with_cache(long=request.long_cache).cost(usage, chunk.searches)
                    chunk = replace(chunk, usage=replace(usage, cost=cost))
                yield chunk


class Models:
    """The models that an agent can use, and their keys: `agent.models`."""

    def __init__(
        self,
        settings: Settings,
        folders: Folders,
        cwd: Path,
        custom: Mapping[str, Provider],
        spawn: local.Spawn,
        managed: ManagedSettings,
    ) -> None:
        self._settings, self._cache, self._cwd = settings, folders.cache, cwd
        self._custom, self._spawn, self._managed = custom, spawn, managed
        self.keys = Keys(folders)
        self._known: dict[str | None, _ResolvedModel] = {}
        self._accounts: dict[str, Account] = {}
        self._listings: dict[str, Callable[[str], catalogue.Listing | None]] = {}
        self._lock = threading.RLock()
        self._shared: Models | None = None

    def with_keys(self, keys: Mapping[str, str]) -> Models:
        """These models for a thread that has keys of its own. Those of other providers are still shared."""
        own = copy(self)
        own._shared, own.transport, own.keys = self, self.transport, copy(self.keys)
        own._known, own._accounts, own._listings, own.keys.given = {}, {}, {}, {}
        for provider, key in keys.items():
            if self.browser_account(provider) or not (isinstance(key, str) and is_key(key.strip())):
                raise ConfigError(f"{provider} cannot take that key. A key is one word, for a provider that uses one.")
            own.keys.given[self.endpoint(provider).name] = key.strip()
        return own

    @cached_property
    def transport(self) -> Transport:
        from treadle.base.http import Transport

        return Transport()

    def resolve(self, name: str | None) -> Model:
        """The model for `PROVIDER/MODEL`, for a provider's name (its default), or for None (the only usable one)."""
        return self._find(name).model

    def rates(self, name: str) -> list[Rate]:
        """The model's rates, or none if its price is unknown."""
        return self._find(name).rates

    def fixed_output(self, name: str) -> int:
        """The longest reply of a model whose server takes no output limit, or else 0."""
        model = (known := self._find(name)).model
        return 0 if known.takes_limit else catalogue.family_of(model.name).max_output or model.window

    def describe(self, name: str) -> ModelCard:
        known = self._find(name, keep=False)  # a listing may describe a thousand models
        model, rate = known.model, rate_for(known.rates)
        prices = (rate.input, rate.output) if rate else (None, None)
        return ModelCard(model.id, model.window, model.images, known.facts.reasoning, *prices)

    def usable(self, *, every: bool = False) -> list[str]:
        """Configured models, those of running local servers, and for each key a default model, or `every` one."""
        providers = [name for name in (*self.providers(), local.NAME) if self._managed.permits("providers", name)]
        names = [f"{name}/{model}" for name in providers for model in self._offered(name, every=every)]
        if chosen := self._settings.model:
            with suppress(ConfigError):
                names.insert(0, self.resolve(chosen).id)
        return list(dict.fromkeys(names))

    def providers(self) -> list[str]:
        """The providers that can have a key."""
        return list(dict.fromkeys([*self._settings.providers, *self._custom, *PRESETS]))

    def login(self, provider: str, key: str) -> None:
        """Store a key. One in the environment still comes first."""
        if self.browser_account(provider):
            raise ConfigError(f"{provider} takes no key. Sign in with `treadle login {provider}`.")
        self.keys.store(self.endpoint(provider).name, key)

    def logout(self, provider: str) -> None:
        name = self._canonical(provider)
        if name in self.providers() and name not in self._custom and (account := self.browser_account(name)):
            return account.log_out()
        return self.keys.remove(name)

    def browser_account(self, provider: str) -> ChatGpt | None:
        """The provider's account, if that signs in through a browser, with its `log_in`."""
        if (endpoint := self.endpoint(provider)).preset.account != "chatgpt":
            return None
        from treadle.models.accounts.chatgpt import ChatGpt

        return ChatGpt(endpoint, self.keys)

    def endpoint(self, provider: str) -> Endpoint:
        name, sections = self._canonical(provider), self._settings.providers
        if self.is_built_in(name):
            raise ConfigError(f"`{name}` runs inside Treadle. It has no server, and needs no key.")
        if name not in sections and name not in PRESETS:
            known = ", ".join([*self.providers(), local.NAME])
            raise ConfigError(f"There is no provider `{provider}`. A model is PROVIDER/MODEL, with one of: {known}.")
        return Endpoint.named(name, self._section(name))

    def is_built_in(self, name: str) -> bool:
        """Whether a provider or model runs inside Treadle. A server that the user has named `local` comes first."""
        section = self._section(provider := name.partition("/")[0])
        return provider == local.NAME and not (section.base_url or section.preset)

    def reconsider(self, name: str) -> None:
        """Ask again for a window that had to be guessed, perhaps because its server was down."""
        with self._lock:
            if (known := self._known.get(name)) and not known.facts.context_window:
                self._known = {alias: other for alias, other in self._known.items() if other is not known}

    def close(self) -> None:
        if "transport" in vars(self):
            self.transport.close()

    def _find(self, name: str | None, *, keep: bool = True) -> _ResolvedModel:
        """The model, from now on. `keep` says whether to save what the catalogue has on it for the next launch."""
        if known := self._known.get(name):
            return known
        with self._lock:
            id = self._full_name(name)
            self._known[name] = self._known[id] = known = self._known.get(id) or self._connect(id, keep=keep)
            return known

    def _full_name(self, name: str | None) -> str:
        provider, _, model = (name or "").strip().partition("/")
        provider = self._canonical(provider)
        if name and not provider:
            raise ConfigError(f"`{name}` names no provider. A model is PROVIDER/MODEL.")
        if model:
            return f"{provider}/{model}"
        choices = [f"{provider}/{each}" for each in self._defaults(provider)] if provider else self.usable()
        if provider and not choices:
            raise ConfigError(f"{provider} lists no model. Check that it is running, or pass {provider}/MODEL.")
        if len(choices) != 1:
            raise NoModel(choices)
        return choices[0]

    def _connect(self, id: str, *, keep: bool) -> _ResolvedModel:
        provider, _, model = id.partition("/")
        if self._shared and provider not in self.keys.given:
            return self._shared._find(id, keep=keep)
        if not self._managed.permits("providers", provider):
            raise ConfigError(self._managed.refusal("providers", provider))
        own = self._section(provider).models.get(model, ModelSettings())
        if custom := self._custom.get(provider):
            return _ResolvedModel(Model(id, custom, UNKNOWN_WINDOW), own)
        if self.is_built_in(provider):
            return self._local(model, own)
        return self._served(self.endpoint(provider), model, own, keep=keep)

    def _local(self, model: str, own: ModelSettings) -> _ResolvedModel:
        from treadle.models.local.link import EngineOptions
        from treadle.models.local.provider import LocalProvider, require_extra

        window = own.context_window or local.WINDOW
        start = EngineOptions(sources_of(model, self._cwd), str(self._cache / "models"), window)
        require_extra()
        facts = ModelSettings(window, window // 4 or 1, images=False, input_price=FREE.input, output_price=FREE.output)
        return _ResolvedModel(Model(f"{local.NAME}/{model}", LocalProvider(start, self._spawn)), combined(facts, own))

    def _served(self, endpoint: Endpoint, model: str, own: ModelSettings, *, keep: bool) -> _ResolvedModel:
        from treadle.models.http import HttpProvider

        preset = endpoint.preset
        facts = catalogue.family_of(model)
        if limits := [limit for part, limit in preset.dialect.outputs.items() if part in model]:
            facts = replace(facts, max_output=limits[0])
        if preset.local or preset.dialect.plan:
            facts = replace(facts, input_price=0, output_price=0, cached_price=0, cache_write_price=0)
        local_window = not own.context_window and (preset.local or endpoint.on_this_machine)
        if not preset.catalogue and (preset.api == "ollama" or local_window):
            facts = combined(facts, self._server(endpoint).facts(model))
        if facts.max_output and (window := own.context_window or facts.context_window):
            # Some servers reject a request whose prompt and output limit together pass the window.
            facts = replace(facts, max_output=min(facts.max_output, window // 4 or 1))
        facts = combined(facts, own)
        provider = HttpProvider(self._account(endpoint), model, facts, self.transport)
        usual, long = catalogue.cache_lifetimes(provider.api, model, preset.dialect)
        base = Model(f"{endpoint.name}/{model}", provider, preset.window, cache_seconds=usual, long_cache_seconds=long)
        searches = preset.dialect.vendor_tools and provider.api not in ("chat", "ollama")
        base = replace(base, protocol=provider.api, searches=searches)
        if not preset.catalogue:
            return _ResolvedModel(base, facts)
        listing = self._listings.setdefault(endpoint.name, self._server(endpoint).listing)
        ask = listing if preset.dialect.lists_models else None
        entry = catalogue.look_up(preset.catalogue, model, ask, self._cache, keep=keep)
        return _ResolvedModel(base, facts, entry, takes_limit=not preset.dialect.plan)

    def _offered(self, provider: str, *, every: bool = False) -> list[str]:
        # A download of gigabytes is never chosen for the user.
        if provider in self._custom or (self.is_built_in(provider) and not (every and find_spec("llama_cpp"))):
            return list(self._section(provider).models)
        endpoint = None if self.is_built_in(provider) else self.endpoint(provider)
        if endpoint and not self._account(endpoint).set_up:
            return []
        if every and endpoint and endpoint.preset.account:
            with suppress(ConfigError):  # a list is for picking from. Whoever names the model is told what it lacks.
                return [model for model in self._defaults(provider) if self._account(endpoint).endpoint_for(model)]
            return []
        known = endpoint.preset.catalogue if every and endpoint else ""
        return [*self._defaults(provider), *(catalogue.current_models(known) if known else ())]

    def _defaults(self, provider: str) -> list[str]:
        if (listed := list(self._section(provider).models)) or provider in self._custom:
            return listed
        if self.is_built_in(provider):
            return [local.DEFAULT_MODEL]
        endpoint = self.endpoint(provider)
        return [default] if (default := endpoint.preset.default_model) else self._server(endpoint).models()

    def _server(self, endpoint: Endpoint) -> ModelServer:
        from treadle.models.discovery import ModelServer

        return ModelServer(self._account(endpoint), self.transport)

    def _account(self, endpoint: Endpoint) -> Account:
        kind = clouds.ACCOUNTS.get(endpoint.preset.account, Account)
        return self._accounts.setdefault(
            endpoint.name, self.browser_account(endpoint.name) or kind(endpoint, self.keys)
        )

    def _section(self, provider: str) -> ProviderSettings:
        return self._settings.providers.get(provider) or ProviderSettings()

    def _canonical(self, provider: str) -> str:
        named = {name.lower(): name for name in (*self._settings.providers, *self._custom)}
        lower = provider.lower()
        return provider if provider in named.values() else named.get(lower) or ALIASES.get(lower, lower)
