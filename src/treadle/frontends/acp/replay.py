"""Shows a saved thread again, as it read when it was live."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from treadle import (
    Event,
    Image,
    Message,
    MessageAdded,
    PlanUpdated,
    Reasoning,
    ReasoningDelta,
    Text,
    TextDelta,
    Thread,
    ToolCall,
    ToolFinished,
    ToolResult,
    ToolStarted,
    Traits,
    TreadleError,
    conversation,
    current_plan,
)
from treadle.frontends.acp.client import Client
from treadle.frontends.acp.inbound import ImageBlock, TextBlock
from treadle.frontends.acp.outbound import TitleUpdate, UserChunk
from treadle.frontends.acp.translator import EventTranslator


def replay(thread: Thread, client: Client) -> None:
    narrator = EventTranslator(client, thread.cwd)
    after_prompt = False
    for message in conversation(thread.records()):
        if message.role != "user":
            for event in _events(message, thread):
                narrator.tell(event)
            after_prompt = False
        elif message.kind in ("said", "steer"):
            narrator.settle()
            if after_prompt:  # one that got no answer, to which a client would join this one
                client.update(UserChunk(TextBlock("\n\n")))
            for item in message.items:
                if isinstance(item, Text):
                    client.update(UserChunk(TextBlock(item.text)))
                elif isinstance(item, Image):
                    client.update(UserChunk(ImageBlock(item.data, item.media_type)))
            after_prompt = True
    if thread.state.messages:
        client.update(TitleUpdate(thread.title))
    if plan := current_plan(thread.state):
        narrator.tell(PlanUpdated(plan))


def _events(message: Message, thread: Thread) -> Iterator[Event]:
    for item in message.items:
        match item:
            case Text() if item.text:
                yield TextDelta(item.text)
            case Reasoning() if item.text:
                yield ReasoningDelta(item.text)
            case ToolCall():
                yield _started(item, thread)
            case ToolResult():
                yield ToolFinished(item.call_id, item.status, item.output, item.diffs)
    yield MessageAdded(message)


def _started(call: ToolCall, thread: Thread) -> ToolStarted:
    name, arguments, traits = call.name, dict[str, Any](), Traits()
    with suppress(TreadleError, ValueError):  # the tool may be gone by now
        arguments = msgspec.json.decode(call.arguments, type=dict[str, Any])
        tool, arguments = thread.scope.toolbox.resolve(name, arguments)
        name, traits = tool.name, tool.traits
    paths = tuple(traits.paths(arguments))
    words = (value for value in arguments.values() if isinstance(value, str))
    title = ", ".join(paths) if traits.kind == "edit" else next(words, "")
    return ToolStarted(call.id, name, arguments, traits.kind, title, paths)
