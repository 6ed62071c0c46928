"""Treadle, a coding agent that you can leave alone. These are its main names, and each loads when first used.

The rest are in the modules `events`, `errors`, `extend`, `features`, `automation` and `testing`.
"""

from importlib import import_module

from treadle.base.version import __version__ as __version__

TYPE_CHECKING = False  # importing `typing` here would delay the command's signal handlers
if TYPE_CHECKING:
    from treadle.api.agent import Agent as Agent
    from treadle.api.aio import AsyncAgent as AsyncAgent, AsyncThread as AsyncThread
    from treadle.api.thread import Thread as Thread
    from treadle.automation.attempts import run_attempts as run_attempts, run_in_copy as run_in_copy
    from treadle.automation.batch.runner import Batch as Batch, ray_cluster as ray_cluster
    from treadle.automation.batch.tasks import Task as Task, read_tasks as read_tasks
    from treadle.automation.replay import replay as replay, save_replay as save_replay
    from treadle.automation.review import Review as Review, review as review
    from treadle.checkpoints.values import Undo as Undo
    from treadle.context.compaction import Compaction as Compaction
    from treadle.context.memory import Memory as Memory
    from treadle.context.skills import Skills as Skills
    from treadle.integrations.hooks.feature import HookInput as HookInput, HookResult as HookResult
    from treadle.integrations.mcp.feature import Mcp as Mcp
    from treadle.journal.transcript import Transcript as Transcript
    from treadle.kernel.cancel import CancelToken as CancelToken
    from treadle.kernel.errors import (
        ConfigError as ConfigError,
        SteerRefused as SteerRefused,
        ToolError as ToolError,
        TreadleError as TreadleError,
    )
    from treadle.kernel.events import (
        Answer as Answer,
        ApprovalRequested as ApprovalRequested,
        Event as Event,
        QuestionAsked as QuestionAsked,
        SubAgentEvent as SubAgentEvent,
        TextDelta as TextDelta,
        TurnFinished as TurnFinished,
    )
    from treadle.kernel.messages import Image as Image
    from treadle.kernel.provider import Provider as Provider, ReplyEnd as ReplyEnd
    from treadle.runtime.budget import Budget as Budget, Ledger as Ledger
    from treadle.runtime.feature import Feature as Feature
    from treadle.runtime.function import tool as tool
    from treadle.runtime.permissions import Permissions as Permissions
    from treadle.runtime.tool import Call as Call, Tool as Tool
    from treadle.runtime.undo.checkpoints import Checkpoints as Checkpoints
    from treadle.tools.commands.jobs import Jobs as Jobs

_NAMES = {
    "api.agent": "Agent",
    "api.aio": "AsyncAgent AsyncThread",
    "api.thread": "Thread",
    "automation.attempts": "run_attempts run_in_copy",
    "automation.batch.runner": "Batch ray_cluster",
    "automation.batch.tasks": "Task read_tasks",
    "automation.replay": "replay save_replay",
    "automation.review": "Review review",
    "checkpoints.values": "Undo",
    "context.compaction": "Compaction",
    "context.memory": "Memory",
    "context.skills": "Skills",
    "integrations.hooks.feature": "HookInput HookResult",
    "integrations.mcp.feature": "Mcp",
    "journal.transcript": "Transcript",
    "kernel.cancel": "CancelToken",
    "kernel.errors": "TreadleError ConfigError SteerRefused ToolError",
    "kernel.events": "Answer ApprovalRequested QuestionAsked Event TurnFinished TextDelta SubAgentEvent",
    "kernel.messages": "Image",
    "kernel.provider": "Provider ReplyEnd",
    "runtime.budget": "Ledger Budget",
    "runtime.feature": "Feature",
    "runtime.function": "tool",
    "runtime.permissions": "Permissions",
    "runtime.tool": "Call Tool",
    "runtime.undo.checkpoints": "Checkpoints",
    "tools.commands.jobs": "Jobs",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:  # so that a type checker still reports a name that does not exist
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        return getattr(import_module(f"treadle.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
