"""What a thread tells its subscribers. `treadle exec --json` prints the same objects."""

from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal

import msgspec
from msgspec import Struct

from treadle.kernel.cancel import PendingAnswer
from treadle.kernel.messages import CacheMiss, CallDetails, Diff, Message, Status, Stop, ToolResult, Usage

Choice = Literal["once", "thread", "project", "always", "deny", "never"]
Activity = Literal["idle", "thinking", "running_tools", "waiting_for_user", "closed"]
ToolKind = Literal["read", "edit", "search", "execute", "fetch", "think", "other"]


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Output = TypeVar("Output", default=Any)
else:
    from typing import TypeVar

    Output = TypeVar("Output")


class BaseEvent(Struct, frozen=True):
    """What all events share. Each declares its `type` as a literal, so that comparing it narrows an `Event`."""

    if not TYPE_CHECKING:

        @property
        def type(self) -> str:
            return self.__struct_config__.tag

    def to_json(self) -> bytes:
        """One line of JSON. What cannot travel, such as a pending answer, is null."""
        return msgspec.json.encode(self, enc_hook=lambda _: None)


class ThreadStarted(BaseEvent, frozen=True, tag="thread_started"):
    type: ClassVar[Literal["thread_started"]]
    thread_id: str


class TurnStarted(BaseEvent, frozen=True, tag="turn_started"):
    type: ClassVar[Literal["turn_started"]]
    turn_id: str
    kind: str = "chat"


class StatusChanged(BaseEvent, frozen=True, tag="status_changed"):
    type: ClassVar[Literal["status_changed"]]
    status: Activity


class TextDelta(BaseEvent, frozen=True, tag="text_delta"):
    type: ClassVar[Literal["text_delta"]]
    text: str


class ReasoningDelta(BaseEvent, frozen=True, tag="reasoning_delta"):
    type: ClassVar[Literal["reasoning_delta"]]
    text: str


class MessageAdded(BaseEvent, frozen=True, tag="message_added"):
    """A user's message, a note, or a finished reply. Results arrive as `ToolFinished`."""

    type: ClassVar[Literal["message_added"]]
    message: Message


class MessageRemoved(BaseEvent, frozen=True, tag="message_removed"):
    """A message left the history, or a reply failed midway. In that case its deltas are void."""

    type: ClassVar[Literal["message_removed"]]
    id: str


class ToolDrafted(BaseEvent, frozen=True, tag="tool_drafted"):
    """The arguments so far of a call that is still streaming, for tools that opt in."""

    type: ClassVar[Literal["tool_drafted"]]
    id: str
    name: str
    arguments: dict[str, Any]


class ToolStarted(BaseEvent, frozen=True, tag="tool_started"):
    type: ClassVar[Literal["tool_started"]]
    id: str
    name: str
    arguments: dict[str, Any]
    kind: ToolKind = "other"
    title: str = ""
    """What the call is about, such as its command or path."""
    paths: tuple[str, ...] = ()


class ToolUpdated(BaseEvent, frozen=True, tag="tool_updated"):
    """More live output. A slow subscriber gets only its tail."""

    type: ClassVar[Literal["tool_updated"]]
    id: str
    text: str


class ToolFinished(BaseEvent, frozen=True, tag="tool_finished"):
    type: ClassVar[Literal["tool_finished"]]
    id: str
    status: Status
    output: str
    diffs: tuple[Diff, ...] = ()
    details: CallDetails | None = None

    @classmethod
    def of(cls, result: ToolResult) -> "ToolFinished":
        return cls(result.call_id, result.status, result.output, result.diffs, result.details)


class Answer(Struct, frozen=True):
    """The answer to an approval: a choice, and how far it reaches."""

    choice: Choice
    message: str = ""
    """Words for the model, usually with a denial."""

    @property
    def allowed(self) -> bool:
        """Whether the choice is a known yes. Anything else denies."""
        return self.choice in ("once", "thread", "project", "always")


class ApprovalRequested(BaseEvent, frozen=True, tag="approval_requested"):
    type: ClassVar[Literal["approval_requested"]]
    reply: PendingAnswer[Answer]
    call_id: str
    tool: str
    subject: str
    """The command, path or host that needs approval."""
    reason: str
    rules: tuple[str, ...] = ()
    """What an answer that is remembered would save."""
    choices: tuple[Choice, ...] = ("once", "deny")
    diffs: tuple[Diff, ...] = ()
    prompt_id: str = ""


class QuestionAsked(BaseEvent, frozen=True, tag="question_asked"):
    """Reply with the user's words, which need not be one of `options`, or with None to decline."""

    type: ClassVar[Literal["question_asked"]]
    reply: PendingAnswer[str | None]
    call_id: str
    question: str
    options: tuple[str, ...] = ()
    prompt_id: str = ""


Prompt = ApprovalRequested | QuestionAsked


class PromptClosed(BaseEvent, frozen=True, tag="prompt_closed"):
    """A prompt has its answer, from whoever was first. With no choice or text, it was declined or cancelled."""

    type: ClassVar[Literal["prompt_closed"]]
    prompt_id: str
    choice: str = ""
    text: str = ""


