"""How a provider is reached: the presets with their dialects, and the user's settings and variables over them."""

import os
import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.config.settings import ProviderSettings
from treadle.kernel.errors import ConfigError

Api = Literal["chat", "responses", "anthropic", "gemini", "ollama"]
UNKNOWN_WINDOW = 128_000

_ROUTE = r"(/chat/completions|/responses|/messages)?/*$"
"""The end of a URL that is not its base. A vendor's example often gives the whole address of a request."""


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
    outputs: dict[str, int] = {}
    """Its output limits by a part of a model's name, if it cuts replies short unless it is sent one."""
    lists_models: bool = False
    """Whether its `/models` page knows more than the catalogue."""
    vendor_tools: bool = False
    """Whether it has its protocol's own web search, and way to add tools midway."""
    plan: bool = False
    """Whether a ChatGPT plan pays for it, and so it takes no output limit, and tools only in a namespace."""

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
    token: str = ""
    """The variable that may hold a bearer token, which comes before a key."""
    account: Literal["", "bedrock", "vertex", "azure", "chatgpt"] = ""
    """How it signs in where there is no key."""


def _hosted(name: str, api: Api, url: str, default_model: str, dialect: Dialect, **other: Any) -> dict[str, Preset]:
    """A vendor's preset. Its key's variable and its id in the catalogue follow from its name, unless `other` says."""
    usual = Preset(api, f"https://{url}", (f"{name.upper()}_API_KEY",), default_model, catalogue=name, dialect=dialect)
    return {name: replace(usual, **other)}


def _cloud(account: Any, api: Api, default_model: str, catalogue: str, **other: Any) -> Preset:
    """A cloud's preset. Its account works out the address and the protocol, which depend on the model."""
    return Preset(api, "", default_model=default_model, catalogue=catalogue, dialect=_CLOUD, account=account, **other)


