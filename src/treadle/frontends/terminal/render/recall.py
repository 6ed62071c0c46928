"""Turns the end of a saved conversation back into events, so that it reads as it did when it was live."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from treadle import Event, Message, MessageAdded, TextDelta, ToolCall, ToolFinished, ToolStarted

RECALLED_TURNS, RECALLED_MESSAGES = 5, 100


def recent(messages: Sequence[Message]) -> Sequence[Message]:
    tail = messages[-RECALLED_MESSAGES:]
    starts = [index for index, message in enumerate(tail) if message.role == "user" and message.kind == "said"]
    return tail[starts[-RECALLED_TURNS] :] if len(starts) > RECALLED_TURNS else tail


def events_of(messages: Sequence[Message]) -> Iterator[Event]:
    calls = {call.id: call for message in messages for call in message.calls}
    for message in messages:
        if message.role == "assistant":
            yield TextDelta(message.text)
        yield MessageAdded(message)
        for result in message.results:
            if call := calls.get(result.call_id):
                yield ToolStarted(call.id, call.name, {}, title=_title(call) or ", ".join(d.path for d in result.diffs))
                yield ToolFinished(call.id, result.status, result.output, result.diffs)


def _title(call: ToolCall) -> str:
    with suppress(ValueError):
        arguments = msgspec.json.decode(call.arguments, type=dict[str, object])
        return next((value for name, value in arguments.items() if isinstance(value, str) and name != "patch"), "")
    return ""
