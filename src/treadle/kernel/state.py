"""A thread's state is a fold over its journal. Live runs, resume, fork, replay and export all use `apply`."""

import time
from collections.abc import Iterator
from typing import Any, Literal, Protocol

from msgspec import field
from msgspec.structs import replace

from treadle.kernel.history import unsigned
from treadle.kernel.messages import Message, Stop, Usage, Value
from treadle.kernel.provider import ToolSpec

TurnKind = Literal["chat", "compaction", "review"]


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


class State(Value, frozen=True):
    messages: tuple[Message, ...] = ()
    epoch: Epoch | None = None
    turn_id: str | None = None
    """The turn that has begun and not ended."""
    turn_kind: TurnKind = "chat"
    turns: int = 0
    steps: int = 0
    last_stop: Stop = "end_turn"
    """How the last turn ended. A compaction does not count, so that an interrupted turn can go on after one."""
    running: frozenset[str] = frozenset()
    """Calls that have begun to take effect and have no result."""
    usage: Usage = Usage()
    context_tokens: int = 0
    """The size of the last step's request and reply as the provider counted it, or 0 if it has not in this epoch."""
    facts: dict[str, Any] = {}
    """What features keep with the thread: the plan, pinned notes, the title."""


class TurnBegan(Entry, frozen=True, kw_only=True, tag="turn_began"):
    turn_id: str
    kind: TurnKind = "chat"


class TurnEnded(Entry, frozen=True, kw_only=True, tag="turn_ended"):
    stop: Stop
    error: str = ""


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


class StateSet(Entry, frozen=True, kw_only=True, tag="fact"):
    key: str
    value: Any


class Resumed(Entry, frozen=True, kw_only=True, tag="resumed"):
    """The last writer died during a turn, and another took over."""


class Snapshot(Entry, frozen=True, kw_only=True, tag="snapshot"):
    """The whole state, after its past was rewritten. A resume reads nothing before the last one."""

    reason: str
    state: State


Record = Epoch | TurnBegan | TurnEnded | Added | Removed | CallBegan | UsageRecorded | StateSet | Resumed | Snapshot


class Journal(Protocol):
    def append(self, record: Record, *, durable: bool = False) -> None:
        """Write one record or raise `JournalError`. A durable one is on the disk when this returns."""

    def records(self) -> Iterator[Record]:
        """Every record so far, oldest first."""

    def close(self) -> None: ...


def apply(state: State, record: Record) -> State:
    match record:
        case Added(message=message):
            running = state.running and state.running - {result.call_id for result in message.results}
            return replace(state, messages=_extended(state.messages, message), running=running)
        case CallBegan():
            return replace(state, running=state.running | {record.call_id})
        case UsageRecorded(purpose="step", usage=usage):
            context = usage.total_tokens if usage.input_tokens else state.context_tokens
            return replace(state, usage=state.usage + usage, steps=state.steps + 1, context_tokens=context)
        case UsageRecorded():
            return replace(state, usage=state.usage + record.usage)
        case TurnBegan():
            return replace(state, turn_id=record.turn_id, turn_kind=record.kind, turns=state.turns + 1)
        case TurnEnded():
            stop = state.last_stop if state.turn_kind == "compaction" else record.stop
            return replace(state, turn_id=None, last_stop=stop, running=frozenset())
        case Epoch():
            messages = tuple(filter(None, map(unsigned, state.messages)))
            return replace(state, epoch=record, messages=messages, context_tokens=0)
        case Removed():
            return replace(state, messages=tuple(m for m in state.messages if m.id not in record.message_ids))
        case StateSet():
            return replace(state, facts=state.facts | {record.key: record.value})
        case Snapshot():
            return record.state
        case Resumed():
            return state


def _extended(messages: tuple[Message, ...], more: Message) -> tuple[Message, ...]:
    """Only the latest reply can grow, though results of its early calls may already stand behind it."""
    if more.role == "assistant":
        for index in reversed(range(len(messages))):
            if (earlier := messages[index]).id == more.id:
                return (*messages[:index], replace(earlier, items=earlier.items + more.items), *messages[index + 1 :])
            if earlier.role == "assistant":
                break
    return messages + (more,)  # noqa: RUF005 - unpacking would copy them twice