_EFFORTS = ("none", "low", "medium", "high")
_CLOUD = Dialect(alternate=False, text_calls=False)
_NATIVE = replace(_CLOUD, vendor_tools=True)
_OPENAI = replace(_NATIVE, cache_key="prompt_cache_key")
_XAI_TIERS = {"default": "default", "priority": "priority", "fast": "priority"}
_XAI = Dialect(alternate=False, efforts=(*_EFFORTS, "xhigh"), tiers=_XAI_TIERS, reasoning_apart=True)
_MISTRAL = Dialect(
    efforts=_EFFORTS,
    tiers={"auto": "auto", "default": "standard_only", "priority": "priority", "fast": "fast"},
    cache_key="prompt_cache_key",
    lists_models=True,
    usage_option=False,
    reasoning_field="content",
)
_OPENROUTER = Dialect(lists_models=True, cache_key="session_id", nested_effort=True, cache_marks=True)
_DEEPSEEK = Dialect(efforts=("low", "high", "max"), tiers={}, json_schema=False, reasoning_required=True)
_GROQ_TIERS = {"auto": "auto", "default": "on_demand", "flex": "flex"}
_GROQ_OUTPUTS = {"gpt-oss": 65_536, "qwen": 16_384, "": 8192}
_GROQ = Dialect(
    efforts=_EFFORTS, tiers=_GROQ_TIERS, outputs=_GROQ_OUTPUTS, usage_option=False, reasoning_field="reasoning"
)
_GOOGLE = {"keys": ("GOOGLE_API_KEY", "GEMINI_API_KEY"), "window": 1_000_000}
_ANTHROPIC = {"token": "ANTHROPIC_AUTH_TOKEN", "window": 200_000}
_CHATGPT = {"keys": (), "window": 272_000, "catalogue": "openai", "account": "chatgpt"}
_BEDROCK = {"keys": ("AWS_BEARER_TOKEN_BEDROCK",)}
_AZURE = {"keys": ("AZURE_OPENAI_API_KEY",), "token": "AZURE_OPENAI_AD_TOKEN"}
_FOUNDRY = {"keys": ("ANTHROPIC_FOUNDRY_API_KEY",), "token": "ANTHROPIC_FOUNDRY_AUTH_TOKEN"}
PRESETS = {
    **_hosted("anthropic", "anthropic", "api.anthropic.com", "claude-sonnet-5-6", _NATIVE, **_ANTHROPIC),
    **_hosted("openai", "responses", "api.openai.com/v1", "gpt-6.2-sol", _OPENAI, window=272_000),
    **_hosted("google", "gemini", "generativelanguage.googleapis.com/v1beta", "gemini-3.8-flash", _NATIVE, **_GOOGLE),
    **_hosted("xai", "responses", "api.x.ai/v1", "grok-4.7", _XAI, catalogue="x-ai"),
    **_hosted("mistral", "chat", "api.mistral.ai/v1", "mistral-large-4", _MISTRAL),
    **_hosted("openrouter", "chat", "openrouter.ai/api/v1", "anthropic/claude-sonnet-5.6", _OPENROUTER),
    **_hosted("deepseek", "chat", "api.deepseek.com", "deepseek-v4-pro", _DEEPSEEK),
    **_hosted("groq", "chat", "api.groq.com/openai/v1", "openai/gpt-oss-120b", _GROQ),
    **_hosted("chatgpt", "responses", "api.openai.com/v1", "gpt-6.2-sol", replace(_OPENAI, plan=True), **_CHATGPT),
    "bedrock": _cloud("bedrock", "anthropic", "global.anthropic.claude-sonnet-5-6", "aws", **_BEDROCK),
    "vertex": _cloud("vertex", "anthropic", "claude-sonnet-5-6", "google"),
    "azure": _cloud("azure", "responses", "gpt-6.2-sol", "azure", **_AZURE),
    "foundry": _cloud("azure", "anthropic", "claude-sonnet-5-6", "azure", **_FOUNDRY),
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
    "bedrock": "ANTHROPIC_BEDROCK_BASE_URL",
    "vertex": "ANTHROPIC_VERTEX_BASE_URL",
    "azure": "AZURE_OPENAI_ENDPOINT",
    "foundry": "ANTHROPIC_FOUNDRY_BASE_URL",
}
"""The variables through which the vendors' own tools move a URL."""
_SIGN_IN_ADVICE = {
    "bedrock": "Run `aws sso login`, or set AWS_PROFILE or AWS_BEARER_TOKEN_BEDROCK.",
    "vertex": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS.",
    "azure": "Run `az login`, or store the resource's key with `treadle login`.",
}


def url_override(name: str) -> str:
    """The variable that moves a preset's URL."""
    return f"TREADLE_{name.upper()}_URL"


def provider_variables(name: str) -> list[str]:
    """The environment variables that hold a built-in provider's key or move its URL."""
    name = ALIASES.get(name.lower(), name.lower())
    preset = PRESETS.get(name)
    names = (*preset.keys, preset.token, _URL_VARIABLES.get(name), url_override(name)) if preset else ()
    return list(filter(None, names))