class QueueChanged(BaseEvent, frozen=True, tag="queue_changed"):
    """The messages that clients have sent, and that the model has not yet seen."""

    type: ClassVar[Literal["queue_changed"]]
    messages: tuple[Message, ...]


class RateLimits(Struct, frozen=True):
    requests_left: int | None = None
    requests_limit: int | None = None
    tokens_left: int | None = None
    tokens_limit: int | None = None


class UsageUpdated(BaseEvent, frozen=True, tag="usage_updated"):
    type: ClassVar[Literal["usage_updated"]]
    model: str
    usage: Usage
    """Of the request that just ended."""
    total: Usage
    """Of the whole thread."""
    context_tokens: int
    window: int
    limits: RateLimits | None = None
    miss: CacheMiss | None = None


class Preparing(BaseEvent, frozen=True, tag="preparing"):
    """Progress of slow work before a reply, such as downloading a model."""

    type: ClassVar[Literal["preparing"]]
    message: str


class Retrying(BaseEvent, frozen=True, tag="retrying"):
    type: ClassVar[Literal["retrying"]]
    attempt: int
    seconds: float
    reason: str


class Compacted(BaseEvent, frozen=True, tag="compacted"):
    type: ClassVar[Literal["compacted"]]
    tokens_before: int
    tokens_after: int
    summary: str = ""
    """Empty if leaving out old tool output was enough."""


class SandboxChanged(BaseEvent, frozen=True, tag="sandbox_changed"):
    type: ClassVar[Literal["sandbox_changed"]]
    mode: str
    backend: str


class SettingsChanged(BaseEvent, frozen=True, tag="settings_changed"):
    type: ClassVar[Literal["settings_changed"]]
    keys: tuple[str, ...]


class PlanStep(Struct, frozen=True):
    step: str
    status: Literal["pending", "in_progress", "completed"] = "pending"


class PlanUpdated(BaseEvent, frozen=True, tag="plan_updated"):
    type: ClassVar[Literal["plan_updated"]]
    steps: tuple[PlanStep, ...]


class TitleChanged(BaseEvent, frozen=True, tag="title_changed"):
    type: ClassVar[Literal["title_changed"]]
    title: str


class JobChanged(BaseEvent, frozen=True, tag="job_changed"):
    """A background job has started, or it and all that it started have ended."""

    type: ClassVar[Literal["job_changed"]]
    id: int
    command: str
    status: str
    running: bool


class SubAgentEvent(BaseEvent, frozen=True, tag="sub_agent_event"):
    """An event of the sub-agent that the call `call_id` started. Its prompts arrive unwrapped, as the parent's."""

    type: ClassVar[Literal["sub_agent_event"]]
    call_id: str
    thread_id: str
    event: "Event"


class PatchSaved(BaseEvent, frozen=True, tag="patch_saved"):
    """Changes that are not in the workspace were saved to a file, which `git apply` takes."""

    type: ClassVar[Literal["patch_saved"]]
    thread_id: str
    path: str


class AttemptApplied(BaseEvent, frozen=True, tag="attempt_applied"):
    """The changes of this attempt, which passed the check, are now in the workspace."""

    type: ClassVar[Literal["attempt_applied"]]
    number: int
    thread_id: str


class Warned(BaseEvent, frozen=True, tag="warning"):
    type: ClassVar[Literal["warning"]]
    message: str


class Denial(Struct, frozen=True):
    """Something that needed approval and did not get it."""

    tool: str
    subject: str
    flag: str = ""
    """The flags of `treadle exec` that would allow it."""


class Change(Struct, frozen=True):
    path: str
    """Relative to the workspace."""
    kind: Literal["added", "modified", "deleted"]


class TurnFinished(BaseEvent, Generic[Output], frozen=True, tag="turn_finished"):
    """The last event of a turn, and its result."""

    type: ClassVar[Literal["turn_finished"]]
    turn_id: str
    stop: Stop
    text: str = ""
    usage: Usage = Usage()
    denied: tuple[Denial, ...] = ()
    changes: tuple[Change, ...] = ()
    error: str = ""
    """Why the turn stopped early."""
    value: Output | None = None
    """The validated answer, if a schema or type was asked for."""


Event = (
    ThreadStarted | TurnStarted | StatusChanged | TextDelta | ReasoningDelta | MessageAdded
    | MessageRemoved | ToolDrafted | ToolStarted | ToolUpdated | ToolFinished | ApprovalRequested
    | QuestionAsked | UsageUpdated | Preparing | Retrying | Compacted | SandboxChanged
    | SettingsChanged | PlanUpdated | TitleChanged | SubAgentEvent | PatchSaved | AttemptApplied
    | Warned | TurnFinished | PromptClosed | QueueChanged | JobChanged
)  # fmt: skip


def unwrapped(event: Event) -> Event:
    """The event itself, or the one that it carries from a sub-agent at any depth."""
    return unwrapped(event.event) if isinstance(event, SubAgentEvent) else event
