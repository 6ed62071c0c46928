"""The settings as keywords, for type checkers. A test keeps them equal to `Settings`."""

from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from treadle.base.config import settings
from treadle.runtime.function import Function
from treadle.runtime.tool import Tool

Table = Mapping[str, Any]


class StepOptions(TypedDict, total=False):
    """What `Thread.configure` can change."""

    model: str | None
    fallback_model: str | None
    summary_model: str | None
    effort: settings.Effort | None
    service_tier: str | None
    max_retries: int
    max_pause_hours: float
    idle_timeout: float
    first_token_timeout: float
    max_cost: float | None
    max_tokens: int | None
    max_steps: int | None
    profile: str | None
    profiles: Mapping[str, settings.Profile | Table]
    system_prompt: str
    personality: str
    instructions_budget: int
    working_window: int | None
    keep_warm_seconds: float
    compact_at: float
    parallel_tools: bool
    sandbox: settings.SandboxMode
    writable_roots: Sequence[str | PathLike[str]]
    allow_hosts: Sequence[str]
    deny_hosts: Sequence[str]
    env: Mapping[str, str]
    pass_env: Sequence[str]
    approval: Literal["on-request", "always", "never"]
    allow: Sequence[str]
    ask: Sequence[str]
    deny: Sequence[str]
    reviewer_model: str | None
    restricted: bool
    checkpoints: bool
    checkpoint_file_mb: float
    checkpoint_store_mb: float
    language_servers: Mapping[str, settings.LanguageServer | Table]
    web_search: settings.WebSearch | Table | None
    hooks: Mapping[settings.HookEvent, Sequence[settings.HookCommand | Table]]
    max_agent_depth: int
    max_agents_at_once: int
    max_agents: int
    until: str | None
    until_rounds: int
    theme: Literal["auto", "dark", "light"]
    notify: bool
    web_address: str | None


class ThreadOptions(StepOptions, total=False):
    """The settings that a thread takes when it opens."""

    sandbox_backend: Literal["auto", "bubblewrap", "landlock", "seatbelt"]
    mcp_servers: Mapping[str, settings.McpServer | Table]
    telemetry: Literal["off", "spans", "content"]


class OwnOptions(ThreadOptions, total=False):
    """What `Agent.thread` and `Agent.resume` take. These three are the thread's own, and are never saved."""

    tools: Sequence[Tool | Function]
    keys: Mapping[str, str]
    context: object


class HostOptions(ThreadOptions, total=False):
    """What `Background` takes for a thread. `lift` is only for a saved one."""

    worktree: bool
    lift: Collection[str]


class AgentOptions(ThreadOptions, total=False):
    """The settings that `Agent` takes."""

    providers: Mapping[str, settings.ProviderSettings | Table]
    other_agents: bool


class UndoKeywords(TypedDict, total=False):
    """What `Thread.undo` takes."""

    files: bool
    conversation: bool
    keep: Collection[str]
    uncertain: bool | Collection[str]
    preview: bool
