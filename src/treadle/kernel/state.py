"""A thread's state is a fold over its journal. Live runs, resume, fork, replay and export all use `apply`."""

import time
from collections.abc import Iterator
from os import PathLike
from typing import Any, Generic, Literal, Protocol, TypeVar

from msgspec import convert, field
from msgspec.structs import replace

from treadle.kernel.events import Denial
from treadle.kernel.history import unanswered, unsigned
from treadle.kernel.messages import CacheMiss, Diff, Message, Stop, ToolResult, Usage, Value, answer
from treadle.kernel.provider import ToolSpec

T = TypeVar("T")
TurnKind = Literal["chat", "compaction", "review"]

OUTCOME_UNKNOWN = (
    "Outcome unknown: Treadle stopped while this call was running. It was not run again. "
    "Check what it did before repeating it."
)
NEVER_STARTED = "Cancelled: this call never started."


class Entry(Value, frozen=True):
    """One line of the journal."""

    at: float = field(default_factory=time.time)


class Epoch(Entry, frozen=True, kw_only=True, tag="epoch"):
    """The fixed start of every request from here on. A new epoch drops older signed reasoning."""

    model: str
    variant: str
    """Names whatever else chose the system text, such as the profile."""
    system: str
    tools: tuple[ToolSpec, ...]
    protocol: str = ""


class PromptOpened(Entry, frozen=True, kw_only=True, tag="prompt_opened"):
    """An approval or a question, exactly as it was shown."""

    prompt_id: str
    call_id: str
    subject: str
    tool: str = ""
    """Empty for a question."""
    reason: str = ""
    choices: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    diffs: tuple[Diff, ...] = ()
    so_far: tuple[Usage, tuple[Denial, ...]] | None = None
    """The turn's usage and denials, if its call has nothing under way, so that another process can carry it on."""


class PromptAnswered(Entry, frozen=True, kw_only=True, tag="prompt_answered"):
    """How a prompt ended: with a choice, with words, or with neither if it was declined or cancelled."""

    prompt_id: str
    choice: str = ""
    text: str = ""

    @property
    def denies(self) -> bool:
        return self.choice in ("deny", "never")


class State(Value, frozen=True):
    """A thread as it is after some of its records."""

    messages: tuple[Message, ...] = ()
    epoch: Epoch | None = None
    turn_id: str | None = None
    """The turn that has begun and not ended."""
    turn_kind: TurnKind = "chat"
    turns: int = 0
    steps: int = 0
    requests: int = 0
    """Steps, requests on the side, and those of sub-agents."""
    last_stop: Stop = "end_turn"
    """How the last turn ended. A compaction does not count, so that an interrupted turn can go on after one."""
    running: frozenset[str] = frozenset()
    """Calls that have begun to take effect and have no result."""
    usage: Usage = Usage()
    context_tokens: int = 0
    """The size of the last step's request and reply as the provider counted it, or 0 if it has not in this epoch."""
    uncounted_replies: int = 0
    """How many replies have entered the history since that count."""
    cached_at: float = 0
    """When the last request began that put its prompt in the provider's cache."""
    open_prompts: tuple[PromptOpened, ...] = ()
    slots: dict[str, Any] = field(default={}, name="facts")
    """The JSON value of each `Slot`, by its key."""
    lasting: frozenset[str] = frozenset()
    """The keys of the slots that survive an undo."""
    suspended: frozenset[str] = frozenset()
    """Calls that have done nothing since they asked, and so can start again in another process."""
    answers: tuple[tuple[PromptOpened, PromptAnswered], ...] = ()
    """What has been said to those."""
    queued: tuple[Message, ...] = ()
    """What clients have sent, until it enters the history. A message of the kind `said` is to start a turn."""

    @property
    def waiting(self) -> tuple[PromptOpened, ...]:
        """The open prompts that outlive the process."""
        return tuple(prompt for prompt in self.open_prompts if prompt.so_far)

    @property
    def rests_on_prompts(self) -> bool:
        """Whether there are open prompts, all outlive the process, and no other call is running."""
        return 0 < len(self.waiting) == len(self.open_prompts) and self.running <= {p.call_id for p in self.waiting}

    def without_turn(self, stop: Stop) -> "State":
        none = frozenset[str]()
        return replace(self, turn_id=None, last_stop=stop, running=none, suspended=none, open_prompts=(), answers=())


class Slot(Generic[T]):
    """A typed value that its owner keeps with a thread. `key` is stored in the journal, so it must never change.

    An undo puts it back as it was, unless it is about the thread rather than its history, and so `survives_undo`.
    """

    def __init__(self, key: str, type: Any, default: T, *, survives_undo: bool = False) -> None:
        self.key, self.default, self.survives_undo = key, default, survives_undo
        self._type = type

    def get(self, state: State) -> T:
        value: T = convert(state.slots[self.key], self._type) if self.key in state.slots else self.default
        return value


SCRATCH = Slot("scratch", str, "")
"""The sandbox's temporary folder, while it is kept for a call that is `suspended`."""


class TurnBegan(Entry, frozen=True, kw_only=True, tag="turn_began"):
    turn_id: str
    kind: TurnKind = "chat"


class TurnEnded(Entry, frozen=True, kw_only=True, tag="turn_ended"):
    stop: Stop
    error: str = ""
    denied: tuple[Denial, ...] = ()
    changed: int = 0
    """How many files."""
    value: Any = None


class Queued(Entry, frozen=True, kw_only=True, tag="queued"):
    """A client's message. It waits until it is `Added` or `Removed`."""

    message: Message


class Added(Entry, frozen=True, kw_only=True, tag="message"):
    """A message, or more items of a reply that was still streaming when its first call started."""

    message: Message


