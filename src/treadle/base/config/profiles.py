"""The built-in profiles. A profile chooses a thread's tools, prompt and, optionally, model."""

from treadle.base.config.settings import Profile, Settings
from treadle.kernel.errors import ConfigError

SMALL_WINDOW = 16_384
"""Up to this many tokens, a model gets `minimal` unless a profile is set."""

BUILT_IN = {
    "default": Profile("Read, edit and run, inside the sandbox"),
    "plan": Profile(
        "Explore and plan; change nothing",
        read_only=True,
        prompt="You are in plan mode: the workspace is read-only. Investigate, then answer with a concrete plan.",
    ),
    "minimal": Profile(
        "Four tools and a short prompt, for small models",
        tools=("shell", "job", "read", "write", "edit", "apply_patch", "grep", "glob", "recall"),
        listed=("shell", "read", "write", "edit", "apply_patch"),
        brief=True,
    ),
}


def profiles(settings: Settings) -> dict[str, Profile]:
    return BUILT_IN | settings.profiles


def profile_named(name: str, settings: Settings) -> Profile:
    known = profiles(settings)
    if profile := known.get(name) or known.get(name.lower()):
        return profile
    raise ConfigError(f"There is no profile `{name}`. Choose from: {', '.join(known)}.")
