"""Turns saved messages back into events, so that a thread reads as it did when it was live."""

from collections.abc import Iterable, Iterator

from treadle import Event, TextDelta, Thread
from treadle.events import Message, MessageAdded, Reasoning, ReasoningDelta, Text, ToolFinished


def events_of(thread: Thread, messages: Iterable[Message]) -> Iterator[Event]:
    for message in messages:
        for item in message.items:
            match item:
                case Text() if item.text and message.role == "assistant":
                    yield TextDelta(item.text)
                case Reasoning() if item.text:
                    yield ReasoningDelta(item.text)
        yield from (thread.describe(call) for call in message.calls)
        yield from (ToolFinished(each.call_id, each.status, each.output, each.diffs) for each in message.results)
        yield MessageAdded(message)