class Removed(Entry, frozen=True, kw_only=True, tag="removed"):
    message_ids: tuple[str, ...]


class CallBegan(Entry, frozen=True, kw_only=True, tag="call_began"):
    """Written before a call takes effect, so that recovery can tell "never started" from "outcome unknown"."""

    call_id: str


class UsageRecorded(Entry, frozen=True, kw_only=True, tag="spent"):
    """One model request, which ended at `at`."""

    model: str
    purpose: str
    usage: Usage
    seconds: float
    miss: CacheMiss | None = None


class StateSet(Entry, frozen=True, kw_only=True, tag="fact"):
    """A `Slot` has a new value."""

    key: str
    value: Any
    lasting: bool = False


class WarningRecorded(Entry, frozen=True, kw_only=True, tag="warning"):
    message: str


class Resumed(Entry, frozen=True, kw_only=True, tag="resumed"):
    """The last writer died during a turn, and another took over."""


class Snapshot(Entry, frozen=True, kw_only=True, tag="snapshot"):
    """The whole state, after its past was rewritten. A resume reads nothing before the last one."""

    reason: str
    state: State
    undo: str = ""
    """The id of the undo or redo that wrote it."""


Record = (
    Epoch | TurnBegan | TurnEnded | Added | Removed | CallBegan | UsageRecorded | StateSet | PromptOpened
    | PromptAnswered | WarningRecorded | Resumed | Snapshot | Queued
)  # fmt: skip


class Journal(Protocol):
    """Where a thread's records are kept."""

    @property
    def path(self) -> PathLike[str] | None:
        """Its file, if it has one."""

    def append(self, record: Record, *, durable: bool = False) -> None:
        """Write one record or raise `JournalError`. A durable one is on the disk when this returns."""

    def records(self) -> Iterator[Record]:
        """Every record so far, oldest first."""

    def reopen(self) -> None:
        """Be its writer again after a `close`, or raise `JournalError` if it has had another."""

    def close(self) -> None: ...


def apply(state: State, record: Record) -> State:
    """The state after one more record."""
    match record:
        case Added(message=message):
            if state.queued:
                state = _unqueued(state, (message.id,))
            done = {result.call_id for result in message.results}
            if state.suspended or state.answers:
                answers = tuple(pair for pair in state.answers if pair[0].call_id not in done)
                state = replace(state, suspended=state.suspended - done, answers=answers)
            messages, uncounted = _extended(state.messages, message), state.uncounted_replies
            if message.role == "assistant" and len(messages) > len(state.messages):
                uncounted += 1
            return replace(state, messages=messages, running=state.running - done, uncounted_replies=uncounted)
        case Queued():
            return replace(state, queued=(*state.queued, record.message))
        case CallBegan(call_id=id):
            return replace(state, running=state.running | {id}, suspended=state.suspended - {id})
        case UsageRecorded(usage=usage):
            state = replace(state, usage=state.usage + usage, requests=state.requests + 1)
            if record.purpose in ("step", "warming"):
                state = replace(state, cached_at=record.at - record.seconds)
            if record.purpose != "step":
                return state
            if usage.input_tokens:
                state = replace(state, context_tokens=usage.total_tokens, uncounted_replies=0)
            return replace(state, steps=state.steps + 1)
        case TurnBegan():
            return replace(state, turn_id=record.turn_id, turn_kind=record.kind, turns=state.turns + 1)
        case TurnEnded():
            return state.without_turn(state.last_stop if state.turn_kind == "compaction" else record.stop)
        case Epoch():
            messages = tuple(filter(None, map(unsigned, state.messages)))
            return replace(state, epoch=record, messages=messages, context_tokens=0)
        case Removed():
            messages = tuple(m for m in state.messages if m.id not in record.message_ids)
            return replace(_unqueued(state, record.message_ids), messages=messages)
        case StateSet():
            lasting = state.lasting | {record.key} if record.lasting else state.lasting
            return replace(state, slots=state.slots | {record.key: record.value}, lasting=lasting)
        case PromptOpened():
            suspended = state.suspended | {record.call_id} if record.so_far else state.suspended
            return replace(state, open_prompts=(*state.open_prompts, record), suspended=suspended)
        case PromptAnswered(prompt_id=id):
            answers = (*state.answers, *((prompt, record) for prompt in state.waiting if prompt.prompt_id == id))
            rest = tuple(prompt for prompt in state.open_prompts if prompt.prompt_id != id)
            return replace(state, open_prompts=rest, answers=answers)
        case Snapshot():
            return record.state
        case Resumed():
            return replace(state, open_prompts=state.waiting)
        case WarningRecorded():
            return state


def _unqueued(state: State, ids: tuple[str, ...]) -> State:
    return replace(state, queued=tuple(message for message in state.queued if message.id not in ids))


def _extended(messages: tuple[Message, ...], more: Message) -> tuple[Message, ...]:
    """Only the latest reply can grow, though results of its early calls may already stand behind it."""
    if more.role == "assistant":
        for index in reversed(range(len(messages))):
            if (earlier := messages[index]).id == more.id:
                return (*messages[:index], replace(earlier, items=earlier.items + more.items), *messages[index + 1 :])
            if earlier.role == "assistant":
                break
    return messages + (more,)  # noqa: RUF005 - unpacking would copy them twice


def recovery_records(state: State) -> Iterator[Record]:
    """The records that close a turn which its writer left open."""
    if state.turn_id is None:
        return
    yield Resumed()
    for call in unanswered(state.messages):
        if call.id in state.running:
            yield Added(message=answer(ToolResult(call.id, "error", OUTCOME_UNKNOWN)))
        else:
            yield Added(message=answer(ToolResult(call.id, "cancelled", NEVER_STARTED, ran=False)))
    yield TurnEnded(stop="cancelled")
