"""How a provider is reached: the presets with their dialects, the user's settings over them, and stored keys."""

import os
import re
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.base.config.folders import Folders, write_private
from treadle.base.config.settings import ProviderSettings
from treadle.kernel.errors import ConfigError

Api = Literal["chat", "responses", "anthropic", "gemini", "ollama"]
UNKNOWN_WINDOW = 128_000

_ROUTE = r"(/chat/completions|/responses|/messages)?/*$"
"""The end of a URL that is not its base. A vendor's example often gives the whole address of a request."""
VERSION = 1
MAX_KEY_CHARS = 8192


class Dialect(Struct, frozen=True):
    """How a server departs from its protocol. The defaults suit one of which nothing is known."""

    alternate: bool = True
    """Whether its chat templates may demand that user and assistant take turns."""
    text_calls: bool = True
    """Whether its models may write a call, or their reasoning, as text."""
    efforts: tuple[str, ...] = ()
    """The levels that it accepts, if not all."""
    tiers: dict[str, str] | None = None
    """Its names for the service tiers that it has, if not all."""

    # Chat Completions only
    cache_key: str = ""
    """The field that routes a thread's requests to the server that holds their cache."""
    usage_option: bool = True
    """Whether it reports usage only when `stream_options` asks for it."""
    json_schema: bool = True
    """Whether it can hold an answer to a schema."""
    nested_effort: bool = False
    """Whether it takes `reasoning.effort` for `reasoning_effort`."""
    reasoning_field: str = "reasoning_content"
    """Where an assistant message may hold reasoning."""
    reasoning_required: bool = False
    """Whether every assistant message must have `reasoning_content`, if only an empty one."""
    reasoning_apart: bool = False
    """Whether `completion_tokens` leaves the reasoning out."""
    cache_marks: bool = False
    """Whether Claude behind it caches only what is marked."""


class Preset(Struct, frozen=True):
    api: Api
    url: str
    keys: tuple[str, ...] = ()
    """The variables that may hold its key."""
    default_model: str = ""
    window: int = UNKNOWN_WINDOW
    """The window of a model that nothing else describes."""
    catalogue: str = ""
    """Its id in genai-prices."""
    local: bool = False
    """Whether it runs on the user's machine, so is free, needs no key, and is asked for its models and windows."""
    dialect: Dialect = Dialect()


def _hosted(name: str, api: Api, url: str, default_model: str, dialect: Dialect, **other: Any) -> dict[str, Preset]:
    """A vendor's preset. Its key's variable and its id in the catalogue follow from its name, unless `other` says."""
    usual = Preset(api, f"https://{url}", (f"{name.upper()}_API_KEY",), default_model, catalogue=name, dialect=dialect)
    return {name: replace(usual, **other)}


_EFFORTS = ("none", "low", "medium", "high")
_NATIVE = Dialect(alternate=False, text_calls=False)
_OPENAI = replace(_NATIVE, cache_key="prompt_cache_key")
_XAI = Dialect(alternate=False, efforts=(*_EFFORTS, "xhigh"), cache_key="prompt_cache_key", reasoning_apart=True)
_MISTRAL = Dialect(
    efforts=_EFFORTS,
    tiers={"auto": "auto", "default": "standard_only", "priority": "priority", "fast": "fast"},
    cache_key="prompt_cache_key",
    usage_option=False,
    reasoning_field="content",
)
_OPENROUTER = Dialect(cache_key="session_id", nested_effort=True, cache_marks=True)
_DEEPSEEK = Dialect(efforts=("low", "high", "max"), json_schema=False, reasoning_required=True)
_GROQ_TIERS = {"auto": "auto", "default": "on_demand", "flex": "flex"}
_GROQ = Dialect(efforts=_EFFORTS, tiers=_GROQ_TIERS, reasoning_field="reasoning")
_GOOGLE = {"keys": ("GOOGLE_API_KEY", "GEMINI_API_KEY"), "window": 1_000_000}
PRESETS = {
    **_hosted("anthropic", "anthropic", "api.anthropic.com", "claude-sonnet-5-6", _NATIVE, window=200_000),
    **_hosted("openai", "responses", "api.openai.com/v1", "gpt-6.2-sol", _OPENAI, window=272_000),
    **_hosted("google", "gemini", "generativelanguage.googleapis.com/v1beta", "gemini-3.8-flash", _NATIVE, **_GOOGLE),
    **_hosted("xai", "chat", "api.x.ai/v1", "grok-4.7", _XAI, catalogue="x-ai"),
    **_hosted("mistral", "chat", "api.mistral.ai/v1", "mistral-large-4", _MISTRAL),
    **_hosted("openrouter", "chat", "openrouter.ai/api/v1", "anthropic/claude-sonnet-5.6", _OPENROUTER),
    **_hosted("deepseek", "chat", "api.deepseek.com", "deepseek-v4-pro", _DEEPSEEK),
    **_hosted("groq", "chat", "api.groq.com/openai/v1", "openai/gpt-oss-120b", _GROQ),
    "ollama": Preset("ollama", "http://localhost:11434", ("OLLAMA_API_KEY",), window=32_768, local=True),
    "lmstudio": Preset("chat", "http://localhost:1234/v1", ("LM_API_TOKEN",), window=8_192, local=True),
    "llamacpp": Preset("chat", "http://localhost:8080/v1", ("LLAMA_API_KEY",), window=8_192, local=True),
    "vllm": Preset("chat", "http://localhost:8000/v1", ("VLLM_API_KEY",), window=8_192, local=True),
}
ALIASES = {"gemini": "google", "llama.cpp": "llamacpp", "lm-studio": "lmstudio", "x-ai": "xai"}
_URL_VARIABLES = {
    "anthropic": "ANTHROPIC_BASE_URL",
    "openai": "OPENAI_BASE_URL",
    "google": "GOOGLE_GEMINI_BASE_URL",
    "ollama": "OLLAMA_HOST",
}
"""The variables through which the vendors' own tools move a URL."""


