"""Treadle, a coding agent that you can leave alone. These are its public names, and each loads when first used."""

from importlib import import_module

from treadle.base.version import __version__ as __version__

TYPE_CHECKING = False  # importing `typing` here would delay the command's signal handlers
if TYPE_CHECKING:
    from treadle.api.agent import Agent as Agent
    from treadle.api.aio import AsyncAgent as AsyncAgent, AsyncThread as AsyncThread
    from treadle.api.thread import Thread as Thread
    from treadle.automation.attempts import (
        AttemptApplied as AttemptApplied,
        PatchSaved as PatchSaved,
        run_attempts as run_attempts,
        run_in_copy as run_in_copy,
    )
    from treadle.automation.batch.executor import TaskOutcome as TaskOutcome
    from treadle.automation.batch.runner import Batch as Batch, ray_cluster as ray_cluster
    from treadle.automation.batch.tasks import Task as Task, read_tasks as read_tasks
    from treadle.automation.doctor import examine_sandbox as examine_sandbox
    from treadle.automation.replay import replay as replay, save_replay as save_replay
    from treadle.automation.review.findings import Finding as Finding, Review as Review
    from treadle.automation.review.reviewer import review as review
    from treadle.base.access import Access as Access, Blocked as Blocked, SandboxUnavailable as SandboxUnavailable
    from treadle.base.config.folders import (
        Folders as Folders,
        folder_key as folder_key,
        private_folder as private_folder,
        workspace_of as workspace_of,
        write_private as write_private,
    )
    from treadle.base.config.profiles import profiles as profiles
    from treadle.base.config.settings import (
        Effort as Effort,
        McpServer as McpServer,
        Profile as Profile,
        Settings as Settings,
    )
    from treadle.base.descriptors import allow_open_files as allow_open_files
    from treadle.base.display import plain_text as plain_text
    from treadle.base.images import image_from_bytes as image_from_bytes, load_image as load_image
    from treadle.base.ledger import Ledger as Ledger
    from treadle.base.secrets import is_secret_path as is_secret_path
    from treadle.checkpoints.values import Caveat as Caveat, Point as Point, Undo as Undo
    from treadle.context.compaction import Compaction as Compaction, ContextUsage as ContextUsage
    from treadle.context.memory import Memory as Memory
    from treadle.context.plan import current_plan as current_plan
    from treadle.context.skill_file import Skill as Skill
    from treadle.context.skills import Skills as Skills
    from treadle.context.titles import Titles as Titles
    from treadle.integrations.hooks.values import HookInput as HookInput, HookResult as HookResult
    from treadle.integrations.mcp.editing import (
        add_mcp_server as add_mcp_server,
        remove_mcp_server as remove_mcp_server,
    )
    from treadle.integrations.mcp.feature import Mcp as Mcp
    from treadle.integrations.mcp.tools import McpPrompt as McpPrompt, ServerStatus as ServerStatus
    from treadle.journal.conversation import conversation as conversation
    from treadle.journal.spending import Spending as Spending, Tally as Tally
    from treadle.journal.threads import ThreadInfo as ThreadInfo, Threads as Threads
    from treadle.journal.transcript import (
        ToolUse as ToolUse,
        Transcript as Transcript,
        TranscriptEntry as TranscriptEntry,
    )
    from treadle.kernel.approvals import Answer as Answer, Choice as Choice, PendingAnswer as PendingAnswer
    from treadle.kernel.bus import Subscription as Subscription
    from treadle.kernel.cancel import CancelToken as CancelToken
    from treadle.kernel.errors import (
        Cancelled as Cancelled,
        ConfigError as ConfigError,
        JournalError as JournalError,
        ProviderError as ProviderError,
        SteerRefused as SteerRefused,
        ThreadBusy as ThreadBusy,
        ToolError as ToolError,
        TreadleError as TreadleError,
        TurnStopped as TurnStopped,
    )
    from treadle.kernel.events import (
        ApprovalRequested as ApprovalRequested,
        Change as Change,
        Compacted as Compacted,
        Denial as Denial,
        Event as Event,
        MessageAdded as MessageAdded,
        MessageRemoved as MessageRemoved,
        PlanStep as PlanStep,
        PlanUpdated as PlanUpdated,
        Preparing as Preparing,
        QuestionAsked as QuestionAsked,
        RateLimits as RateLimits,
        ReasoningDelta as ReasoningDelta,
        Retrying as Retrying,
        SandboxChanged as SandboxChanged,
        SettingsChanged as SettingsChanged,
        StatusChanged as StatusChanged,
        SubAgentEvent as SubAgentEvent,
        TextDelta as TextDelta,
        ThreadStarted as ThreadStarted,
        TitleChanged as TitleChanged,
        ToolDrafted as ToolDrafted,
        ToolFinished as ToolFinished,
        ToolStarted as ToolStarted,
        ToolUpdated as ToolUpdated,
        TurnFinished as TurnFinished,
        TurnStarted as TurnStarted,
        UsageUpdated as UsageUpdated,
        Warned as Warned,
    )
    from treadle.kernel.messages import (
        Diff as Diff,
        Image as Image,
        Message as Message,
        Reasoning as Reasoning,
        Text as Text,
        ToolCall as ToolCall,
        ToolResult as ToolResult,
        Usage as Usage,
    )
    from treadle.kernel.provider import (
        ArgumentsDelta as ArgumentsDelta,
        Chunk as Chunk,
        Model as Model,
        Provider as Provider,
        ReplyEnd as ReplyEnd,
        Request as Request,
        Sent as Sent,
        ToolSpec as ToolSpec,
    )
    from treadle.kernel.state import (
        Added as Added,
        Record as Record,
        Removed as Removed,
        Snapshot as Snapshot,
        State as State,
    )
    from treadle.kernel.tool import Call as Call, Tool as Tool, Traits as Traits
    from treadle.kernel.turn import Turn as Turn
    from treadle.limits.until import Until as Until
    from treadle.models.cooldown import Cooldown as Cooldown
    from treadle.models.presets import provider_variables as provider_variables
    from treadle.models.registry import ModelCard as ModelCard, NoModel as NoModel
    from treadle.policy.grants import Grant as Grant
    from treadle.policy.trust import (
        distrust as distrust,
        is_trusted as is_trusted,
        needs_trust as needs_trust,
        trust as trust,
    )
    from treadle.runtime.budget import Budget as Budget
    from treadle.runtime.confinement import Sandbox as Sandbox, windows_drive_warning as windows_drive_warning
    from treadle.runtime.function import tool as tool
    from treadle.runtime.permissions import Permissions as Permissions
    from treadle.runtime.recovery import Recovery as Recovery
    from treadle.runtime.thread import Feature as Feature, ThreadContext as ThreadContext
    from treadle.runtime.undo.checkpoints import Checkpoints as Checkpoints, forget_checkpoints as forget_checkpoints
    from treadle.tools.commands.jobs import Job as Job, Jobs as Jobs
    from treadle.tools.files.feature import Files as Files
    from treadle.workspace.finder import walk_files as walk_files
    from treadle.workspace.worktree import Worktree as Worktree, WorktreeError as WorktreeError

