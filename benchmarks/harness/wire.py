"""A reply as each protocol streams it: a delta for each word, and a call's arguments in small pieces."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

PIECE = 40
"""Characters of a call's arguments in one delta."""
INPUT, OUTPUT = 1000, 10
"""The tokens that a reply is said to have used."""


class Reply(NamedTuple):
    """Text, a call, or both."""

    text: str = ""
    tool: str = ""
    arguments: str = ""
    id: str = ""

    @property
    def words(self):
        return [f"{word} " for word in self.text.split(" ")] if self.text else []

    @property
    def pieces(self):
        return [self.arguments[at : at + PIECE] for at in range(0, len(self.arguments), PIECE)]


def call(step, tool, /, **arguments):
    return Reply("", tool, json.dumps(arguments), f"call_{step}")


def chat(reply):
    def chunk(finish=None, **delta):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {"id": "c", "object": "chat.completion.chunk", "choices": [choice]}

    for word in reply.words:
        yield chunk(content=word)
    if reply.tool:
        yield chunk(tool_calls=[{"index": 0, "id": reply.id, "type": "function", "function": {"name": reply.tool}}])
    for piece in reply.pieces:
        yield chunk(tool_calls=[{"index": 0, "function": {"arguments": piece}}])
    yield chunk("tool_calls" if reply.tool else "stop")
    yield {"id": "c", "choices": [], "usage": {"prompt_tokens": INPUT, "completion_tokens": OUTPUT}}
    yield "[DONE]"


def responses(reply):
    def item(index, kind, deltas, opened, closed):
        place = {"output_index": index, "item_id": opened["id"]}
        yield {"type": "response.output_item.added", "output_index": index, "item": opened}
        yield from ({"type": f"response.{kind}.delta", **place, "delta": delta} for delta in deltas)
        yield {"type": "response.output_item.done", "output_index": index, "item": opened | closed}

    yield {"type": "response.created", "response": {"id": "r"}}
    if words := reply.words:
        opened = {"type": "message", "id": "m", "role": "assistant", "content": []}
        yield from item(0, "output_text", words, opened, {"content": [{"type": "output_text", "text": "".join(words)}]})
    if reply.tool:
        opened = {"type": "function_call", "id": reply.id, "call_id": reply.id, "name": reply.tool, "arguments": ""}
        yield from item(1, "function_call_arguments", reply.pieces, opened, {"arguments": reply.arguments})
    usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
    yield {"type": "response.completed", "response": {"id": "r", "usage": usage}}


def anthropic(reply):
    def block(index, opened, deltas):
        yield {"type": "content_block_start", "index": index, "content_block": opened}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}

    if reply.text:
        yield from block(0, {"type": "text"}, ({"type": "text_delta", "text": word} for word in reply.words))
    if reply.tool:
        deltas = ({"type": "input_json_delta", "partial_json": piece} for piece in reply.pieces)
        yield from block(1, {"type": "tool_use", "id": reply.id, "name": reply.tool}, deltas)
    yield {"type": "message_delta", "delta": {}, "usage": {"input_tokens": INPUT, "output_tokens": OUTPUT}}
    yield {"type": "message_stop"}


def gemini(reply):
    calls = [{"functionCall": {"name": reply.tool, "args": json.loads(reply.arguments)}}] if reply.tool else []
    for part in [*({"text": word} for word in reply.words), *calls]:
        yield {"candidates": [{"content": {"role": "model", "parts": [part]}}]}
    usage = {"promptTokenCount": INPUT, "candidatesTokenCount": OUTPUT}
    yield {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage}


def ollama(reply):
    for word in reply.words:
        yield {"model": "m", "message": {"role": "assistant", "content": word}, "done": False}
    if reply.tool:
        function = {"name": reply.tool, "arguments": json.loads(reply.arguments)}
        yield {"message": {"tool_calls": [{"function": function}]}}
    yield {"done": True, "prompt_eval_count": INPUT, "eval_count": OUTPUT}


class Protocol(NamedTuple):
    events: Callable
    path: str
    """How the path of a request ends."""
    result: bytes
    """What a request holds once for each tool result."""
    frame: str = "data: {}\n\n"


PROTOCOLS = {
    "chat": Protocol(chat, "/chat/completions", b'"tool_call_id"'),
    "responses": Protocol(responses, "/responses", b'"function_call_output"'),
    "anthropic": Protocol(anthropic, "/messages", b'"tool_use_id"'),
    "gemini": Protocol(gemini, ":streamGenerateContent?alt=sse", b'"functionResponse"'),
    "ollama": Protocol(ollama, "/api/chat", b'"tool_call_id"', "{}\n"),
}


def frames(protocol, reply):
    events = (event if isinstance(event, str) else json.dumps(event) for event in protocol.events(reply))
    return [protocol.frame.format(event).encode() for event in events]


@lru_cache(maxsize=16)
def whole(protocol, reply):
    """Kept, so that a reply which is asked for again costs the server nothing."""
    return b"".join(frames(protocol, reply))
