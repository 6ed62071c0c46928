"""Every event, and the values that events and messages hold."""

from treadle.kernel.bus import Subscription
from treadle.kernel.cancel import PendingAnswer
from treadle.kernel.events import (
    Answer,
    ApprovalRequested,
    AttemptApplied,
    BaseEvent,
    Change,
    Choice,
    Compacted,
    Denial,
    Event,
    JobChanged,
    MessageAdded,
    MessageRemoved,
    PatchSaved,
    PlanStep,
    PlanUpdated,
    Preparing,
    PromptClosed,
    QuestionAsked,
    QueueChanged,
    RateLimits,
    ReasoningDelta,
    Retrying,
    SandboxChanged,
    SettingsChanged,
    StatusChanged,
    SubAgentEvent,
    TextDelta,
    ThreadStarted,
    TitleChanged,
    ToolDrafted,
    ToolFinished,
    ToolStarted,
    ToolUpdated,
    TurnFinished,
    TurnStarted,
    UsageUpdated,
    Warned,
)
from treadle.kernel.messages import CallDetails, Diff, Image, Message, Reasoning, Text, ToolCall, ToolResult, Usage

__all__ = [
    "Answer", "ApprovalRequested", "AttemptApplied", "BaseEvent", "CallDetails", "Change", "Choice", "Compacted",
    "Denial", "Diff", "Event", "Image", "JobChanged", "Message", "MessageAdded", "MessageRemoved", "PatchSaved",
    "PendingAnswer", "PlanStep", "PlanUpdated", "Preparing", "PromptClosed", "QuestionAsked", "QueueChanged",
    "RateLimits", "Reasoning", "ReasoningDelta", "Retrying", "SandboxChanged", "SettingsChanged", "StatusChanged",
    "SubAgentEvent", "Subscription", "Text", "TextDelta", "ThreadStarted", "TitleChanged", "ToolCall", "ToolDrafted",
    "ToolFinished", "ToolResult", "ToolStarted", "ToolUpdated", "TurnFinished", "TurnStarted", "Usage", "UsageUpdated",
    "Warned",
]  # fmt: skip
