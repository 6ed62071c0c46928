"""Every setting, with its type and default, and the built-in profiles. `docs/configuration.md` explains them."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct

from treadle.kernel.errors import ConfigError

SandboxMode = Literal["read-only", "workspace-write", "off"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
HookEvent = Literal["start", "before_tool", "after_tool", "prompt", "before_compaction", "stop", "agent_stop", "notify"]
Count = Annotated[int, Meta(ge=1, le=10**12)]
Amount = Annotated[float, Meta(gt=0, le=10**9)]
Command = Annotated[str, Meta(pattern=r"\S")]
Price = Annotated[float, Meta(ge=0, le=10**9)]

CLAUDE_EVENTS = {
    "SessionStart": "start", "PreToolUse": "before_tool", "PostToolUse": "after_tool",
    "PostToolUseFailure": "after_tool", "UserPromptSubmit": "prompt", "PreCompact": "before_compaction",
    "Stop": "stop", "SubagentStop": "agent_stop", "Notification": "notify",
}  # fmt: skip
CLAUDE_TOOLS = {
    "bash": ("shell", "job"), "read": ("read",), "grep": ("grep",), "glob": ("glob",), "skill": ("skill",),
    "write": ("write", "apply_patch"), "edit": ("edit", "apply_patch", "rename"), "multiedit": ("edit", "apply_patch"),
    "agent": ("agent", "explore"), "task": ("agent", "explore"), "webfetch": ("fetch",), "websearch": ("web_search",),
    "todowrite": ("plan",), "askuserquestion": ("ask_user",), "lsp": ("diagnostics", "definition", "references"),
}  # fmt: skip
RULES = ("deny", "ask", "deny_hosts")
CAPS = ("max_cost", "max_tokens", "max_steps")
SANDBOXES = ("off", "workspace-write", "read-only")
"""From the loosest to the strictest."""
SMALL_WINDOW = 16_384
"""Up to this many tokens, a model gets `minimal` unless a profile is set."""


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of `config.toml`."""


class ModelSettings(Section, frozen=True):
    """Overrides what the catalogue knows. Prices are USD for a million tokens."""

    context_window: Count | None = None
    max_output: Count | None = None
    images: bool | None = None
    reasoning: bool | None = None
    patches: bool | None = None
    input_price: Price | None = None
    output_price: Price | None = None
    cached_price: Price | None = None
    cache_write_price: Price | None = None
    cache_seconds: Amount | None = None


class ProviderSettings(Section, frozen=True):
    """Under a preset's name, it overrides that preset."""

    api: Literal["chat", "responses", "anthropic", "gemini", "ollama"] | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    api_key_command: Command | None = None
    headers: dict[str, str] = {}
    region: Annotated[str, Meta(pattern=r"^[a-z0-9-]+$")] | None = None
    project: str | None = None
    preset: str | None = None
    """The preset whose dialect this server speaks."""
    models: dict[str, ModelSettings] = {}


class McpServer(Section, frozen=True):
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    enabled: bool = True
    timeout: Amount = 300
    transport: Literal["stdio", "http", "sse"] | None = None
    """For a `url`. By default `sse` if that ends in `/sse`, and otherwise `http`, which falls back to `sse`."""
    tools: tuple[str, ...] = ("*",)
    client_id: str | None = None
    client_secret: str | None = None
    redirect_uri: str | None = None


class LanguageServer(Section, frozen=True):
    command: str
    extensions: tuple[str, ...]
    args: tuple[str, ...] = ()


class WebSearch(Section, frozen=True):
    service: Literal["brave", "tavily", "searxng"]
    url: str | None = None
    api_key_env: str | None = None


class HookCommand(Section, frozen=True):
    command: str
    matcher: str = ""
    """A regular expression for the tool's name."""
    timeout: Amount = 60
    when: tuple[str, ...] = ()  # rules, of which a call must match one
    claude_event: str = ""
    """Its event in Claude Code, if it was written for that. It then sees only what it would see there."""

    def __post_init__(self) -> None:
        try:
            re.compile("" if self.matcher == "*" else self.matcher)
        except re.error as error:
            raise ConfigError(f"A hook's matcher, `{self.matcher}`, is not a regular expression: {error}.") from None


