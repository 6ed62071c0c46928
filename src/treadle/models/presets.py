"""The providers that need no settings, and how each one's dialect differs."""

from typing import Literal

from msgspec import Struct

Api = Literal["chat", "responses", "anthropic", "gemini", "ollama"]
UNKNOWN_WINDOW = 128_000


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
    url_variable: str = ""
    """The variable through which the vendor's own tools move `url`."""
    local: bool = False
    """Whether it runs on the user's machine, so is free, needs no key, and is asked for its models and windows."""
    dialect: Dialect = Dialect()


_NATIVE = Dialect(alternate=False, text_calls=False)
_USUAL_EFFORTS = ("none", "low", "medium", "high")
_MISTRAL_TIERS = {"auto": "auto", "default": "standard_only", "priority": "priority", "fast": "fast"}
_GROQ_TIERS = {"auto": "auto", "default": "on_demand", "flex": "flex"}
PRESETS = {
    "anthropic": Preset(
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY",),
        "claude-sonnet-5-6",
        200_000,
        "anthropic",
        "ANTHROPIC_BASE_URL",
        dialect=_NATIVE,
    ),
    "openai": Preset(
        "responses",
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        "gpt-6.2-sol",
        272_000,
        "openai",
        "OPENAI_BASE_URL",
        dialect=Dialect(alternate=False, text_calls=False, cache_key="prompt_cache_key"),
    ),
    "google": Preset(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "gemini-3.8-flash",
        1_000_000,
        "google",
        "GOOGLE_GEMINI_BASE_URL",
        dialect=_NATIVE,
    ),
    "xai": Preset(
        "chat",
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        "grok-4.7",
        catalogue="x-ai",
        dialect=Dialect(
            alternate=False, efforts=(*_USUAL_EFFORTS, "xhigh"), cache_key="prompt_cache_key", reasoning_apart=True
        ),
    ),
    "mistral": Preset(
        "chat",
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        "mistral-large-4",
        catalogue="mistral",
        dialect=Dialect(
            efforts=_USUAL_EFFORTS,
            tiers=_MISTRAL_TIERS,
            cache_key="prompt_cache_key",
            usage_option=False,
            reasoning_field="content",
        ),
    ),
    "openrouter": Preset(
        "chat",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        "anthropic/claude-sonnet-5.6",
        catalogue="openrouter",
        dialect=Dialect(cache_key="session_id", nested_effort=True, cache_marks=True),
    ),
    "deepseek": Preset(
        "chat",
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        "deepseek-v4-pro",
        catalogue="deepseek",
        dialect=Dialect(efforts=("low", "high", "max"), json_schema=False, reasoning_required=True),
    ),
    "groq": Preset(
        "chat",
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        "openai/gpt-oss-120b",
        catalogue="groq",
        dialect=Dialect(efforts=_USUAL_EFFORTS, tiers=_GROQ_TIERS, reasoning_field="reasoning"),
    ),
    "ollama": Preset(
        "ollama", "http://localhost:11434", ("OLLAMA_API_KEY",), window=32_768, url_variable="OLLAMA_HOST", local=True
    ),
    "lmstudio": Preset("chat", "http://localhost:1234/v1", ("LM_API_TOKEN",), window=8_192, local=True),
    "llamacpp": Preset("chat", "http://localhost:8080/v1", ("LLAMA_API_KEY",), window=8_192, local=True),
    "vllm": Preset("chat", "http://localhost:8000/v1", ("VLLM_API_KEY",), window=8_192, local=True),
}
ALIASES = {"gemini": "google", "llama.cpp": "llamacpp", "lm-studio": "lmstudio", "x-ai": "xai"}


def url_override(name: str) -> str:
    """The variable that moves a preset's URL."""
    return f"TREADLE_{name.upper()}_URL"


def provider_variables(name: str) -> list[str]:
    """The environment variables that hold a built-in provider's key or move its URL."""
    name = ALIASES.get(name.lower(), name.lower())
    preset = PRESETS.get(name)
    return list(filter(None, (*preset.keys, preset.url_variable, url_override(name)))) if preset else []