def url_override(name: str) -> str:
    """The variable that moves a preset's URL."""
    return f"TREADLE_{name.upper()}_URL"


def provider_variables(name: str) -> list[str]:
    """The environment variables that hold a built-in provider's key or move its URL."""
    name = ALIASES.get(name.lower(), name.lower())
    preset = PRESETS.get(name)
    return list(filter(None, (*preset.keys, _URL_VARIABLES.get(name), url_override(name)))) if preset else []


class Endpoint(Struct, frozen=True):
    name: str
    preset: Preset
    """The preset, with the user's `api`, URL and key variable in place."""
    headers: dict[str, str] = {}
    needs_key: bool = False

    @classmethod
    def named(cls, name: str, section: ProviderSettings) -> "Endpoint":
        kind = (section.preset or name).lower()
        kind = ALIASES.get(kind, kind)
        ollama = section.api == "ollama"
        if section.preset and kind not in PRESETS:
            raise ConfigError(f"providers.{name}: there is no preset `{kind}`. Choose from: {', '.join(PRESETS)}.")
        preset = PRESETS.get(kind) or Preset("chat", "", window=PRESETS["ollama"].window if ollama else UNKNOWN_WINDOW)
        url = section.base_url or (kind in PRESETS and _preset_url(kind))
        if not url or not url.lower().startswith(("http://", "https://")):
            raise ConfigError(f'providers.{name} needs a base_url, such as "http://127.0.0.1:8080/v1".')
        # A server that only borrows a vendor's dialect must not be handed that vendor's key.
        borrowed = kind != name and bool(section.base_url)
        keys = (section.api_key_env,) if section.api_key_env else () if borrowed else preset.keys
        preset = replace(preset, api=section.api or preset.api, url=re.sub(_ROUTE, "", url, count=1), keys=keys)
        return cls(name, preset, section.headers, not (section.base_url or preset.local))

    @property
    def on_this_machine(self) -> bool:
        host = self.preset.url.partition("://")[2].partition("/")[0]
        return bool(re.fullmatch(r"(localhost|127[\d.]+|\[::1\]|0\.0\.0\.0)(:\d+)?", host))

    @property
    def key_advice(self) -> str:
        variable = f"set {self.preset.keys[0]}, or " if self.preset.keys else ""
        return f"To give one, {variable}run `treadle login {self.name}`."

    def under(self, version: str) -> str:
        """The URL with `version` as its last part, whether or not the user wrote one."""
        return self.preset.url.removesuffix("/v1").removesuffix(version) + version


def _preset_url(name: str) -> str:
    url = os.environ.get(url_override(name)) or os.environ.get(_URL_VARIABLES.get(name, "")) or PRESETS[name].url
    if name != "ollama" or "://" in url:
        return url
    place, slash, path = url.partition("/")  # `OLLAMA_HOST` is `host:port/path`, and may leave out any of the three
    host, port = place.rsplit(":", 1) if re.search(r":\d+$", place) else (place, "11434")
    return f"http://{host or '127.0.0.1'}:{port}{slash}{path}"


class _Stored(msgspec.Struct):
    version: int
    keys: dict[str, str] = {}


class Keys:
    """The keys that `treadle login` stores, in a file that only the user can read."""

    def __init__(self, folders: Folders) -> None:
        self.file = folders.config / "keys.json"

    def stored(self) -> dict[str, str]:
        """The keys by provider. They are read afresh, so that a login in another terminal mends a running thread."""
        try:
            stored = msgspec.json.decode(self.file.read_text("utf-8-sig"), type=_Stored)
        except FileNotFoundError:
            return {}
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise ConfigError(f"{self.file} is damaged. Delete it, and run `treadle login` again.") from None
        if stored.version > VERSION:
            raise ConfigError(f"{self.file} is from a newer Treadle. Upgrade to use it.")
        return stored.keys

    def store(self, provider: str, key: str) -> None:
        key = key.strip()
        if not (key and key.isascii() and key.isprintable() and " " not in key and len(key) <= MAX_KEY_CHARS):
            raise ConfigError(f"That is not a key: a key is one word of at most {MAX_KEY_CHARS:,} ASCII characters.")
        self._write(self.stored() | {provider: key})

    def remove(self, provider: str) -> None:
        keys = self.stored()
        if not keys.pop(provider, None):
            raise ConfigError(f"No key is stored for {provider}.")
        self._write(keys)

    def _write(self, keys: dict[str, str]) -> None:
        write_private(self.file, msgspec.json.encode(_Stored(VERSION, keys)))