class Profile(Section, frozen=True):
    description: str = ""
    tools: tuple[str, ...] = ("*",)
    """Patterns for the tools that it has."""
    listed: tuple[str, ...] | None = None
    """The tools that each request offers. By default, all that are not deferred."""
    read_only: bool = False
    brief: bool = False
    """Use the shortest system prompt, for small models."""
    model: str | None = None
    prompt: str = ""


class Settings(Section, frozen=True):
    # Models
    model: str | None = None
    fallback_model: str | None = None
    summary_model: str | None = None
    effort: Effort | None = None
    service_tier: str | None = None
    providers: dict[str, ProviderSettings] = {}
    max_retries: Annotated[int, Meta(ge=0)] = 8
    max_pause_hours: Annotated[float, Meta(ge=0, le=10**4)] = 6
    idle_timeout: Amount = 120
    first_token_timeout: Amount = 600

    # Budget
    max_cost: Amount | None = None
    max_tokens: Count | None = None
    max_steps: Count | None = None

    # Prompt and context
    profile: str | None = None
    """If unset, the model's window decides."""
    profiles: dict[str, Profile] = {}
    system_prompt: str = ""
    personality: str = ""
    instructions_budget: Count = 32_768
    working_window: Count | None = None
    keep_warm_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 1800
    compact_at: Annotated[float, Meta(ge=0.1, le=0.95)] = 0.65
    parallel_tools: bool = True

    # Sandbox and permissions
    sandbox: SandboxMode = "workspace-write"
    sandbox_backend: Literal["auto", "bubblewrap", "landlock", "seatbelt"] = "auto"
    writable_roots: tuple[str, ...] = ()
    allow_hosts: tuple[str, ...] = ()
    deny_hosts: tuple[str, ...] = ()
    env: dict[str, str] = {}
    pass_env: tuple[str, ...] = ()
    approval: Literal["on-request", "always", "never"] = "on-request"
    allow: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    reviewer_model: str | None = None
    restricted: bool = False

    # Checkpoints
    checkpoints: bool = True
    checkpoint_file_mb: Amount = 50
    checkpoint_store_mb: Amount = 2048

    # Extensions
    other_agents: bool = True
    mcp_servers: dict[str, McpServer] = {}
    language_servers: dict[str, LanguageServer] = {}
    web_search: WebSearch | None = None
    hooks: dict[HookEvent, tuple[HookCommand, ...]] = {}
    max_agent_depth: Annotated[int, Meta(ge=0)] = 2
    max_agents_at_once: Count = 4
    max_agents: Count = 16

    # Unattended runs
    until: Command | None = None
    until_rounds: Count = 10
    telemetry: Literal["off", "spans", "content"] = "off"

    # Terminal
    theme: Literal["auto", "dark", "light", "plain"] = "auto"
    notify: bool = True

    # The page
    web_address: str | None = None


BUILT_IN = {
    "default": Profile("Read, edit and run, inside the sandbox"),
    "plan": Profile(
        "Explore and plan; change nothing",
        read_only=True,
        prompt="You are in plan mode: the workspace is read-only. Investigate, then answer with a concrete plan. "
        "Do not ask whether to go ahead: only the user can end plan mode, once they have your plan.",
    ),
    "minimal": Profile(
        "Four tools and a short prompt, for small models",
        tools=("shell", "job", "read", "write", "edit", "apply_patch", "grep", "glob", "recall"),
        listed=("shell", "read", "write", "edit", "apply_patch"),
        brief=True,
    ),
}


def selects(patterns: tuple[str, ...], name: str) -> bool:
    """Whether a list of tools has this one. A pattern that starts with `!` leaves out what it matches."""
    return {pattern[:1] != "!" for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!"))} == {True}


def profiles(settings: Settings) -> dict[str, Profile]:
    return BUILT_IN | settings.profiles


def profile_named(name: str, settings: Settings) -> Profile:
    known = profiles(settings)
    if profile := known.get(name) or known.get(name.lower()):
        return profile
    raise ConfigError(f"There is no profile `{name}`. Choose from: {', '.join(known)}.")