class Endpoint(Struct, frozen=True):
    name: str
    preset: Preset
    """The preset, with the user's `api`, URL and key variable in place."""
    section: ProviderSettings = ProviderSettings()
    needs_key: bool = False
    query: str = ""
    """What followed `?` in the base URL."""
    signs_in: bool = True
    """False where a gateway holds the cloud's credentials."""

    @classmethod
    def named(cls, name: str, section: ProviderSettings) -> "Endpoint":
        kind = (section.preset or name).lower()
        kind = ALIASES.get(kind, kind)
        ollama = section.api == "ollama"
        if section.preset and kind not in PRESETS:
            raise ConfigError(f"providers.{name}: there is no preset `{kind}`. Choose from: {', '.join(PRESETS)}.")
        if section.api and section.base_url and not section.preset and kind in PRESETS and PRESETS[kind].account:
            kind = ""  # the user's own server, which happens to be named after a cloud, gets no cloud's credentials
        preset = PRESETS.get(kind) or Preset("chat", "", window=PRESETS["ollama"].window if ollama else UNKNOWN_WINDOW)
        url, _, query = (section.base_url or (_preset_url(kind) if kind in PRESETS else "")).partition("?")
        if (url or not preset.account) and not url.lower().startswith(("http://", "https://")):
            raise ConfigError(f'providers.{name} needs a base_url, such as "http://127.0.0.1:8080/v1".')
        if section.api_key_env or (kind != name and section.base_url):
            # A server that only borrows a vendor's dialect must not be handed that vendor's key.
            preset = replace(preset, keys=(section.api_key_env,) if section.api_key_env else (), token="")
        elif kind == "anthropic" and claude_code_provider() != kind:
            preset = replace(preset, token="")  # it is meant for the cloud's gateway
        preset = replace(preset, api=section.api or preset.api, url=re.sub(_ROUTE, "", url, count=1))
        endpoint = cls(name, preset, section, not (section.base_url or preset.local), query)
        return _as_for_claude_code(endpoint) if name == claude_code_provider() and not section.base_url else endpoint

    def at(self, api: Api, url: str) -> "Endpoint":
        """The endpoint for one of a cloud's models. The user's own `api` still comes first."""
        return replace(self, preset=replace(self.preset, api=self.section.api or api, url=url))

    @property
    def on_this_machine(self) -> bool:
        host = self.preset.url.partition("://")[2].partition("/")[0]
        return bool(re.fullmatch(r"(localhost|127[\d.]+|\[::1\]|0\.0\.0\.0)(:\d+)?", host))

    @property
    def key_advice(self) -> str:
        variable = f"set {self.preset.keys[0]}, or " if self.preset.keys else ""
        if self.section.api_key_command:
            return f"Check what providers.{self.name}.api_key_command prints."
        return _SIGN_IN_ADVICE.get(self.preset.account) or f"To give one, {variable}run `treadle login {self.name}`."

    def url_of(self, route: str, version: str | None = None) -> str:
        """The address of a route. A `version` goes before it, whether or not the user wrote one."""
        base = self.preset.url
        if version is not None:
            base = base.removesuffix("/v1").removesuffix(version) + version
        return base + route + (f"{'&' if '?' in route else '?'}{self.query}" if self.query else "")


def claude_code_provider() -> str:
    """The provider that Claude Code's variables choose."""
    return next((name for name in ("bedrock", "vertex", "foundry") if _is_on(f"CLAUDE_CODE_USE_{name}")), "anthropic")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable.upper(), "").strip().lower() in ("1", "true", "yes", "on")


def _as_for_claude_code(endpoint: Endpoint) -> Endpoint:
    """The endpoint with the model, the headers and the gateway's token that a company has set for Claude Code."""
    preset, variable = endpoint.preset, os.environ.get
    model = variable("ANTHROPIC_MODEL", "").removesuffix("[1m]") or "sonnet"
    if model.isalpha():  # an alias
        model = variable(f"ANTHROPIC_DEFAULT_{model.upper()}_MODEL", "").removesuffix("[1m]") or preset.default_model
    headers = dict(re.findall(r"(?m)^\s*([\w-]+)[ \t]*:[ \t]*(.*\S)", variable("ANTHROPIC_CUSTOM_HEADERS", "")))
    section = replace(endpoint.section, headers=headers | endpoint.section.headers)
    if _is_on(f"CLAUDE_CODE_SKIP_{endpoint.name}_AUTH"):
        preset, endpoint = replace(preset, token="ANTHROPIC_AUTH_TOKEN"), replace(endpoint, signs_in=False)
    return replace(endpoint, preset=replace(preset, default_model=model), section=section)


def _preset_url(name: str) -> str:
    url = os.environ.get(url_override(name)) or os.environ.get(_URL_VARIABLES.get(name, "")) or PRESETS[name].url
    if name != "ollama" or "://" in url:
        return url
    place, slash, path = url.partition("/")  # `OLLAMA_HOST` is `host:port/path`, and may leave out any of the three
    host, port = place.rsplit(":", 1) if re.search(r":\d+$", place) else (place, "11434")
    return f"http://{host or '127.0.0.1'}:{port}{slash}{path}"
