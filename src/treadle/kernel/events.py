"""What a thread tells its subscribers. `treadle exec --json` prints the same objects."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from treadle.kernel.approvals import Answer, Choice, PendingAnswer
from treadle.kernel.messages import Diff, Message, Status, Stop, Usage

Activity = Literal["idle", "thinking", "running_tools", "waiting_for_user", "closed"]
ToolKind = Literal["read", "edit", "search", "execute", "fetch", "think", "other"]


def _snake_case(name: str) -> str:
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name).lstrip("_")


class Event(Struct, frozen=True, tag=_snake_case):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    def to_json(self) -> bytes:
        """One line of JSON. What cannot travel, such as a one-shot reply, is null."""
        return msgspec.json.encode(self, enc_hook=lambda _: None)


class ThreadStarted(Event, frozen=True):
    thread_id: str


class TurnStarted(Event, frozen=True):
    turn_id: str
    kind: str = "chat"


class StatusChanged(Event, frozen=True):
    status: Activity


class TextDelta(Event, frozen=True):
    text: str


class ReasoningDelta(Event, frozen=True):
    text: str


class MessageAdded(Event, frozen=True):
    """A user's message, a note, or a finished reply. Results arrive as `ToolFinished`."""

    message: Message


class MessageRemoved(Event, frozen=True):
    """A message left the history, or a reply failed midway. In that case its deltas are void."""

    id: str


class ToolDrafted(Event, frozen=True):
    """The arguments so far of a call that is still streaming, for tools that opt in."""

    id: str
    name: str
    arguments: dict[str, Any]


class ToolStarted(Event, frozen=True):
    id: str
    name: str
    arguments: dict[str, Any]
    kind: ToolKind = "other"
    title: str = ""
    """What the call is about, such as its command or path."""
    paths: tuple[str, ...] = ()


class ToolUpdated(Event, frozen=True):
    """More live output. A slow subscriber gets only its tail."""

    id: str
    text: str


class ToolFinished(Event, frozen=True):
    id: str
    status: Status
    output: str
    diffs: tuple[Diff, ...] = ()


class ApprovalRequested(Event, frozen=True):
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


class QuestionAsked(Event, frozen=True):
    """Reply with the user's words, which need not be one of `options`, or with None to decline."""

    reply: PendingAnswer[str | None]
    call_id: str
    question: str
    options: tuple[str, ...] = ()


class RateLimits(Struct, frozen=True):
    requests_left: int | None = None
    requests_limit: int | None = None
    tokens_left: int | None = None
    tokens_limit: int | None = None


class UsageUpdated(Event, frozen=True):
    model: str
    usage: Usage
    """Of the request that just ended."""
    total: Usage
    """Of the whole thread."""
    context_tokens: int
    window: int
    limits: RateLimits | None = None


class Preparing(Event, frozen=True):
    """Progress of slow work before a reply, such as downloading a model."""

    message: str


class Retrying(Event, frozen=True):
    attempt: int
    seconds: float
    reason: str


class Compacted(Event, frozen=True):
    tokens_before: int
    tokens_after: int
    summary: str = ""
    """Empty if leaving out old tool output was enough."""


class SandboxChanged(Event, frozen=True):
    mode: str
    backend: str


class SettingsChanged(Event, frozen=True):
    keys: tuple[str, ...]


class PlanStep(Struct, frozen=True):
    step: str
    status: Literal["pending", "in_progress", "completed"] = "pending"


class PlanUpdated(Event, frozen=True):
    steps: tuple[PlanStep, ...]


class TitleChanged(Event, frozen=True):
    title: str


class SubAgentEvent(Event, frozen=True):
    """An event of the sub-agent that the call `call_id` started. Its prompts arrive unwrapped, as the parent's."""

    call_id: str
    thread_id: str
    event: Event


class Warned(Event, frozen=True, tag="warning"):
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


class TurnFinished(Event, frozen=True):
    """The last event of a turn, and its result."""

    turn_id: str
    stop: Stop
    text: str = ""
    usage: Usage = Usage()
    denied: tuple[Denial, ...] = ()
    changes: tuple[Change, ...] = ()
    error: str = ""
    """Why the turn stopped early."""
    value: Any = None
    """The validated answer, if a schema or type was asked for."""
