"""Provider-neutral messages. They are immutable, so workers share them freely and a provider encodes each once."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

T = TypeVar("T")

Status = Literal["success", "error", "cancelled", "denied"]
Stop = Literal["end_turn", "cancelled", "max_tokens", "refusal", "limit", "error"]

Arguments = dict[str, Any]
Native = dict[str, Any] | None
"""What only the model that made an item can read: a signature, encrypted reasoning, an item id."""


class Value(Struct, frozen=True, omit_defaults=True):
    """An immutable value that is stored without its defaults."""


class Text(Value, frozen=True, tag="text"):
    text: str
    native: Native = None


class Reasoning(Value, frozen=True, tag="reasoning"):
    text: str
    native: Native = None


class Image(Value, frozen=True, tag="image"):
    media_type: str
    data: bytes


class ToolSpec(Value, frozen=True):
    name: str
    description: str
    schema: dict[str, Any]
    grammar: str = ""
    """A Lark grammar for its one argument, which a model may then write as plain text, with no JSON to escape."""


class ToolCall(Value, frozen=True, tag="tool_call"):
    """In a thread's history, `id` is unique and `arguments` is a JSON object. From a provider, neither need be."""

    id: str
    name: str
    arguments: str
    native: Native = None


class Diff(Value, frozen=True):
    """A change to one file, as a unified diff. It is for people, and is never sent to a model."""

    path: str
    unified: str


class CallDetails(Value, frozen=True):
    """What people are told of a call beyond its output. It is never sent to a model."""

    seconds: int = 0
    """How long it ran, less the time that a prompt was open."""
    lines: int | None = None
    """How many lines a command printed, or a cut output had."""
    whole_output: str = ""
    """The file that holds an output which was cut."""
    changed: int = 0
    """How many files a command changed. It is counted only if the thread has someone to show them to."""
    changes: tuple[Diff, ...] = ()
    """The start of the first few of those changes."""


class ToolResult(Value, frozen=True, tag="tool_result"):
    call_id: str
    status: Status
    output: str
    images: tuple[Image, ...] = ()
    diffs: tuple[Diff, ...] = ()
    ran: bool = True
    """False when the tool was never entered, so that it can have had no effect."""
    malformed: bool = False
    """True when the call's arguments were not a JSON object."""
    details: CallDetails | None = None
    tools: tuple[ToolSpec, ...] = ()
    """The tools that it has found. Where a provider can add tools midway, the model may then call them directly."""


Item = Text | Reasoning | Image | ToolCall | ToolResult
Content = Text | Image


class Message(Value, frozen=True):
    """A `tool` message holds one result. A `user` message is the user's words or, as a note, Treadle's."""

    id: str
    role: Literal["user", "assistant", "tool"]
    items: Annotated[tuple[Item, ...], Meta(min_length=1)]
    kind: Literal["said", "steer", "note", "summary"] = "said"
    origin: str = ""
    """The model that wrote an assistant message, as `provider/model`."""

    @property
    def text(self) -> str:
        return "\n\n".join(item.text for item in self.items if isinstance(item, Text))

    @property
    def calls(self) -> list[ToolCall]:
        return [item for item in self.items if isinstance(item, ToolCall)]

    @property
    def results(self) -> list[ToolResult]:
        return [item for item in self.items if isinstance(item, ToolResult)]


class Usage(Struct, frozen=True):
    """Input includes the cached and cache-write tokens, and output the reasoning. `cost` is USD, if it is known."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cost if other.cost is None else other.cost + (self.cost or 0),
        )


class CacheMiss(Struct, frozen=True):
    """Tokens that a step paid for in full though the step before had sent them, and what that added in USD."""

    cause: str
    tokens: int
    cost: float | None


def subject_of(arguments: dict[str, Any]) -> str:
    """What a call is about, as far as can be told without its tool: its first string argument."""
    return next((value for value in arguments.values() if isinstance(value, str)), "")


def new_id() -> str:
    return os.urandom(6).hex()


def encodable(text: str) -> str:
    """Python keeps the undecodable bytes of a file name or argument as lone surrogates, which JSON cannot carry."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def note(text: str) -> Message:
    """Treadle's own words to the model. They travel as the user's, since many models allow only one system message."""
    return Message(new_id(), "user", (Text(encodable(text)),), "note")


def answer(result: ToolResult) -> Message:
    """The message that carries a call's result."""
    return Message(new_id(), "tool", (result,))


def map_strings(value: T, change: Callable[[str], str]) -> T:
    """The value with `change` applied to each string in it, at any depth. If none changes, it is the same object."""

    def mapped(part: Any) -> Any:
        new: Any = part
        if isinstance(part, str):
            new = change(part)
        elif type(part) in (list, tuple):
            new = type(part)(map(mapped, part))
        elif type(part) is dict:
            new = {mapped(key): mapped(item) for key, item in part.items()}
        elif isinstance(part, Struct):
            new = replace(part, **{name: mapped(getattr(part, name)) for name in part.__struct_fields__})
        return part if new is part or new == part else new

    result: T = mapped(value)
    return result