_NAMES = {
    "api.agent": "Agent",
    "api.aio": "AsyncAgent AsyncThread",
    "base.config.folders": "Folders folder_key private_folder workspace_of write_private",
    "base.config.profiles": "profiles",
    "base.config.settings": "Effort McpServer Profile Settings",
    "context.compaction": "Compaction ContextUsage",
    "context.memory": "Memory",
    "context.skill_file": "Skill",
    "context.skills": "Skills",
    "context.titles": "Titles",
    "base.display": "plain_text",
    "integrations.hooks.values": "HookInput HookResult",
    "integrations.mcp.editing": "add_mcp_server remove_mcp_server",
    "integrations.mcp.feature": "Mcp",
    "integrations.mcp.tools": "McpPrompt ServerStatus",
    "automation.review.findings": "Finding Review",
    "automation.review.reviewer": "review",
    "workspace.worktree": "Worktree WorktreeError",
    "kernel.bus": "Subscription",
    "kernel.cancel": "CancelToken",
    "kernel.errors": (
        "Cancelled ConfigError JournalError ProviderError SteerRefused ThreadBusy ToolError TreadleError TurnStopped"
    ),
    "kernel.events": (
        "ApprovalRequested Change Compacted Denial Event MessageAdded MessageRemoved PlanStep "
        "PlanUpdated Preparing QuestionAsked RateLimits ReasoningDelta Retrying SandboxChanged "
        "SettingsChanged StatusChanged SubAgentEvent TextDelta ThreadStarted TitleChanged "
        "ToolDrafted ToolFinished ToolStarted ToolUpdated TurnFinished TurnStarted UsageUpdated "
        "Warned"
    ),
    "kernel.messages": "Diff Image Message Reasoning Text ToolCall ToolResult Usage",
    "kernel.approvals": "Answer Choice PendingAnswer",
    "kernel.provider": "ArgumentsDelta Chunk Model Provider ReplyEnd Request Sent ToolSpec",
    "kernel.state": "Added Record Removed Snapshot State",
    "kernel.tool": "Call Tool Traits",
    "kernel.turn": "Turn",
    "runtime.budget": "Budget",
    "base.ledger": "Ledger",
    "base.descriptors": "allow_open_files",
    "journal.spending": "Spending Tally",
    "policy.grants": "Grant",
    "runtime.permissions": "Permissions",
    "base.secrets": "is_secret_path",
    "policy.trust": "distrust is_trusted needs_trust trust",
    "models.cooldown": "Cooldown",
    "models.registry": "ModelCard NoModel",
    "models.presets": "provider_variables",
    "runtime.recovery": "Recovery",
    "base.access": "Access Blocked SandboxUnavailable",
    "runtime.confinement": "Sandbox windows_drive_warning",
    "automation.doctor": "examine_sandbox",
    "runtime.thread": "Feature ThreadContext",
    "runtime.undo.checkpoints": "Checkpoints forget_checkpoints",
    "checkpoints.values": "Caveat Point Undo",
    "journal.conversation": "conversation",
    "journal.threads": "ThreadInfo Threads",
    "api.thread": "Thread",
    "tools.files.feature": "Files",
    "workspace.finder": "walk_files",
    "runtime.function": "tool",
    "base.images": "image_from_bytes load_image",
    "tools.commands.jobs": "Job Jobs",
    "context.plan": "current_plan",
    "automation.attempts": "AttemptApplied PatchSaved run_attempts run_in_copy",
    "automation.batch.runner": "Batch ray_cluster",
    "automation.batch.tasks": "Task read_tasks",
    "automation.batch.executor": "TaskOutcome",
    "automation.replay": "replay save_replay",
    "journal.transcript": "ToolUse Transcript TranscriptEntry",
    "limits.until": "Until",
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
