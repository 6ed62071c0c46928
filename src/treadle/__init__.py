"""Treadle, a coding agent that you can leave alone. These are its main names, and each loads when first used.

The rest are in the modules `events`, `errors`, `extend`, `features`, `host`, `automation` and `testing`.
"""

from importlib import import_module

from treadle.base.version import __version__ as __version__

TYPE_CHECKING = False  # importing `typing` here would delay the command's signal handlers
if TYPE_CHECKING:
    from treadle.api.agent import Agent
    from treadle.api.aio import AsyncAgent, AsyncThread
    from treadle.api.landing import Landing, discard, land, update_copy
    from treadle.api.review import review
    from treadle.api.thread import Thread
    from treadle.automation import (
        Batch,
        Review,
        Task,
        Transcript,
        ray_cluster,
        read_tasks,
        run_attempts,
        run_in_copy,
        save_replay,
    )
    from treadle.automation.replay import replay
    from treadle.errors import ConfigError, SteerRefused, ToolError, TreadleError
    from treadle.events import (
        Answer,
        ApprovalRequested,
        Event,
        Image,
        QuestionAsked,
        SubAgentEvent,
        TextDelta,
        TurnFinished,
    )
    from treadle.extend import Call, Feature, HookInput, HookResult, Provider, ReplyEnd, Tool, tool
    from treadle.features import Budget, Checkpoints, Compaction, Jobs, Ledger, Mcp, Memory, Permissions, Skills, Undo
    from treadle.host.background import Background
    from treadle.kernel.cancel import CancelToken

__all__ = [
    "Agent", "Answer", "ApprovalRequested", "AsyncAgent", "AsyncThread", "Background", "Batch", "Budget", "Call",
    "CancelToken", "Checkpoints", "Compaction", "ConfigError", "Event", "Feature", "HookInput", "HookResult", "Image",
    "Jobs", "Landing", "Ledger", "Mcp", "Memory", "Permissions", "Provider", "QuestionAsked", "ReplyEnd", "Review",
    "Skills", "SteerRefused", "SubAgentEvent", "Task", "TextDelta", "Thread", "Tool", "ToolError", "Transcript",
    "TreadleError", "TurnFinished", "Undo", "discard", "land", "ray_cluster", "read_tasks", "replay", "review",
    "run_attempts", "run_in_copy", "save_replay", "tool", "update_copy",
]  # fmt: skip

if not TYPE_CHECKING:  # so that a type checker still reports a name that does not exist
    # Where a name is looked for. Each costs more to import than those before it.
    _MODULES = (
        "errors", "kernel.cancel", "events", "extend", "api.thread", "api.agent", "features", "api.review",
        "host.background", "api.landing", "automation.replay", "automation", "api.aio",
    )  # fmt: skip

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        modules = (import_module(f"treadle.{module}") for module in _MODULES)
        return globals().setdefault(name, next(vars(module)[name] for module in modules if name in vars(module)))

    def __dir__() -> list[str]:
        return __all__
