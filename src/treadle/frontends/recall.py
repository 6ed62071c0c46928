"""Turns saved messages back into events, so that a thread reads as it did when it was live."""

from collections.abc import Iterable, Iterator

from treadle import (
    Event,
    Message,
    MessageAdded,
    Reasoning,
    ReasoningDelta,
    Text,
    TextDelta,
    Thread,
    ToolCall,
    ToolFinished,
    ToolResult,
)


def events_of(thread: Thread, messages: Iterable[Message]) -> Iterator[Event]:
    for message in messages:
        for item in message.items:
            match item:
                case Text() if item.text and message.role == "assistant":
                    yield TextDelta(item.text)
                case Reasoning() if item.text:
                    yield ReasoningDelta(item.text)
                case ToolCall():
                    yield thread.describe(item)
                case ToolResult():
                    yield ToolFinished(item.call_id, item.status, item.output, item.diffs)
        yield MessageAdded(message)
