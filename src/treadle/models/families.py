"""What the catalogue does not say about a model, by how its name starts."""

from msgspec.structs import asdict

from treadle.base.config.settings import ModelSettings

# The first match decides. An output limit is at most the model's own.
FAMILIES: tuple[tuple[tuple[str, ...], ModelSettings], ...] = (
    (("claude-3-5", "claude-3.5"), ModelSettings(max_output=8192, reasoning=False)),
    (("claude-3-7", "claude-3.7"), ModelSettings(max_output=32_000, reasoning=True)),
    (("claude-3",), ModelSettings(max_output=4096, reasoning=False)),
    (("claude-",), ModelSettings(max_output=32_000, reasoning=True)),
    (("gpt-oss",), ModelSettings(images=False, reasoning=True)),
    (("gpt-4.1",), ModelSettings(max_output=32_000, reasoning=False, patches=True)),
    (("gpt-4", "chatgpt-", "gpt-5-chat"), ModelSettings(reasoning=False)),
    (("gpt-3",), ModelSettings(max_output=4096, images=False, reasoning=False)),
    (("gpt-", "codex-"), ModelSettings(max_output=64_000, reasoning=True, patches=True)),
    (("o3-mini", "o1-mini"), ModelSettings(max_output=64_000, images=False, reasoning=True)),
    (("o1", "o3", "o4"), ModelSettings(max_output=64_000, reasoning=True)),
    (("gemini-1", "gemini-2.0", "gemma-2", "gemma-3"), ModelSettings(max_output=8192, reasoning=False)),
    (("gemini-",), ModelSettings(max_output=64_000, reasoning=True)),
    (("deepseek-chat", "deepseek-r", "deepseek-v3", "codestral", "llama-3.3"), ModelSettings(images=False)),
)


def family_of(model: str) -> ModelSettings:
    name = model.lower().rpartition("/")[2]
    return next((facts for starts, facts in FAMILIES if name.startswith(starts)), ModelSettings())


def combined(*layers: ModelSettings) -> ModelSettings:
    """Later layers win."""
    return ModelSettings(
        **{key: value for layer in layers for key, value in asdict(layer).items() if value is not None}
    )
